"""Limits, debounces and pauses beside other transactions."""

import threading

import pytest
from django.db import connection, transaction

from celery_reliable import operations, testing
from celery_reliable.ledger import admission, claims, dispatch, looks, time_travel
from celery_reliable.ledger.limits import lanes
from celery_reliable.models import Job, Phase
from tests.project.shop import flow, tasks
from tests.site import elsewhere, job

from .helpers import claim, fail, finish, order, sent, sweep

pytestmark = [pytest.mark.databases("postgresql", "mariadb"), pytest.mark.usefixtures("db")]


class Other(threading.Thread):
    def __init__(self, action):
        super().__init__()
        self.action, self.error = action, None
        self.start()

    def run(self):
        try:
            self.action()
        except Exception as error:
            self.error = error
        finally:
            connection.close()

    def done(self):
        self.join(30)
        assert (self.error, self.is_alive()) == (None, False)


@pytest.fixture
def repeatable_read(db):
    with connection.cursor() as cursor:
        what = "SESSION" if connection.vendor == "mysql" else "SESSION CHARACTERISTICS AS"
        cursor.execute(f"SET {what} TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    yield
    connection.close()


def before(monkeypatch, owner, name, action):
    def once(*args, real=getattr(owner, name)):  # noqa: B008
        monkeypatch.setattr(owner, name, real)
        action()
        return real(*args)

    monkeypatch.setattr(owner, name, once)


def test_a_job_that_is_held_before_a_resume_commits_is_not_stranded():
    operations.pause(task=tasks.work)
    with elsewhere(lambda: operations.resume(task=tasks.work)):
        claim(tasks.work.delay("a")), sweep()
    testing.drain()
    assert order() == ["a"]


def test_a_callers_isolation_level_does_not_hide_a_place_that_was_just_taken(
    repeatable_read, monkeypatch
):
    finish(flow.single.delay("first", key=1))
    other = flow.single.apply_async(["other"], {"key": 1}, countdown=1)
    time_travel.let_pass(2)
    before(monkeypatch, admission, "_ask", lambda: Other(lambda: dispatch.take([other.id])).done())
    last = flow.single.delay("last", key=1)
    assert (sent(), job(last).phase) == ([other], Phase.HELD)
    assert isinstance(claim(other), claims.Claim)


def test_nor_one_that_was_just_given_up(repeatable_read, monkeypatch):
    first = flow.single.delay("first", key=1)
    before(monkeypatch, admission, "_ask", lambda: Other(lambda: finish(first)).done())
    last = flow.single.delay("last", key=1)
    assert (sent(), job(last).has_places) == ([last], True)


@pytest.mark.databases("mariadb")
def test_a_call_merges_into_a_job_that_is_newer_than_its_snapshot(repeatable_read):
    known = flow.debounced_single.delay("1", key=1, host="a")
    with transaction.atomic():
        Job.objects.count()
        Other(lambda: flow.debounced.delay("unseen", key=1)).done()
        Other(lambda: flow.debounced_single.delay("2", key=1, host="b")).done()
        assert flow.debounced.delay("last", key=1).duplicate
        flow.debounced_single.delay("3", key=1, host="a")
    assert job(known).limit_keys == ["one:a"]


@pytest.mark.databases("mariadb")
def test_a_merge_blocks_no_other_key(repeatable_read):
    flow.debounced.delay("a", key=1)
    with transaction.atomic():
        flow.debounced.delay("b", key=1)
        Other(lambda: tasks.ordered.delay("unrelated", key=9)).done()


def test_a_merge_that_has_not_committed_does_not_stall_a_limit():
    blocker = flow.single.delay("blocker", key="h")
    flow.debounced_single.delay("a", key=1, host="h")
    time_travel.let_pass(1.5), sweep()
    behind = flow.single.delay("behind", key="h")
    with elsewhere(lambda: flow.debounced_single.delay("b", key=1, host="h")):
        finish(blocker)
        assert sent() == [behind]


def test_batches_of_debounced_calls_in_opposite_orders_do_not_deadlock():
    calls = [{"name": "n", "key": n} for n in range(30)]
    flow.debounced.delay_many(calls)
    threads = [Other(lambda c=c: flow.debounced.delay_many(c)) for c in (calls, calls[::-1])]
    [each.done() for each in threads]
    assert Job.objects.count() == 30


def test_superseding_does_not_wait_for_a_look_that_waits_for_its_limit(monkeypatch):
    def start_look():
        threads.append(Other(looks.look_at_due))
        assert has_keys.wait(30)

    first, has_keys, threads = (
        flow.debounced_single.delay("a", key=1, host="h"),
        threading.Event(),
        [],
    )
    time_travel.let_pass(2), fail(first, 3600)
    flow.debounced_single.delay("b", key=1, host="h")
    time_travel.let_pass(2)
    before(monkeypatch, lanes, "release", has_keys.set)
    before(monkeypatch, admission, "_hold", start_look)
    dispatch.take_due(Phase.WAITING)
    threads[0].done()
    testing.drain()
    assert (order(), job(first).state) == (["b"], "succeeded")
