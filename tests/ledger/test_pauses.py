"""Pauses, on the ledger itself."""

import pytest
from django.db import transaction

from celery_reliable import operations, reliable_task, testing
from celery_reliable.db.clock import database_now
from celery_reliable.ledger import claims, dispatch, pauses, time_travel
from celery_reliable.ledger.claims import ClaimRequest
from celery_reliable.maintenance import duties
from celery_reliable.models import Job, Pause, Phase
from celery_reliable.reports.jobs import explain
from celery_reliable.reports.overdue import overdue
from tests.project.shop import flow, tasks
from tests.site import job

from .helpers import claim, finish, order, sent, sweep

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db")]


def hold_sent():
    class Sweep(duties.Sweep):
        hold_paused = pauses.SentSearch().hold

    (routine,) = (each for each in duties.ROUTINES if each.name == "hold_paused")
    assert routine.is_needed(duties.read_due_work())
    list(routine.steps(Sweep()))


@pytest.mark.parametrize("kind", ["task", "queue", "key"])
def test_a_pause_holds_what_it_names_and_nothing_else(db, kind):
    target = {kind: {"task": " shop.ordered ", "queue": db.queue, "key": "line:1"}[kind]}
    out = tasks.ordered.delay("out", key=1)
    operations.pause(**target, reason="vendor outage", by="ops")
    assert claim(out) == job(out)
    tasks.ordered.delay("new", key=1)
    tasks.ordered_once.apply_async(["other"], {"key": 2}, queue="other")
    testing.drain(skip_waits=True)
    assert (order(), job(out).attempts) == (["other"], 0)
    assert duties.read_due_work().seconds_to_next() is None
    why = explain(job(out), database_now(), show_data=True).text
    assert why.startswith(f"The {kind} {target[kind].strip()} was paused by ops at ")
    assert why.endswith(": vendor outage.")
    assert "line:1" not in explain(job(out), database_now(), show_data=False).text
    with pytest.raises(operations.Refused, match="paused"):
        operations.run_now(out.id)
    operations.resume(**target)
    testing.drain()
    assert order() == ["other", "out", "new"]
    with pytest.raises(operations.Refused, match="is not paused"):
        operations.resume(**target)


def test_resuming_sends_the_jobs_in_their_order_and_old_messages_claim_nothing():
    class Sweep(duties.Sweep):
        def send(self, outgoing):
            published.extend(each.id for each in outgoing)

    results, published = tasks.echo.delay_many((n,) for n in range(600)), []
    operations.pause(task=tasks.echo)
    hold_sent()
    assert Job.objects.filter(phase=Phase.HELD).count() == 600
    operations.cancel(results.pop(0).id)
    operations.resume(task=tasks.echo)
    while duties.read_due_work().seconds_to_next() is not None:
        duties.do_due(Sweep(), duties.read_due_work())
    assert published == [result.id for result in results]
    assert claims.claim([ClaimRequest(results[-1].id, 0, "t", "w", 10)]) == [None]


def test_a_job_waits_for_the_last_of_its_pauses(db):
    operations.pause(task="shop.work"), operations.pause(queue=db.queue)
    tasks.work.delay("a"), testing.drain()
    operations.resume(task="shop.work"), testing.drain()
    assert order() == []
    operations.resume(queue=db.queue), testing.drain()
    assert order() == ["a"]


def test_paused_jobs_give_up_their_places_and_their_turns_in_a_limit():
    paused = flow.forwards.delay_many((f"n{n}", "ok", 1, 1) for n in range(100))
    behind = flow.single.delay("behind", key=1)
    operations.pause(task=flow.forwards)
    hold_sent(), sweep()
    assert sent() == [behind]
    operations.resume(task=flow.forwards), sweep()
    finish(behind)
    assert sent() == paused[:1]


def test_pausing_again_keeps_the_time_and_a_rollback_pauses_nothing():
    first = operations.pause(key=7, reason="old", by="a")
    again = operations.pause(key="7", reason="new", by="b")
    assert (again.paused_at, again.reason, again.paused_by) == (first.paused_at, "new", "b")
    with transaction.atomic():
        operations.pause(queue="q")
        transaction.set_rollback(True)
    assert [str(pause) for pause in Pause.objects.all()] == ["key 7"]


@pytest.mark.databases("sqlite")
def test_a_pause_needs_one_name_that_can_be_stored():
    for target in ({}, {"task": "a", "queue": "b"}):
        with pytest.raises(TypeError, match="exactly one"):
            operations.pause(**target)
    for target in ({"task": " "}, {"queue": "q" * 256}, {"queue": "a\0"}, {"key": ""}, {"task": 7}):
        with pytest.raises(operations.Refused):
            operations.pause(**target)


def test_a_resumed_job_that_the_broker_does_not_take_is_not_overdue_for_its_pause():
    operations.pause(task=tasks.echo)
    result = tasks.echo.delay()
    hold_sent(), time_travel.let_pass(7200)
    operations.resume(task=tasks.echo), sweep()
    dispatch.recall([result.id])
    assert [row["seconds"] < 60 for row in overdue(database_now())] == [True]


@reliable_task(name="pauses.syncing", ordering_key="vendor:{api_key}")
def syncing(api_key): ...


def test_a_key_is_stored_as_its_jobs_show_it():
    held, key = syncing.delay("hunter2-4242"), "vendor:hunter2-4242"
    for reason in (f"{key} is down", f"{key.upper()} is still down"):
        operations.pause(key=key, reason=reason)
        assert "hunter2" not in str(Pause.objects.values().get()).lower()
    pause = Pause.objects.get()
    assert (pause.key, pause.reason) == ("vendor:********", "vendor:******** is still down")
    testing.drain()
    assert job(held).state == "pending"
    operations.resume(key=key), testing.drain()
    assert job(held).state == "succeeded"
