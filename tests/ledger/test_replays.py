"""Follow-ups that fail half-way, and are run again from the row."""

from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord
from kombu.exceptions import OperationalError

from celery_reliable import operations, testing
from celery_reliable.ledger import processes, retention
from celery_reliable.models import Job, Lease, Process, Schedule
from tests.calls.helpers import send_each_follow_up_twice
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import fail_once, job, runs

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db")]


def test_a_task_may_replace_itself_under_its_own_key():
    first = tasks.paging.delay(7, 0)
    testing.drain(skip_waits=True, limit=50)
    assert [run["page"] for run in notes("start")] == [0, 1, 2, 3]
    assert tasks.paging.delay(7, 0).id == first.id


def test_a_step_that_replaced_itself_is_not_run_again_by_a_replay(db, monkeypatch):
    db.configure(CELERY_RESULT_BACKEND="cache+memory://")
    send_each_follow_up_twice(monkeypatch)
    chain(tasks.add.s(0, 1), tasks.replacing.s("plain"))()
    testing.drain(skip_waits=True)
    assert (runs("add1"), runs("replacing-plain"), Job.objects.unsettled().count()) == (1, 1, 0)


def test_a_chord_of_plain_tasks_starts_after_a_failed_send(db, monkeypatch):
    db.configure(CELERY_RESULT_BACKEND="django-db")
    with testing.no_broker():
        chain(
            tasks.add.s(0, 1), chord([tasks.plain_add.s(2), tasks.plain_add.s(3)], tasks.add.s(4))
        )()
    fail_once(monkeypatch, db.app.amqp, "send_task_message", OperationalError("lost"))
    (first,) = testing.drain(skip_waits=True, limit=50)
    with db.app.connection_for_read() as connection:
        assert (first.owed, connection.default_channel._size(db.queue)) == (None, 2)


def test_an_errback_that_raises_does_not_hang_a_chord(db):
    db.configure(CELERY_RESULT_BACKEND="django-db")
    member = tasks.add.s(0, 1, "give_up").set(link_error=tasks.broken_errback.s())
    result = chord([member, tasks.add.s(0, 2)], tasks.add.s(3))()
    testing.drain(skip_waits=True, limit=50)
    assert (result.state, len(notes("errback"))) == ("FAILURE", 1)


def test_a_dead_workers_results_are_stored_again_but_no_chord_is_counted_twice(db):
    db.configure(CELERY_RESULT_BACKEND="django-db")
    alone = tasks.add.delay(0, 1)
    chord([tasks.add.s(0, 2), tasks.add.s(0, 3).set(countdown=60)], tasks.add.s(4))()
    ended = [row.id for row in testing.drain()]
    long_ago = datetime.now(UTC) - timedelta(hours=1)
    Process.objects.create(id="p", kind="sweeper", name="drain", seen_at=long_ago, holding=ended)
    list(processes.remove_dead())
    assert (len(ended), [row.id for row in testing.drain()]) == (2, [alone.id])


def test_a_plain_tasks_job_that_is_retried_is_sent_once():
    Schedule.objects.create(name="s", task="shop.plain", args=["a"], every="1h")
    (fire,) = testing.fire_schedules(datetime.now(UTC) + timedelta(minutes=61))
    with testing.no_broker():
        operations.cancel(fire.id), operations.retry(fire.id)
    assert [row.status for row in testing.drain(skip_waits=True, limit=50)] == ["sent"]
    assert runs("a") == 1


def test_all_old_leases_are_purged():
    old = datetime.now(UTC) - timedelta(hours=1)
    Lease.objects.bulk_create(
        Lease(token=str(n), until=old) for n in range(2 * retention.BATCH + 1)
    )
    list(retention.purge_the_rest())
    assert not Lease.objects.exists()


def test_self_retry_may_change_a_jobs_breaker_but_not_its_ordering_key():
    with testing.no_broker():
        to_host, to_key = tasks.moving.delay(1, "a", (1, "b")), tasks.moving.delay(2, "a", (3, "a"))
    testing.drain()
    assert (job(to_host).state, job(to_host).breaker_key) == ("succeeded", "b")
    assert (job(to_key).state, job(to_key).attempts) == ("gave_up", 1)
    assert "cannot move a job to the ordering key '3'" in job(to_key).error


def test_self_retry_keeps_a_key_that_reads_a_pydantic_model(db):
    db.configure(CELERY_TASK_SERIALIZER="pickle", CELERY_ACCEPT_CONTENT=["json", "pickle"])
    with testing.no_broker():
        tasks.repriced.delay(tasks.Order(cents=5))
    assert [(row.state, row.attempts) for row in testing.drain()] == [("succeeded", 3)]
