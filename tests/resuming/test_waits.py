import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection, transaction

from celery_reliable import GiveUp, MessageTooLarge, operations, send_event
from celery_reliable.db.clock import database_now
from celery_reliable.ledger import attempts, dispatch, looks, time_travel
from celery_reliable.ledger.attempts import AttemptResult
from celery_reliable.ledger.gates import base, event
from celery_reliable.ledger.steps import Record, Suspension
from celery_reliable.maintenance import duties
from celery_reliable.models import Job, Key, Outcome, Phase, Place, SentEvent
from celery_reliable.policy.keys import event_gate
from celery_reliable.policy.text import Failure
from celery_reliable.testing import drain, run_immediately
from tests.ledger.helpers import claim, sweep
from tests.site import job

from .helpers import as_body, given, given_debounced, given_in_order, given_limited, outcomes, run


def suspend(running, name):
    waiting = Suspension(Record(name, "wait", name), None, event_gate(name, None))
    result = AttemptResult(Outcome.SUSPENDED, Failure(""), 0, suspension=waiting)
    dispatch.take([attempts.record(running.job_id, running.token, result).number])


def seconds_until(moment):
    return round((moment - database_now()).total_seconds(), -2)


def test_a_sleep_is_no_error_and_no_attempt_and_outlasts_expires(db):
    def body(current):
        for day in range(5):
            try:
                current.sleep(f"day {day}", "1d")
            except Exception:
                pytest.fail("it was caught")

    with as_body(body):
        result = given.apply_async(expires=60)
        drain()
        assert (seconds_until(job(result).due_at), job(result).error) == (86400, "")
        drain(skip_waits=True)
    assert (job(result).attempts, outcomes(result)) == (1, ["suspended", "succeeded"])


@pytest.mark.parametrize("then", [int, lambda: 1 / 0])
def test_a_body_cannot_swallow_its_suspension(db, then):
    def body(current):
        with suppress(BaseException):
            current.sleep("a", "1h")
        return then()

    assert outcomes(run(body, skip_waits=False)) == ["suspended"]


def test_run_now_ends_a_sleep_but_not_a_wait(db):
    with as_body(lambda current: [current.sleep("a", "1h"), current.wait_for("e")]):
        result = given.delay()
        drain()
        operations.run_now(result.id)
        drain()
    with pytest.raises(operations.Refused, match="waits for an event"):
        operations.run_now(result.id)


@pytest.mark.databases
def test_a_timeout_counts_from_the_first_wait_and_stays_a_timeout(db):
    def body(current):
        try:
            return current.wait_for("paid", timeout="1h")
        except TimeoutError:
            current.sleep("a", 1000)
            return ["late", current.wait_for("paid", timeout="1h")]

    with as_body(body):
        result = given.delay()
        drain()
        time_travel.let_pass(3000)
        operations.cancel(result.id), operations.retry(result.id), drain()
        assert (job(result).phase, seconds_until(job(result).wake_at)) == (Phase.HELD, 600)
        time_travel.let_pass(601), drain()
        send_event("paid", 5), drain(skip_waits=True)
    assert job(result).result == ["late", 5]


def test_a_job_that_gave_up_for_a_timeout_waits_anew_when_it_is_retried(db):
    with as_body(lambda current: current.wait_for("paid", timeout=0.5)):
        result = given.delay()
        drain(skip_waits=True)
        assert job(result).error.startswith("TimeoutError: The event 'paid'")
        assert job(result).attempts == 1
        operations.retry(result.id), send_event("paid", 5), drain()
    assert job(result).result == 5


@pytest.mark.databases
def test_an_event_that_rolls_back_never_happened(db):
    with as_body(lambda current: current.wait_for(7)):
        result = given.delay()
        drain()
        with suppress(KeyError), transaction.atomic():
            send_event(7, "undone")
            raise KeyError
        assert drain() == []
        with transaction.atomic():
            assert send_event(" 7", None) and not send_event("7", "second")
        assert [(row.id, row.result) for row in drain()] == [(result.id, None)]


@pytest.mark.parametrize(
    ("payload", "error"),
    [(object(), TypeError), ("x" * 300_000, MessageTooLarge)],
    ids=["type", "size"],
)
def test_a_payload_that_cannot_be_stored_is_refused(db, payload, error):
    with pytest.raises(error, match="The payload of event 'e'"):
        send_event("e", payload)
    assert not (SentEvent.objects.exists() or Key.objects.exists())


def test_events_and_tags_of_different_tenants_never_meet(db):
    tenant = [None]
    db.configure()
    with pytest.MonkeyPatch.context() as patch, as_body(lambda current: current.wait_for("e")):
        patch.setitem(vars(duties.settings()), "key_scope", lambda: tenant[0])
        results = {}
        for tenant[0] in ("a", "b", None):
            results[tenant[0]] = given.apply_async(tags="user:7")
        drain()
        tenant[0] = "a"
        assert [row.id for row in Job.objects.tagged("user:7")] == [results["a"].id]
        send_event("e", "for a")
        tenant[0] = None
        assert [(row.id, row.result) for row in drain()] == [(results["a"].id, "for a")]
        assert Job.objects.tagged("user:7", any_tenant=True).count() == 3


@pytest.mark.databases("postgresql", "mariadb")
def test_a_job_that_begins_to_wait_while_the_event_is_uncommitted_is_woken(db):
    running, sent, waits = claim(given.delay()), threading.Event(), threading.Event()

    def send():
        with transaction.atomic():
            event.send(event_gate("e", None), "e", b"")  # as from a caller that dies on commit
            sent.set()
            waits.wait(30)
        connection.close()

    (sender := threading.Thread(target=send)).start()
    sent.wait(30)
    suspend(running, "e"), sweep()
    assert Job.objects.get().phase == Phase.HELD
    waits.set(), sender.join(), sweep()
    assert Job.objects.get().phase == Phase.SENT


@pytest.mark.databases
def test_one_event_wakes_all_its_jobs_and_until_then_nothing_is_due(db, monkeypatch):
    monkeypatch.setattr(base, "BATCH", 3)
    for result in given.delay_many([()] * 10):
        suspend(claim(result), "e")
    sweep()
    assert duties.read_due_work().times == {}
    time_travel.let_pass(5000)
    event.send(event_gate("e", None), "e", b"")
    assert len(looks.after_event(event_gate("e", None))) == 3
    sweep()
    assert {(row.phase, seconds_until(row.due_at)) for row in Job.objects.all()} == {
        (Phase.SENT, 0)
    }


@pytest.mark.parametrize("suspension", [lambda j: j.sleep("a", "1h"), lambda j: j.wait_for("e")])
def test_a_suspended_job_frees_its_place_and_keeps_its_ordering_key(db, suspension):
    with as_body(suspension):
        limited, ordered = given_limited.delay_many([()] * 2), given_in_order.delay_many([()] * 2)
        drain()
        assert [outcomes(r) for r in (*limited, *ordered)] == [["suspended"]] * 3 + [[]]
        assert not Place.objects.exists()
        operations.cancel(ordered[0].id), drain()
    assert (job(ordered[0]).state, outcomes(ordered[1])) == ("cancelled", ["suspended"])


def test_a_later_debounced_call_does_not_drop_a_run_that_sleeps(db):
    with as_body(lambda current: [current.sleep("a", "1h"), current.id][1]):
        first = given_debounced.delay()
        time_travel.let_pass(2), drain()
        second = given_debounced.delay()
        drain(skip_waits=True)
    assert [job(result).result for result in (first, second)] == [first.id, second.id]


def test_an_event_runs_its_job_at_once_under_run_immediately(db):
    with as_body(lambda current: current.wait_for("e")), run_immediately():
        result = given.delay()
        send_event("e", 5)
        assert job(result).result == 5


def test_a_deadline_that_has_passed_on_resuming_is_no_error(db):
    deadlines = [datetime.now(UTC) + timedelta(days=1), datetime(2020, 1, 1, tzinfo=UTC)]

    def body(current):
        deadline = deadlines.pop(0)
        current.sleep("due", deadline)
        return current.wait_for("e", timeout=deadline - datetime.now(UTC))

    send_event("e", 5)
    row = run(body)
    assert (row.result, outcomes(row)) == (5, ["suspended", "succeeded"])


def test_a_timeout_that_the_body_has_handled_stays_when_its_job_is_retried(db):
    def body(current):
        with suppress(TimeoutError):
            return current.wait_for("paid", timeout=1)
        raise GiveUp("the refund failed")

    row = run(body)
    operations.retry(row.id), send_event("paid")
    with as_body(body):
        assert [each.state for each in drain()] == ["gave_up"]
