import random
from datetime import date

import pytest
from celery import chain, chord, group
from celery.exceptions import Ignore, TaskRevokedError, TimeoutError
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from celery_reliable import GiveUp, operations, reliable_task
from celery_reliable.ledger import reporting
from celery_reliable.ledger.steps import Fence
from celery_reliable.models import Job, Tag
from celery_reliable.policy.tags import read_tags
from celery_reliable.testing import drain
from tests.ledger.helpers import claim
from tests.project.shop import tasks
from tests.site import job

from .helpers import as_body, given, run


@reliable_task(
    name="reading.report", tags=["user:{user_id}", lambda user_id, **more: more["labels"]]
)
def export(user_id, form="csv", labels=None):
    return {"form": form}


@reliable_task(name="reading.keyed", idempotency_key="{key}", tags="user:{user}")
def keyed(key, user):
    pass


@reliable_task(name="reading.double", backoff=[])
def double(value):
    return 2 * value


def tagged(*tags):
    return [row.id for row in Job.objects.tagged(*tags).order_by("number")]


@pytest.mark.databases
def test_a_job_shows_its_arguments_tags_and_result(db):
    alone = export.apply_async((7,), {"labels": ["é", 5]}, tags=["e", " user:7 "])
    with transaction.atomic():
        many = export.delay_many([(7,), (8, "pdf")], tags="E")
    row = job(alone)
    assert row.arguments == {"user_id": 7, "form": "csv", "labels": ["é", 5]}
    assert (row.tags, row.result, row.progress) == (["5", "e", "user:7", "é"], None, None)
    assert (tagged("user:7"), tagged("user:7", "E"), tagged(5)) == (
        [alone.id, many[0].id],
        [many[0].id],
        [alone.id],
    )
    drain()
    with CaptureQueriesContext(connection) as queries:
        rows = Job.objects.tagged("user:8").select_related("report").prefetch_related("tag_rows")
        shown = [(row.result, row.tags, row.progress) for row in rows]
    assert (shown, len(queries)) == ([({"form": "pdf"}, ["E", "user:8"], None)], 2)


@pytest.mark.databases
def test_a_merged_call_finds_the_job_by_its_own_tag(db):
    first = keyed.delay("k", 1)
    keyed.delay("k", 2), keyed.delay_many([("k", 1), ("k", 3)])
    assert job(first).tags == ["user:1", "user:2", "user:3"] and Tag.objects.count() == 3


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        (range(50), "at most 50"),
        (["x" * 256], "1 to 255"),
        ([""], "1 to 255"),
        ([{"a": 1}], "not a dict"),
    ],
)
def test_wrong_tags_store_nothing(db, tags, words):
    with pytest.raises((TypeError, ValueError), match=words):
        export.delay_many([export.s(1), export.s(2).set(tags=tags)])
    assert not (Job.objects.exists() or Tag.objects.exists())


@pytest.mark.parametrize("tags", ["{nobody}", {"team": "a"}, [lambda other: 1, 2]])
def test_a_wrong_tags_option_is_refused_at_definition(tags):
    with pytest.raises(ImproperlyConfigured, match="option tags"):
        reliable_task(tags=tags)(lambda user: None)


def test_tags_that_have_been_read_read_the_same_again():
    chance = random.Random(1)
    for _ in range(300):
        given = [chance.choice([" a", "a ", "A", 1, 1.0, "1", None, "\0", "é"]) for _ in range(6)]
        tags = read_tags(given)
        assert tags == read_tags(tags) and len(set(tags)) == len(tags) <= 5


def test_a_result_follows_its_job_with_no_backend(db):
    seen = []

    def body(current):
        if current.attempt == 1:
            raise KeyError("first")
        if not seen:
            current.progress(1, 4)
            seen.append((result.state, result.info))
            given.update_state(state="COUNTING", meta={"n": 2})
        current.sleep("a", 100)
        return {"n": 4}

    with as_body(body):
        result = db.app.AsyncResult(given.delay().id)
        assert (result.state, result.info, result.ready()) == ("PENDING", None, False)
        with pytest.raises(TimeoutError):
            result.get(timeout=0.01)
        drain()
        assert result.state == "RETRY" and "KeyError: 'first'" in result.traceback
        operations.run_now(result.id), drain()
        assert seen == [("STARTED", {"done": 1, "total": 4, "note": ""})]
        assert (result.state, result.info) == ("COUNTING", {"n": 2})
        drain(skip_waits=True)
    assert (result.get(timeout=1), result.state, result.date_done) == (
        {"n": 4},
        "SUCCESS",
        job(result).finished_at,
    )


def test_a_result_raises_how_its_job_ended(db):
    failed, cancelled = double.delay(None), double.delay(1)
    operations.cancel(cancelled.id), drain()
    with pytest.raises(TypeError, match="unsupported operand"):
        failed.get(timeout=1)
    with pytest.raises(TaskRevokedError):
        cancelled.get(timeout=1)
    assert job(failed).result is None


def test_a_state_that_a_body_sets_before_ignore_stays(db):
    def body(current):
        given.update_state(state="FAILURE", meta=GiveUp("refused"))
        raise Ignore

    with pytest.raises(GiveUp, match="refused"):
        given.AsyncResult(run(body).id).get(timeout=1)


@pytest.mark.parametrize("value", [object(), "x" * 5000], ids=["type", "size"])
def test_a_value_that_cannot_be_stored_does_not_fail_the_job(db, value):
    db.configure(CELERY_RELIABLE_MAX_MESSAGE_BYTES=4000)
    row = run(lambda current: given.update_state(state="ON", meta=value) or value)
    assert (row.state, row.attempts, given.AsyncResult(row.id).get(timeout=1)) == (
        "succeeded",
        1,
        None,
    )


def test_an_ignored_value_is_kept_only_while_a_successor_needs_it(db):
    quiet = double.s(1).set(ignore_result=True)
    alone, linked = quiet.delay(), chain(quiet, double.s())()
    drain()
    assert [job(r).result for r in (alone, linked.parent, linked)] == [None, None, 4]


def test_the_results_of_canvases_need_no_backend(db):
    results = [
        chain(double.s(1), double.s(), double.s())(),
        group(double.s(1), double.s(2))(),
        chord([double.s(1), double.s(2)], double.s())(),
    ]
    broken = [
        chain(double.s(None), double.s(), double.s())(),
        chord([double.s(None)], double.s())(),
    ]
    for result in results:
        with pytest.raises(TimeoutError):
            result.get(timeout=0.01)
    drain()
    assert [result.get(timeout=1) for result in results] == [8, [2, 4], [2, 4, 2, 4]]
    for result in broken:
        with pytest.raises(TypeError):
            result.get(timeout=1)
        assert isinstance(result.get(timeout=1, propagate=False), TypeError)


AFTER = {
    "chain": lambda first: first | double.s() | double.s(),
    "chord": lambda first: chord([double.s(1), first], double.s()),
    "chain in a chord": lambda first: chord([double.s(1), first | double.s()], double.s()),
    "chord in a chord": lambda first: chord([chord([first], double.s()), double.s(1)], double.s()),
    "group in a chain": lambda first: first | group(double.s(), double.s()) | double.s(),
}


@pytest.mark.parametrize("shape", AFTER)
def test_a_step_that_will_never_run_has_the_outcome_of_the_one_that_failed(db, shape):
    polled, awaited = (AFTER[shape](double.s(None)).delay() for _ in "12")
    cancelled = AFTER[shape](double.s(1).set(task_id="first")).delay()
    assert (polled.state, polled.ready()) == ("PENDING", False)
    operations.cancel("first"), drain()
    assert (polled.state, type(polled.result), cancelled.state) == ("FAILURE", TypeError, "REVOKED")
    with pytest.raises(TypeError):
        awaited.get(timeout=1)


def test_a_look_at_a_chains_result_costs_the_same_queries_however_long_it_is(db):
    def count(steps):
        result = chain(double.s(1), *(double.s() for _ in range(steps)))()
        with CaptureQueriesContext(connection) as queries, pytest.raises(TimeoutError):
            result.get(timeout=0)
        return len(queries)

    assert count(2) == count(20)


def test_nobody_waits_for_ever_for_a_plain_task_with_no_backend(db):
    results = [tasks.plain.delay("a"), chain(double.s(1), tasks.plain.si("b"))()]
    drain()
    for result in results:
        with pytest.raises(NotImplementedError, match="No result backend"):
            result.get()


@reliable_task(name="reading.replaced", bind=True, tags="{day}-{user}")
def replaced(self, day, user):
    return self.replace(double.s(user))


def test_a_tag_is_as_a_reader_writes_it_and_passes_to_a_replacement(db):
    replaced.delay(date(2030, 1, 2), 7), drain()
    assert [row.result for row in Job.objects.tagged("2030-01-02-7")] == [14]


@pytest.mark.databases
def test_no_late_or_stale_write_undoes_the_last_progress(db):
    running = claim(result := given.delay())
    fence = Fence(running.number, running.token)
    reporting.save(fence._replace(token="stale"), {"done": 1})
    assert job(result).progress is None
    reporting.save(fence, {"done": 3, "closed_by": fence.token})
    reporting.save(fence, {"done": 2})
    assert job(result).progress.done == 3
