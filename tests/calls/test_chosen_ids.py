"""A ``task_id`` that is used twice."""

import logging
import threading

import pytest
from celery import chain, chord
from django.db import connection, transaction

from celery_reliable import IdempotencyConflict, operations, testing
from celery_reliable.models import Job
from tests.project.shop import habits, tasks
from tests.project.shop.journal import notes
from tests.project.shop.tasks import add, work
from tests.site import job, runs

from .helpers import drain, names, send_each_follow_up_twice


@pytest.mark.databases
@pytest.mark.parametrize("ending", ["give_up", "cancel"])
def test_a_chosen_id_is_free_once_its_job_has_failed(ending):
    work.apply_async(("first", ending), task_id="X")
    if ending == "cancel":
        operations.cancel("X")
    drain()
    again = work.apply_async(("second",), task_id="X")
    assert (again.duplicate, again.state) == (False, "PENDING")
    drain()
    assert (again.get(timeout=1), work.apply_async(("second",), task_id="X").duplicate) == (
        "second",
        True,
    )
    record = Job.objects.exclude(pk="X").get()
    assert (record.state, len(record.history)) == (
        ("gave_up", 1) if ending == "give_up" else ("cancelled", 0)
    )
    with pytest.raises(operations.Refused, match="taken its id"):
        operations.retry(record.id)


@pytest.mark.databases
def test_a_hook_that_sends_its_job_again_runs_once():
    habits.second_chance.apply_async(("a", "fail ok"), task_id="X")
    drain()
    assert (job("X").state, names("hook")) == ("succeeded", ["a"])
    assert Job.objects.get(state="gave_up").hook == "done"


def test_a_hook_that_is_owed_still_runs_when_the_id_is_taken():
    work.apply_async(("hook-raises", "give_up"), task_id="X")
    testing.drain()
    again = work.apply_async(("second",), task_id="X")
    drain()
    assert ([note["id"] for note in notes("hook")], again.get(timeout=1)) == (["X", "X"], "second")


def test_a_next_step_that_gave_up_is_not_run_again_by_a_replay(db, monkeypatch):
    db.configure(CELERY_RESULT_BACKEND=None)
    send_each_follow_up_twice(monkeypatch)
    with testing.no_broker():
        canvas = add.s(0, 1) | work.si("last", "give_up").set(task_id="X")
        canvas.delay()
        drain()
        assert runs("last") == 1
        canvas.delay()
        drain()
    assert runs("last") == 2


@pytest.mark.parametrize("finished", [False, True])
def test_a_call_dropped_for_its_id_is_logged_and_its_canvas_goes_on(finished, caplog):
    add.apply_async((0, 1), task_id="X")
    if finished:
        drain()
    taken = add.s(0, 1).set(task_id="X")
    with caplog.at_level(logging.WARNING, "celery_reliable"):
        results = [(taken | add.s(2))(), chord([taken, add.s(0, 3)], add.s(4))()]
        taken.apply_async(link=add.s(5))
    drain()
    assert ([result.get(timeout=1) for result in results], runs("add5")) == ([3, 8], 1)
    assert runs("add1") == 1
    assert len([line for line in caplog.messages if "its id belongs to job X" in line]) == 3


def test_a_frozen_canvas_is_one_call():
    canvas = chain(add.s(0, 1).set(link=add.s(3)), add.s(2))
    canvas.freeze()
    canvas.delay(), canvas.delay()
    assert len(drain()) == 3


def test_a_step_whose_id_is_another_tasks_is_refused():
    work.apply_async(("a",), task_id="X")
    with pytest.raises(IdempotencyConflict, match="another task"):
        (add.s(0, 1).set(task_id="X") | add.s(2))()
    result = (add.s(0, 1) | add.s(2).set(task_id="X") | add.s(3))()
    (refused,) = [row for row in drain() if row.state == "gave_up"]
    assert (refused.task, refused.reason, result.state) == ("shop.add", "bad_call", "FAILURE")


def test_a_duplicate_does_not_pass_on_a_result_that_was_not_kept():
    tasks.quiet.apply_async(("a",), task_id="X")
    taken = tasks.quiet.s("a").set(task_id="X")
    (taken | tasks.echo.s())(), (taken | work.si("needs no value"))()
    (failed,) = [row for row in drain() if row.state == "gave_up"]
    assert ("kept no result" in failed.error, runs("needs no value")) == (True, 1)


@pytest.mark.databases("postgresql", "mariadb")
def test_two_callers_race_for_a_failed_id():
    ids = [work.apply_async(("a", "give_up"), task_id=f"X{n}").id for n in range(10)]
    drain()
    barrier, duplicates = threading.Barrier(2), []

    def call():
        for job_id in ids:
            barrier.wait(30)
            with transaction.atomic():
                duplicates.append(work.apply_async(("b",), task_id=job_id).duplicate)
        connection.close()

    threads = [threading.Thread(target=call) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(duplicates) == [False] * 10 + [True] * 10


def test_a_call_that_is_undone_takes_no_id():
    failed = work.apply_async(("a", "give_up"), task_id="X")
    work.apply_async(("other",), idempotency_key="k")
    drain()
    with pytest.raises(IdempotencyConflict):
        work.apply_async(("b",), task_id="X", idempotency_key="k")
    with transaction.atomic():
        work.apply_async(("b",), task_id="X")
        transaction.set_rollback(True)
    assert (job("X").state, failed.state) == ("gave_up", "FAILURE")


def test_an_errback_that_takes_the_id_does_not_get_the_old_failure():
    result = (
        work.si("a", "give_up").set(task_id="X", link_error=habits.resend.s()) | work.si("b")
    )()
    testing.drain()
    assert (job("X").state, work.AsyncResult("X").state, result.state) == (
        "pending",
        "PENDING",
        "FAILURE",
    )


@pytest.mark.parametrize("kind", [chain, lambda *steps: chord(steps[:2], steps[2])])
def test_a_frozen_canvas_that_failed_is_applied_again(kind):
    canvas = kind(add.si(0, 1), add.si(0, 2, "give_up give_up ok"), add.si(0, 3))
    canvas.freeze()
    for _ in range(3):
        canvas.delay()
        drain()
    assert [runs(f"add{n}") for n in (1, 2, 3)] == [1, 3, 1]


def test_a_dropped_calls_link_waits_for_each_job_of_that_id():
    for _ in range(2):
        work.apply_async(("a", "give_up ok"), task_id="X")
        work.apply_async(("a", "give_up ok"), task_id="X", link=work.si("link"))
        drain()
    assert (job("X").state, runs("link")) == ("succeeded", 1)


def test_a_duplicate_does_not_take_the_result_of_a_later_call():
    tasks.keyed_add.apply_async((0, 1), task_id="X", countdown=60)
    result = (tasks.keyed_add.s(0, 1) | tasks.echo.s())()
    testing.drain()
    operations.cancel("X")
    work.apply_async(("another call",), task_id="X")
    drain()
    assert result.state == "FAILURE"


def test_a_chord_gets_a_result_that_only_the_ledger_has():
    add.apply_async((0, 1), task_id="X")
    drain()
    add.backend.forget("X")
    result = chord([add.s(0, 1).set(task_id="X"), add.s(0, 2)], add.s(3))()
    drain()
    assert result.result == 6


def test_a_chord_still_fails_when_its_failed_members_id_is_taken():
    members = [add.s(0, 1, "give_up ok").set(task_id="X"), add.s(0, 2).set(countdown=60)]
    result = chord(members, add.s(3))()
    testing.drain()
    add.apply_async((0, 1), task_id="X", countdown=600)
    drain()
    assert result.state == "FAILURE"


def test_each_message_that_is_refused_for_its_id_leaves_a_job(db):
    add.apply_async((0, 1), task_id="X")
    with testing.run_immediately():
        for name in "ab":
            db.app.send_task("shop.work", (name,), task_id="X")
    assert names("hook") == ["a", "b"]
