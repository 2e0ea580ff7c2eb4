"""Gates, and the sweeper's duties, on the ledger itself."""

import json
import threading

import pytest
from celery import chord
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from celery_reliable import operations, testing
from celery_reliable.ledger import (
    attempts,
    chords,
    dispatch,
    endings,
    looks,
    recovery,
    retention,
    time_travel,
)
from celery_reliable.ledger.attempts import Success
from celery_reliable.maintenance import duties
from celery_reliable.maintenance.lost import LostSearch
from celery_reliable.models import FormerId, Job, Key, Phase, Reason
from celery_reliable.policy.text import Failure
from tests.project.shop import habits, tasks
from tests.project.shop.journal import notes
from tests.site import job, locked_elsewhere, runs

from .helpers import claim, order

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db")]


def test_delay_many_keeps_its_order_when_a_key_has_expired():
    habits.keyed_in_order.delay("A")
    testing.drain()
    time_travel.let_pass(25 * 3600)
    habits.keyed_in_order.delay_many((name,) for name in "ABCZYX")
    testing.drain()
    assert order() == list("AABCZYX")


def test_a_long_queue_with_a_locked_front_holds_up_no_other_job(database_kind):
    with testing.no_broker():
        front, *_ = tasks.ordered.delay_many([(f"n{n}", "ok", 1) for n in range(600)])
        other = tasks.work.delay("other")
    with transaction.atomic() if database_kind == "sqlite" else locked_elsewhere(front):
        for _ in range(2):
            duties.do_due(duties.Sweep(), duties.read_due_work())
    assert (job(other).phase, Job.objects.filter(phase=Phase.HELD).count()) == (Phase.SENT, 599)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_job_that_is_locked_when_it_reaches_the_front_is_woken_later():
    first, second = (tasks.ordered.delay(name, key=1) for name in "ab")
    looks.look_at_due()
    with locked_elsewhere(second):
        operations.cancel(first.id)
    assert job(second).phase == Phase.HELD
    testing.drain(skip_waits=True)
    assert order() == ["b"]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_job_that_is_locked_as_it_inherits_its_key_is_woken_later():
    first = habits.batches.delay(7, 1, "fail")
    testing.drain()
    with locked_elsewhere(tasks.work.AsyncResult(notes("next")[0]["name"])):
        operations.cancel(first.id)
    testing.drain(skip_waits=True)
    assert order() == ["page1", "page2"]


def test_no_look_writes_the_key_of_a_job_that_is_running():
    """Under REPEATABLE READ, that would fail an `AtomicTask`."""
    running = claim(tasks.ordered.delay("first", key=1))
    second = tasks.ordered.delay("second", key=1)
    attempts.succeed([Success(running)])
    looks.after_end([running.number], 1)
    assert (claim(second).attempts, looks.marked().count()) == (1, 0)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_purge_does_not_wait_for_a_caller_that_takes_a_lapsed_key():
    def purge():
        purged.append(sum(retention.purge_jobs({Phase.SUCCEEDED: -1})))
        connection.close()

    tasks.keyed.delay("a", key=1), testing.drain(), time_travel.let_pass(25 * 3600)
    purged, thread = [], threading.Thread(target=purge)
    with transaction.atomic():
        tasks.keyed.delay("b", key=1)
        thread.start(), thread.join(30)
        assert purged == [0]


@pytest.mark.databases("postgresql", "mariadb")
def test_batches_with_the_same_keys_in_opposite_orders_do_not_deadlock():
    def call(keys):
        barrier.wait(30)
        found.append(sorted(r.id for r in tasks.keyed.delay_many(("a", "ok", k) for k in keys)))
        connection.close()

    barrier, found, keys = threading.Barrier(2), [], list(range(60))
    threads = [threading.Thread(target=call, args=(each,)) for each in (keys, keys[::-1])]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (found[0] == found[1], Job.objects.count()) == (True, 60)


def test_a_job_that_is_held_just_after_its_predecessors_look_is_not_stranded():
    running = claim(tasks.ordered.delay("first", key=1))
    second = tasks.ordered.delay("second", key=1)
    attempts.succeed([Success(running)])
    Key.objects.filter(job=running.number).update(look_at=None)  # it saw nobody held
    assert job(second).phase == Phase.HELD
    testing.drain()
    assert order() == ["second"]


def test_a_batch_may_not_end_one_job_under_two_claims():
    running = claim(tasks.work.delay("twice"))
    with pytest.raises(ValueError, match="ends twice"):
        attempts.succeed([Success(running._replace(token="stale")), Success(running)])
    assert attempts.succeed([Success(running)]) == {running.number}


def test_a_worker_that_dies_after_a_success_leaves_its_key_to_the_sweeper():
    first, second = (tasks.ordered.delay(name, key=1) for name in "ab")
    looks.look_at_due()
    attempts.succeed([Success(claim(first))])
    assert [row.id for row in testing.drain()] == [second.id]


@pytest.mark.in_turn("shape", ["task", "chain", "group", "twice"])
def test_a_replacement_keeps_its_place_at_an_ordering_key(shape):
    x, y = (habits.in_order.si(name) for name in "xy")
    becomes = {"task": x, "chain": x | y, "group": [x, y], "twice": habits.in_order.si("x", y)}
    (habits.in_order.si("first", becomes[shape]) | habits.in_order.si("its next step"))()
    habits.in_order.delay("second")
    testing.drain()
    replacement = ["x"] if shape == "task" else ["x", "y"]
    assert order() == ["first", *replacement, "second", "its next step"]


@pytest.mark.in_turn("fault", [None, testing.Crash, ValueError])
def test_a_chord_that_replaces_a_job_keeps_its_place_until_its_callback(monkeypatch, fault):
    def finish(*call, finish=chords.finish):
        monkeypatch.undo()
        looks.look_at_due()
        assert job(second).phase == Phase.HELD
        if fault:
            raise fault()
        return finish(*call)

    x, y, z = (habits.in_order.si(name) for name in "xyz")
    habits.in_order.delay("first", chord([x, y], z))
    second = habits.in_order.delay("second")
    monkeypatch.setattr(chords, "finish", finish)
    testing.drain(skip_waits=True)
    # A follow-up that fails may go on failing, so it does not hold the key up.
    assert order() == [
        "first",
        "x",
        "y",
        *(["second", "z"] if fault is ValueError else ["z", "second"]),
    ]


@pytest.mark.in_turn("has_heir", [False, True])
def test_a_job_that_has_kept_its_place_cannot_be_deleted_from_under_the_next(has_heir):
    running = claim(tasks.ordered.delay("first", key=1))
    tasks.ordered.delay("second", key=1)
    owed = endings.follow_up(running.token)
    attempts.succeed([Success(running, follow_up=owed, keeps_place=True)])
    recovery.record_crash(running.job_id, running.token, Failure("killed"))
    if has_heir:  # which would take the record of the job with it
        Job.objects.filter(id=running.job_id).update(id="aside", reason=Reason.REPLACED)
        FormerId.objects.create(job_id=running.number, task_id=running.job_id)
        attempts.succeed([Success(claim(tasks.work.apply_async(["heir"], task_id=running.job_id)))])
    with pytest.raises(operations.Refused, match="passing on its ordering key"):
        operations.delete(running.job_id)
    Job.objects.filter(id="aside").update(reason="")
    testing.drain()
    assert order() == ["second"]


def test_a_job_that_a_breaker_held_for_days_survives_a_failed_publish():
    tasks.impatient.delay("opener", "fail", host="h")
    testing.drain()
    held = tasks.guarded.delay("held", host="h")
    time_travel.let_pass(3 * 86400 - 60)
    operations.reset_breaker("h")
    time_travel.let_pass(120)
    looks.look_at_due()
    dispatch.take([held.id])
    assert dispatch.postpone(held.id, Reason.UNDELIVERABLE, "refused").phase == Phase.POSTPONED
    testing.drain(skip_waits=True)
    assert runs("held") == 1


def test_a_duplicate_waits_off_the_broker_and_uses_no_attempt():
    tasks.keyed_add.apply_async((0, 1), countdown=3600)
    duplicate = (tasks.keyed_add.s(0, 1) | tasks.add.s(2))().parent
    testing.drain()
    assert (job(duplicate).phase, job(duplicate).history) == (Phase.HELD, [])
    assert duties.read_due_work().seconds_to_next() > 3000  # nothing polls
    testing.drain(skip_waits=True)
    assert order() == ["keyed_add1", "add2"]


@pytest.mark.in_turn("found_by", ["sweeper", "worker"])
def test_rules_of_a_later_release_leave_a_job_waiting(found_by):
    result = tasks.work.delay("a")
    stored = job(result).stored_rules
    Job.objects.update(stored_rules=json.dumps({"v": 99}), sends=dispatch.MOST_SENDS)
    claim(result) if found_by == "worker" else testing.drain()
    row = job(result)
    assert (row.state, row.attempts, "version 99" in row.error) == ("pending", 0, True)
    Job.objects.update(stored_rules=stored)
    assert [row.state for row in testing.drain(skip_waits=True)] == ["succeeded"]


def test_the_search_of_many_backlogged_queues_takes_three_queries_and_a_step_for_each(db):
    tasks.echo.delay_many(tasks.echo.s().set(queue=f"{db.queue}-{n}") for n in range(300))
    search = LostSearch(db.app)
    for _ in range(2):
        with CaptureQueriesContext(connection) as queries:
            steps = len(list(search.search()))
        assert (steps, len(queries)) == (300, 3)
