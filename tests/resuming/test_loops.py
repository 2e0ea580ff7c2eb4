from contextlib import suppress

import pytest
from django.db import transaction
from django.db.models import Count, F, Window
from django.db.models.functions import RowNumber

from celery_reliable import send_event
from celery_reliable.execution.slot import SoleSlot
from celery_reliable.ledger import time_travel
from celery_reliable.models import Step
from celery_reliable.resuming import loops, sources
from celery_reliable.testing import Crash, drain
from tests.project.shop.models import Entry
from tests.site import job

from .helpers import as_body, given_atomically, outcomes, run

NAMES = list("abcdefg")


@pytest.fixture(autouse=True)
def entries(db, monkeypatch):
    for name in ("_FIRST_CHUNK", "_SMALLEST_CHUNK", "_LARGEST_CHUNK"):
        monkeypatch.setattr(sources, name, 2)
    Entry.objects.bulk_create(Entry(name=name) for name in NAMES)


def name_of(item):
    if isinstance(item, int):
        return Entry.objects.get(pk=item).name
    return item["name"] if isinstance(item, dict) else getattr(item, "name", None) or item[0]


FORMS = {
    "manager": (lambda rows: rows, NAMES),
    "list": (lambda rows: NAMES, NAMES),
    "by id": (lambda rows: rows.order_by("id", "name"), NAMES),
    "descending": (lambda rows: rows.order_by("-pk"), NAMES[::-1]),
    "by expression": (lambda rows: rows.order_by(F("id").desc()), NAMES[::-1]),
    "reversed": (lambda rows: rows.order_by("pk").reverse(), NAMES[::-1]),
    "values": (lambda rows: rows.values(), NAMES),
    "tuples": (lambda rows: rows.values_list("name", "pk"), NAMES),
    "named": (lambda rows: rows.values_list("name", "id", named=True), NAMES),
    "flat": (lambda rows: rows.values_list("pk", flat=True), NAMES),
    "annotated": (lambda rows: rows.annotate(n=Count("pk")).distinct(), NAMES),
}


@pytest.mark.in_turn("form", FORMS)
def test_after_an_error_only_the_item_that_failed_comes_again(form):
    (items, expected), seen = FORMS[form], []

    def body(current):
        for item in current.iterate("all", items(Entry.objects)):
            seen.append(name_of(item))
            assert len(seen) != 4
        assert current.attempt == 3  # by when the loop has finished, and gives nothing

    row = run(body)
    assert (row.state, row.progress) == ("succeeded", (7, 7, ""))
    assert seen == expected[:4] + expected[3:]


REFUSED = {
    "is sliced": lambda rows: rows.all()[:3],
    "is ordered by name": lambda rows: rows.order_by("-name", "pk"),
    "is ordered by ?": lambda rows: rows.order_by("?"),
    "is a union": lambda rows: rows.all().union(rows.all()),
    "depend on each other": lambda rows: rows.annotate(n=Window(RowNumber())),
    "by distinct(...)": lambda rows: rows.distinct("name"),
    "no primary key": lambda rows: rows.values("name").annotate(n=Count("pk")),
    "has a row twice": lambda rows: rows.extra(tables=["django_migrations"]),
    "not a generator": lambda rows: rows.iterator(),
    "not a set": lambda rows: {1},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_resumed_is_refused(words):
    row = run(lambda current: next(current.iterate("all", REFUSED[words](Entry.objects))))
    assert row.reason == "not_retryable" and words in row.error


def test_a_loop_cannot_be_collected():
    row = run(lambda current: list(current.iterate("all", NAMES)))
    assert "in a for loop" in row.error and not Step.objects.exists()


def test_a_place_is_not_used_for_another_source():
    def body(current):
        for item in current.iterate("all", NAMES if current.attempt == 1 else Entry.objects):
            assert item != "c"

    assert "was over a sequence, and is now over shop_entry" in run(body).error


def test_no_row_is_missed_when_the_loop_deletes_them():
    def body(current):
        for entry in current.iterate("all", Entry.objects):
            entry.delete()

    assert (run(body).progress, Entry.objects.count()) == ((7, 7, ""), 0)


@pytest.mark.parametrize("period", [0, 100])
def test_items_that_are_rolled_back_come_again(monkeypatch, period):
    monkeypatch.setattr(loops, "_SAVE_EVERY", period)

    def body(current):
        with transaction.atomic():
            for entry in current.iterate("all", Entry.objects):
                Entry.objects.filter(pk=entry.pk).update(name=entry.name * 2)
                assert current.attempt == 2 or entry.name != "d"

    assert run(body).attempts == 2
    assert sorted(entry.name for entry in Entry.objects.all()) == [name * 2 for name in NAMES]


def test_twenty_deploys_use_no_attempt_and_repeat_no_item(monkeypatch):
    seen, stop_at = [], []
    monkeypatch.setattr(SoleSlot, "is_worker_stopping", lambda _: len(seen) == stop_at[-1])

    def body(current):
        stop_at.append(len(seen) + 2)
        for item in current.iterate("all", range(41)):
            seen.append(item)

    row = run(body)
    assert (seen, row.attempts) == (list(range(41)), 1)
    assert outcomes(row) == ["handed_back"] * 20 + ["succeeded"]


def test_a_loop_in_a_transaction_is_not_handed_back(monkeypatch):
    monkeypatch.setattr(SoleSlot, "is_worker_stopping", lambda _: True)
    row = run(lambda current: [name for name in current.iterate("all", NAMES)], given_atomically)  # noqa: C416
    assert (row.result, outcomes(row)) == (NAMES, ["succeeded"])


def test_a_body_that_always_crashes_at_one_item_gives_up(monkeypatch):
    monkeypatch.setattr(loops, "_SAVE_EVERY", 0)

    def body(current):
        for item in current.iterate("all", NAMES):
            if item == "d":
                raise Crash

    row = run(body)
    assert (row.reason, outcomes(row)) == ("crashed", ["crashed"] * 4)


def test_a_loop_may_sleep_between_items():
    seen = []

    def body(current):
        for item in current.iterate("all", NAMES):
            current.sleep(f"before {item}", "1h")
            seen.append(item)

    assert (run(body).attempts, seen) == (1, NAMES)


@pytest.mark.parametrize(("own", "expected"), [(False, (7, 7, "")), (True, (1, None, "g"))])
def test_progress_is_the_outer_loops_unless_the_body_reports_its_own(own, expected):
    def body(current):
        current.progress(0, note="starting")
        for name in current.iterate("outer", NAMES):
            for _ in current.iterate(f"inner {name}", [1, 2]):
                pass
            if own:
                current.progress(1, note=name)

    assert run(body).progress == expected


def test_a_loop_that_adds_rows_ends_also_if_it_resumes():
    def body(current):
        for entry in current.iterate("all", Entry.objects):
            assert entry.name != "d" or current.attempt == 2
            assert Entry.objects.create(name="copy") and entry.name != "copy"

    assert (run(body).state, Entry.objects.count()) == ("succeeded", 14)


@pytest.mark.parametrize("form", [lambda entry: entry, lambda entry: entry.name, vars])
def test_a_sequence_that_has_changed_is_not_resumed(form):
    def body(current):
        for number, _ in enumerate(current.iterate("all", list(map(form, Entry.objects.all())))):
            if number == 2:
                Entry.objects.first().delete()
                raise KeyError

    assert "has changed since its first 2 items" in run(body).error


def test_a_name_that_an_earlier_attempt_used_at_another_item_is_refused():
    def body(current):
        for name in current.iterate("all", NAMES):
            current.sleep(f"before {name}", 60)
            current.step("send", int)

    assert "'send' comes twice" in run(body).error


def test_each_item_has_a_wait_of_its_own():
    seen = []

    def body(current):
        for name in current.iterate("all", NAMES):
            with suppress(TimeoutError):
                return [name, current.wait_for("stop", timeout=100)]
            seen.append(name)
        return None

    row = run(body, skip_waits=False)
    with as_body(body):
        time_travel.let_pass(101), drain()
        send_event("stop", 5), drain()
    assert (seen, job(row).result) == (["a"], ["b", 5])
