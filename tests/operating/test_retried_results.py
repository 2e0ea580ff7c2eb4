"""A retry takes the job's old outcome out of the result backend, and never the new one."""

import time

import pytest
from celery import chord, group
from django_celery_results.backends import DatabaseBackend

from celery_reliable import operations, testing
from celery_reliable.enqueue import old_results
from tests.operating.commands import run
from tests.project.shop import tasks
from tests.site import job


@pytest.fixture
def failed(db, monkeypatch):
    db.configure(CELERY_RESULT_BACKEND="django-db", CELERY_RESULT_BACKEND_ALWAYS_RETRY=True)
    monkeypatch.setattr(old_results, "_paused", {})
    with testing.no_broker():
        result = tasks.once.delay("a", "fail ok")
        testing.drain()
        assert state(db, result.id) == "FAILURE"
        yield result.id


def state(site, job_id):
    return site.app.AsyncResult(job_id).state


@pytest.mark.databases
def test_the_old_result_is_forgotten(db, failed):
    run("jobs", "retry", failed, "--dry-run")
    assert state(db, failed) == "FAILURE"
    operations.retry(failed)
    assert state(db, failed) == "PENDING"


def test_the_failure_of_a_chains_later_steps_is_forgotten(db, failed):
    result = (tasks.add.s(0, 1, "give_up") | tasks.add.s(2) | tasks.add.s(3))()
    testing.drain()
    assert state(db, result.id) == "FAILURE"
    operations.retry(result.parent.parent.id)
    assert (state(db, result.id), state(db, result.parent.id)) == ("PENDING", "PENDING")


def test_a_run_that_overtakes_the_retry_keeps_its_result(db, failed, monkeypatch):
    read = DatabaseBackend._get_task_meta_for

    def overtaken(backend, job_id):
        monkeypatch.setattr(DatabaseBackend, "_get_task_meta_for", read)
        old = read(backend, job_id)
        testing.drain()
        return old

    monkeypatch.setattr(DatabaseBackend, "_get_task_meta_for", overtaken)
    operations.retry(failed)
    assert state(db, failed) == "SUCCESS"


def test_a_backend_that_is_down_neither_stops_retries_nor_delays_each(failed, monkeypatch, caplog):
    other = tasks.once.delay("b", "fail")
    testing.drain()
    tries = []

    def time_out(backend, job_id):
        tries.append(job_id)
        time.sleep(0.3)
        raise TimeoutError

    monkeypatch.setattr(DatabaseBackend, "_get_task_meta_for", time_out)
    monkeypatch.setattr(DatabaseBackend, "exception_safe_to_retry", lambda *_: len(tries) < 3)
    assert run("jobs", "retry", "--all") == "2 jobs retried.\n"
    assert (job(failed).state, job(other).state, len(tries)) == ("pending", "pending", 1)
    assert caplog.text.count("old failure") == 2


@pytest.mark.parametrize(("other", "left"), [("plain_replacing", "FAILURE"), ("echo", "PENDING")])
def test_a_members_failure_stays_only_for_a_chord_that_the_backend_counts(db, failed, other, left):
    slow = getattr(tasks, other).s(None).set(countdown=3600)
    result = chord([tasks.add.s(0, 1, "give_up").set(task_id="part"), slow])(tasks.add.s(3))
    testing.drain()
    operations.retry("part")
    assert (state(db, "part"), state(db, result.id)) == (left, "PENDING")


def test_a_members_failure_is_forgotten_in_a_group(db, failed):
    group([tasks.add.s(0, 3, "give_up").set(task_id="member"), tasks.add.s(0, 4)])()
    testing.drain()
    operations.retry("member")
    assert state(db, "member") == "PENDING"
