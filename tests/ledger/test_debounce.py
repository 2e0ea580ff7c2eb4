"""Debouncing, on the ledger itself."""

import threading

import pytest
from celery import chord
from django.db import connection, transaction

from celery_reliable import Debounce, operations, reliable_task, testing
from celery_reliable.ledger import attempts, claims, dispatch, time_travel
from celery_reliable.ledger.attempts import Success
from celery_reliable.ledger.claims import ClaimRequest
from celery_reliable.models import Job, Phase, Reason
from celery_reliable.policy.envelope import unpack
from tests.project.shop import flow, tasks
from tests.site import job

from .helpers import claim, fail, finish, order, sent, sweep

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db")]

in_order = tasks.scripted(
    "debounced_in_order", backoff=["1h"], debounce=Debounce("{key}", 1), ordering_key="{key}"
)


@reliable_task(name="shop.moving_debounced", bind=True, debounce=Debounce("{key}", 1))
def moving(self, key, to=None):
    raise self.retry(args=(to,))


def after(seconds):
    time_travel.let_pass(seconds)
    testing.drain()


def test_calls_merge_into_one_job_that_runs_after_the_last():
    first = flow.debounced.delay("first", key=1)
    other = flow.debounced.delay("other", key=2)
    Job.objects.filter(id=other.id).update(wake_at="2100-01-01 00:00Z")
    many = flow.debounced.delay_many({"name": f"n{n}", "key": 1} for n in range(5))
    with transaction.atomic():
        flow.debounced.delay("undone", key=1)
        transaction.set_rollback(True)
    assert {(each.id, each.duplicate) for each in many} == {(first.id, True)}
    assert (first.duplicate, other.duplicate) == (False, False)
    testing.assert_enqueued(flow.debounced, "n4", key=1)
    after(1.1)
    assert order() == ["n4"]


def test_a_call_puts_the_run_off_and_its_message_no_longer_claims():
    result = flow.debounced.delay("old", key=1)
    time_travel.let_pass(2), sweep()
    stale = ClaimRequest(result.id, job(result).revision, "t", "w", 10, job(result).kinds)
    assert (sent(), flow.debounced.delay("new", key=1).duplicate) == ([result], True)
    assert job(result).phase == Phase.WAITING
    time_travel.let_pass(2)
    assert claims.claim([stale]) == [None]
    testing.drain()
    assert order() == ["new"]


def test_calls_during_a_run_give_one_more_run_after_it():
    first = flow.debounced.delay("first", key=1)
    time_travel.let_pass(2)
    running = claim(first)
    second, third = (flow.debounced.delay(name, key=1) for name in ("second", "third"))
    assert (second.duplicate, third.duplicate, third.id) == (False, True, second.id)
    after(2)
    assert (order(), job(second).phase) == ([], Phase.HELD)
    attempts.succeed([Success(running)])
    testing.drain()
    assert order() == ["third"]


def test_a_later_call_takes_the_place_of_a_retry_and_gives_it_its_outcome():
    failing = (flow.debounced.s("failing", "fail", key=1) | tasks.echo.s())().parent
    after(2)
    later = flow.debounced.delay("later", key=1)
    after(2)
    assert order() == ["failing", "later"]
    assert (job(failing).state, job(failing).reason) == ("succeeded", Reason.DUPLICATE)
    assert (job(later).state, Job.objects.unsettled().count()) == ("succeeded", 0)
    assert b"later" in unpack(Job.objects.get(task="shop.echo").message)[1]


def test_a_job_that_fails_while_the_next_is_due_does_not_hold_that_up():
    first = flow.debounced.delay("first", key=1)
    time_travel.let_pass(2)
    running = claim(first)
    flow.debounced.delay("second", key=1)
    after(2)
    result = attempts.AttemptResult(attempts.Outcome.FAILED, attempts.Failure("no"), 3600)
    attempts.record(first.id, running.token, result)
    testing.drain()
    assert (order(), job(first).state) == (["second"], "succeeded")


def test_calls_that_never_stop_run_at_max_wait():
    for n in range(12):
        flow.bounded.delay(f"n{n}", key=1)
        due = Job.objects.latest("number")
        assert (due.due_at - due.enqueued_at).total_seconds() <= 3
        after(0.55)
    after(2)
    assert 2 <= len(order()) <= 4
    assert order()[-1] == "n11"


def test_past_max_wait_calls_still_merge_while_a_gate_holds_the_job():
    blocker = flow.single.delay("blocker", key="h")
    first = flow.debounced_single.delay("n0", key=1, host="h")
    for n in range(1, 4):
        time_travel.let_pass(4), sweep()
        assert flow.debounced_single.delay(f"n{n}", key=1, host="h").id == first.id
    finish(blocker)
    testing.drain()
    assert order() == ["n3"]


def test_a_merged_call_brings_its_own_limits_and_gives_up_the_jobs_place():
    moved = flow.debounced_single.delay("old", key=1, host="a")
    time_travel.let_pass(1.5), sweep()
    behind = flow.single.delay("behind", key="a")
    assert sent() == [moved]
    flow.debounced_single.delay("new", key=1, host="b"), sweep()
    assert (sent(), job(moved).limit_keys) == ([behind], ["one:b"])


def test_the_last_call_decides_when_the_job_expires():
    flow.debounced.apply_async(["first"], {"key": 1}, expires=5)
    flow.debounced.delay("last", key=1)
    after(10)
    assert order() == ["last"]


def test_each_call_in_a_canvas_gets_the_outcome_of_the_one_run():
    members = [flow.debounced.s(f"n{n}", key=1) for n in range(3)]
    chord(members)(tasks.echo.s())
    testing.drain(skip_waits=True)
    assert order() == ["n2"]
    assert b'["n2", "n2", "n2"]' in unpack(Job.objects.get(task="shop.echo").message)[1]


def test_a_job_that_was_cancelled_takes_no_calls():
    cancelled = flow.debounced.delay("cancelled", key=1)
    operations.cancel(cancelled.id)
    assert not flow.debounced.delay("next", key=1).duplicate
    operations.retry(cancelled.id)
    testing.drain(skip_waits=True)
    assert order() == ["cancelled", "next"]


def test_a_debounced_call_takes_no_idempotency_key():
    with pytest.raises(TypeError, match=r"shop\.debounced is debounced"):
        flow.debounced.apply_async(["a"], idempotency_key="k")


@pytest.mark.databases("postgresql", "mariadb")
def test_racing_calls_give_one_job_with_the_arguments_that_committed_last():
    def call(me):
        barrier.wait(30)
        for n in range(10):
            with transaction.atomic():
                flow.debounced.delay(f"{me}-{n}", key=1)
                committed.append(f"{me}-{n}")  # under the job's lock
        connection.close()

    barrier, committed = threading.Barrier(3), []
    threads = [threading.Thread(target=call, args=(me,)) for me in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    testing.drain(skip_waits=True)
    assert (len(committed), order()) == (30, committed[-1:])


def test_a_retry_and_a_later_call_that_fall_due_together_leave_no_dead_message():
    first = flow.debounced.delay("a", key=1)
    time_travel.let_pass(2), fail(first, 1)
    flow.debounced.delay("b", key=1)
    time_travel.let_pass(2)
    (outgoing,) = dispatch.take_due(Phase.WAITING)[1]
    assert (outgoing.id, outgoing.revision) == (first.id, job(first).revision)


def test_a_retry_that_a_limit_holds_is_superseded_and_so_may_its_successor_be():
    first = flow.debounced_single.delay("a", key=1, host="h")
    time_travel.let_pass(2), fail(first, 1), sweep()
    blocker = flow.single.delay("blocker", key="h")
    second = flow.debounced_single.delay("b", key=1, host="h")
    time_travel.let_pass(2), sweep(), finish(blocker), sweep()
    fail(second, 3600)
    flow.debounced_single.delay("c", key=1, host="h")
    testing.drain(skip_waits=True)
    assert (order(), job(first).state, job(second).state) == (["c"], "succeeded", "succeeded")


def test_an_ordering_key_does_not_keep_a_later_call_behind_a_backoff():
    in_order.delay("a", "fail", key=1), after(2)
    in_order.delay("b", key=1), after(2)
    assert order() == ["a", "b"]


def test_a_retry_cannot_move_to_another_debounce_key():
    result = moving.delay(1, 2)
    after(2)
    assert "cannot move a job to the debounce key '2'" in job(result).error
