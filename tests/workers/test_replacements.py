"""A replaced job's id and key: who may take them, and who waits for them."""

import itertools

import pytest
from celery import chain, chord
from django.db import transaction

from celery_reliable import operations, testing
from celery_reliable.calls.chords import ACCUMULATE
from celery_reliable.enqueue import conflicts
from celery_reliable.follow_ups.successors import Successors
from celery_reliable.ledger import replacements, retention
from celery_reliable.ledger.new_job import NewJob
from celery_reliable.models import Job, Key, Phase
from celery_reliable.policy.rules import Rules
from tests.project.shop import tasks
from tests.project.shop.models import Entry
from tests.project.shop.tasks import add, plain_replacing, posting
from tests.site import all_ended, ended, fail_once, foreign, get, job, runs, started


def written():
    return list(Entry.objects.order_by("pk").values_list("name", flat=True))


def test_the_first_call_sent_again_does_not_take_its_id_back(site):
    site.worker(concurrency=1)
    arguments = f"(1, {dict(tasks.plain.si('after'))}, True)"
    send = f"app.send_task('shop.posting', {arguments}, task_id='X', parent_id=%r)"
    foreign(site, send % None)
    started("after"), all_ended()
    Key.objects.update(held=None)  # so that only the id can tell
    foreign(site, send % None)
    foreign(site, send % "another task")
    ended(tasks.echo.delay())
    assert (written(), runs("after")) == (["1"], 1)


def test_the_heir_runs_wherever_it_is_in_the_replacement(site, results):
    keys, plain, work = itertools.count(), plain_replacing.si, tasks.work.si

    def by(replacement):
        return posting.si(next(keys), replacement)

    def after_chord(body):
        return chord([tasks.echo.si(1), tasks.echo.si(2)], work("first") | body)

    shapes = {
        "nested": by(after_chord(work("nested"))),
        "twice": by(by(after_chord(by(work("inner")) | work("twice")))),
        "later": by(work("earlier")) | by(after_chord(by(work("inner")) | work("later"))),
        "plain": by(by(plain(plain(after_chord(work("plain")))))),
        "same task": by(plain(after_chord(by(work("same task"))))),
        "headers": by(chord([tasks.echo.si(1)], work("headers")).set(headers={"tenant": 1})),
    }
    site.worker()
    sent = {name: shape.delay() for name, shape in shapes.items()}
    for name, result in sent.items():
        assert (get(result), runs(name)) == (name, 1)
        assert "reliable" not in str(started(name)["headers"])


def test_a_group_replacement_is_sent_from_the_row_under_msgpack(db, monkeypatch):
    db.configure(
        CELERY_TASK_SERIALIZER="msgpack",
        CELERY_ACCEPT_CONTENT=["json", "msgpack"],
        CELERY_RESULT_BACKEND="django-db",
    )
    monkeypatch.setattr(Successors, "as_jobs", lambda self: None)
    fail_once(monkeypatch, Successors, "send", testing.Crash)
    with testing.no_broker():
        result = tasks.replacing.delay(1, "group")
        testing.drain(skip_waits=True, limit=50)
    assert (job(result).task, runs("add60"), runs("add40")) == (ACCUMULATE, 1, 1)


@pytest.mark.parametrize("backend", [None, "django-db"])
def test_a_duplicate_waits_for_a_reliable_heir_that_stores_no_result(db, backend):
    db.configure(CELERY_RESULT_BACKEND=backend)
    with testing.no_broker():
        posting.delay(1, tasks.work.si("slow").set(countdown=60) | tasks.quiet.si("q", "give_up"))
        testing.drain()
        chain(posting.si(1), tasks.work.si("last"))()
        testing.drain(skip_waits=True)
    assert (runs("q"), runs("last")) == (1, 0)


@pytest.mark.parametrize("with_backend", [True, False])
def test_a_step_of_the_replacement_may_have_the_replaced_jobs_key(site, request, with_backend):
    if with_backend:
        request.getfixturevalue("results")
    site.worker()
    # The first of these is sent by a task that has itself been replaced, under another key.
    inner = posting.si(2, posting.si(1) | tasks.work.si("middle"))
    result = posting.delay(1, inner | tasks.work.si("last"))
    started("last"), ended(result)
    assert written() == ["1", "2", "1"]


def test_a_step_after_the_replacement_is_still_a_duplicate(site, results):
    site.worker()
    assert get(chain(posting.si(1, add.si(0, 5)), posting.si(1))()) == 5
    assert written() == ["1"]


def test_a_duplicate_does_not_wait_for_a_result_that_nobody_stores(site, results):
    site.worker()
    posting.delay(1, tasks.plain.si("quiet").set(ignore_result=True))
    started("quiet")
    assert get(chain(posting.si(1), tasks.work.si("last"))()) == "last"
    assert written() == ["1"]


@pytest.fixture
def failed_replacement(db):
    with testing.no_broker():
        first = posting.delay(1, tasks.once.si("real", "fail ok"))
        testing.drain()
        assert job(first).state == "gave_up"
        yield first


@pytest.mark.databases
def test_a_retried_replacement_takes_the_key_again(failed_replacement):
    operations.retry(failed_replacement.id)
    assert posting.delay(1).id == failed_replacement.id


@pytest.mark.databases
def test_a_replacement_is_not_retried_once_another_job_has_the_key(failed_replacement):
    other = posting.delay(1)
    with pytest.raises(operations.Refused, match=other.id):
        operations.retry(failed_replacement.id)


@pytest.mark.databases
def test_purging_a_failed_replacement_leaves_the_key_free(failed_replacement):
    assert list(retention.purge_jobs({Phase.GAVE_UP: -1})) == [1]
    assert not posting.delay(1).duplicate


@pytest.mark.databases
def test_deleting_a_replacement_frees_the_key_and_the_id(db):
    with testing.no_broker():
        for _ in range(2):
            assert not posting.apply_async((1, tasks.work.si("real")), task_id="X").duplicate
            testing.drain()
            operations.delete("X")
    assert (runs("real"), Job.objects.count()) == (2, 0)


@pytest.mark.databases
def test_a_crash_while_a_replacement_becomes_a_duplicate_loses_nothing(db, monkeypatch):
    with testing.no_broker():
        tasks.keyed.delay("first", key=1)
        chain(posting.si(1, tasks.keyed.si("second", key=1)), tasks.work.si("last"))()
        fail_once(monkeypatch, conflicts, "as_follower", testing.Crash)
        testing.drain(skip_waits=True)
    assert (runs("second"), runs("last"), written()) == (0, 1, ["1"])


def test_an_heir_from_a_worker_without_this_package_takes_the_id(site):
    site.worker()
    first = posting.delay(1, tasks.plain.si("plain"))
    started("plain")
    options = f"task_id={first.id!r}, replaced_task_nesting=2"
    foreign(site, f"app.send_task('shop.work', ('heir',), {options})")
    assert started("heir")["id"] == first.id


def test_a_sender_that_stalled_does_not_move_a_later_heir_aside(db):
    with testing.no_broker():
        first = posting.delay(1, posting.si(2, tasks.plain.si("plain")))
        as_it_was = job(first)
        testing.drain()
    assert (job(first).reason, Job.objects.count()) == ("replaced", 2)
    with transaction.atomic():
        replacements.move_aside(as_it_was, NewJob(first.id, "shop.posting", "q", 0, b"", Rules()))
    assert Job.objects.filter(pk=first.id).exists()
