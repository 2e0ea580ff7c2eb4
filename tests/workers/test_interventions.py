"""An operator acts while a job's old message or its follow-up is still on its way."""

import pytest
from celery import chord
from django.db import transaction

from celery_reliable import operations, testing
from celery_reliable.broker import sending
from celery_reliable.db.clock import database_now
from celery_reliable.follow_ups.running import FollowUpRun
from celery_reliable.ledger import follow_ups
from celery_reliable.ledger.dispatch import Outgoing
from celery_reliable.models import FollowUp, Job
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import ended, foreign, job, runs, started


@pytest.mark.brokers
def test_a_deleted_jobs_message_does_not_claim_a_new_job_with_its_id(site):
    tasks.work.apply_async(("deleted",), task_id="order-1")
    operations.cancel("order-1"), operations.delete("order-1")
    tasks.work.apply_async(("new",), task_id="order-1")
    site.worker(concurrency=1)
    ended("order-1")
    assert [run["name"] for run in notes("start")] == ["new"]


def test_a_revoked_jobs_old_message_does_not_cancel_it_after_a_retry(site):
    worker = site.worker(concurrency=1)
    tasks.work.delay("blocker", "wait")
    started("blocker")
    for _ in range(8):  # more than it prefetches
        tasks.echo.delay()
    result, witness = tasks.work.delay("a"), tasks.work.apply_async(("b",), countdown=3600)
    result.revoke()
    site.app.control.broadcast("revoke", {"task_id": witness.id})
    ended(witness, "cancelled")  # so the worker has dealt with the first revoke too
    operations.retry(result.id)
    site.open_gate("blocker")
    ended(result)
    assert f"Discarding revoked task: shop.work[{result.id}]" in worker.output


def test_a_step_that_is_revoked_before_it_is_enqueued_never_runs(site):
    worker = site.worker()
    result = (tasks.work.si("first", "wait") | tasks.work.si("second"))()
    result.revoke()
    wait_for(lambda: "flagged as revoked" in worker.output)
    site.open_gate("first")
    ended(result, "cancelled")
    assert runs("second") == 0


def test_a_long_body_whose_job_is_cancelled_is_not_logged_as_a_success(site):
    worker, result = site.worker(concurrency=1), tasks.work.delay("a", "wait")
    started("a")
    wait_for(lambda: (database_now() - job(result).started_at).total_seconds() > 1)
    operations.cancel(result.id), site.open_gate("a")
    witness = tasks.echo.delay()
    wait_for(lambda: f"[{witness.id}] succeeded" in worker.output)
    assert f"[{result.id}] succeeded" not in worker.output


def test_a_job_is_not_deleted_before_its_canvas_has_heard(site, results):
    result = chord([tasks.add.s(0, 1), tasks.add.s(0, 2).set(task_id="part")])(tasks.add.s(3))
    alone = tasks.add.delay(0, 4)
    operations.cancel("part"), operations.cancel(alone.id)
    operations.delete(alone.id)  # nothing but its result waits, so it needs no worker
    with pytest.raises(operations.Refused, match="canvas"):
        operations.delete("part")
    site.worker()
    ended("part", "cancelled")
    operations.delete("part")
    wait_for(lambda: result.state == "FAILURE")


@pytest.mark.parametrize("action", [operations.retry, operations.delete])
@pytest.mark.parametrize("place", ["_announce_failure", "_run_hook"])
def test_a_crash_before_the_hook_does_not_count_as_trying_it(db, monkeypatch, action, place):
    def crash(*_, **__):
        raise testing.Crash

    monkeypatch.setattr(FollowUpRun, place, crash)
    with testing.no_broker():
        result = tasks.once.apply_async(("a", "fail"), link=tasks.echo.s())
        testing.drain()
        assert (job(result).follow_up.failures, notes("hook")) == (2, [])
        with pytest.raises(operations.Refused, match="hook"):
            action(result.id)
        FollowUp.objects.update(failures=follow_ups.HOOK_TRIES)  # but there is a way out
        action(result.id)


def test_a_job_whose_hook_raised_can_be_retried(db):
    with testing.no_broker():
        result = tasks.once.delay("hook-raises", "fail")
        testing.drain()
        assert job(result).hook == "owed"
        assert operations.retry(result.id).state == "pending"


@pytest.mark.databases
def test_a_job_is_not_deleted_before_it_has_passed_its_turn(site):
    head = tasks.ordered.delay("head", key=1)
    with transaction.atomic():
        operations.cancel(head.id)
        with pytest.raises(operations.Refused, match="ordering key"):
            operations.delete(head.id)
    operations.delete(head.id)


def test_a_deleted_jobs_message_does_not_claim_an_adopted_job_with_its_id(site):
    old = job(tasks.work.delay("deleted"))
    site.broker.flush(site.queue)
    operations.cancel(old.id), operations.delete(old.id)
    foreign(site, f"app.send_task('shop.work', ('new',), task_id={old.id!r}, countdown=3600)")
    site.worker(concurrency=1)
    wait_for(Job.objects.filter(pk=old.id).exists)
    Job.objects.update(due_at=old.due_at)  # claimable, but not published
    sending.publish(site.app, [Outgoing(old.id, old.task, old.queue, 0, old.message)])
    ended(tasks.echo.delay())
    assert runs("deleted") == 0
