import asyncio
import random
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from celery_reliable import GiveUp, operations, send_event
from celery_reliable.db.connections import private
from celery_reliable.ledger import events, interventions, recovery, retention, steps, time_travel
from celery_reliable.ledger.steps import Fence, Record
from celery_reliable.models import Job, Phase, Report, SentEvent, Step, StepKind, Tag
from celery_reliable.resuming import records
from celery_reliable.resuming.job import CurrentJob
from celery_reliable.resuming.stores import LedgerStore
from celery_reliable.testing import Crash, crashing, drain
from tests.ledger.helpers import claim
from tests.project.shop.models import Entry
from tests.site import job

from .helpers import (
    as_body,
    autoretried,
    given,
    given_atomically,
    given_secret,
    noting,
    outcomes,
    run,
)


def test_the_first_run_gets_a_value_as_a_replay_does(db):
    value, seen = (1, {2: Decimal("3.0")}, datetime(2030, 1, 1, tzinfo=UTC)), []

    def body(current):
        seen.append(current.step("a", lambda: value))
        assert current.attempt == 2

    assert run(body).state == "succeeded"
    assert seen == [[1, {"2": Decimal("3.0")}, value[2]]] * 2


def test_steps_are_found_by_name(db):
    ran, deploys = [], ["abc", "dcb", "ebdac"]

    def body(current):
        values = [current.step(name, noting(ran, name, name)) for name in deploys.pop(0)]
        assert not deploys
        return values

    assert (run(body).result, ran) == (list("ebdac"), list("abcde"))


@pytest.mark.databases
def test_names_that_a_collation_would_merge_are_apart_and_padding_is_not(db):
    names = ["é", "e", "E", "x" * 5000 + "1", "x" * 5000 + "2", "\0", "😀"]

    def body(current):
        pad = " " * (current.attempt - 1)
        values = [
            current.step(name + pad, lambda i=i: i + 10 * len(pad)) for i, name in enumerate(names)
        ]
        assert current.attempt == 2
        return values

    assert run(body).result == list(range(7))


@pytest.mark.databases
def test_a_step_rolls_back_with_its_transaction_and_may_then_run_again(db):
    def body(current):
        current.checkpoint("before")
        for fails in (True, False):
            with suppress(KeyError), transaction.atomic():
                current.step("write", lambda: Entry.objects.create(name="x").name)
                current.checkpoint(fails)
                if fails:
                    raise KeyError
            assert current.last_checkpoint == ("before" if fails else False)

    assert (run(body).attempts, Entry.objects.count(), Step.objects.count()) == (1, 1, 2)


def test_an_atomic_task_has_no_step_to_show_for_a_failed_attempt(db):
    def body(current):
        current.step("write", lambda: Entry.objects.create(name=str(current.attempt)).name)
        assert current.attempt == 2

    assert run(body, given_atomically).state == "succeeded"
    assert [entry.name for entry in Entry.objects.all()] == ["2"]


@pytest.mark.databases
def test_a_stale_attempt_records_nothing(db):
    old = claim(result := given.delay())
    stale, record = Fence(old.number, old.token), Record("d", "checkpoint", "", b"1")
    assert steps.save(stale, record) and steps.save(stale, record)  # as if its answer was lost
    recovery.hand_back(result.id, old.token, "")
    Job.objects.update(phase=Phase.RUNNING, state="running", token="new")
    (read,) = steps.read(old.number)
    assert not steps.save(stale, record._replace(digest="e"))
    assert not steps.save(stale, record._replace(value=b"2"))
    assert steps.save(Fence(old.number, "new"), read._replace(value=b"3"))
    # In its own transaction, where the claim is checked only afterwards.
    assert not steps.save_in_body(stale, record._replace(value=b"4"))
    assert [record.value for record in steps.read(old.number)] == [b"3"]


def test_an_attempt_that_finds_its_step_recorded_by_another_rolls_back_and_starts_again(db):
    ran = []

    def body(current):
        current.last_checkpoint  # noqa: B018  (it reads the records)
        if not ran:
            blank = current._records.find(StepKind.STEP, "write")
            theirs = blank._replace(value=b'application/json utf-8\n"theirs"', is_done=True)
            steps.save_in_body(Fence(Job.objects.get().number, "stale"), theirs)
        with transaction.atomic():
            return current.step("write", lambda: ran.append(Entry.objects.create()))

    row = run(body)
    assert (row.result, row.attempts, len(ran), Entry.objects.count()) == ("theirs", 1, 1, 0)


def test_a_cancelled_job_records_the_step_that_it_is_in_and_starts_no_other(db):
    ran = []

    def body(current):
        current.step("a", lambda: operations.cancel(current.id).id)
        ran.append(current.should_stop)
        with suppress(BaseException):
            current.step("b", noting(ran, "b"))

    row = run(body)
    assert (row.phase, ran, [step.name for step in row.steps.all()]) == (
        Phase.CANCELLED,
        [True],
        ["a"],
    )


@pytest.mark.parametrize(("afresh", "runs"), [(False, 1), (True, 2)])
def test_an_operator_resumes_a_job_or_starts_it_afresh(db, afresh, runs):
    ran = []

    def body(current):
        current.step("a", noting(ran, "a"))
        current.progress(1)
        raise GiveUp

    row = run(body)
    operations.retry(row.id, afresh=afresh)
    assert (job(row).progress is None) == afresh
    with as_body(body):
        drain()
    assert len(ran) == runs


def test_a_crash_is_free_only_after_new_progress(db):
    def body(current):
        for name in "abcd":
            current.step(name, int)
        current.checkpoint("on the way")
        current.checkpoint("the same each time")
        raise Crash

    with crashing(given, after_step="a"), crashing(given, after_step="c"):
        row = run(body)
    assert (row.reason, row.attempts, outcomes(row)) == ("crashed", 3, ["crashed"] * 6)


def test_free_crashes_come_to_an_end(db, monkeypatch):
    monkeypatch.setattr(steps, "MOST_FREE_CRASHES", 4)

    def body(current):
        current.checkpoint((current.last_checkpoint or 0) + 1)
        raise Crash

    assert outcomes(run(body)) == ["crashed"] * 7


def test_a_worker_that_was_only_cut_off_is_not_refunded_a_free_crash(db):
    running = claim(result := given.delay())
    steps.save(Fence(running.number, running.token), Record("d", "step", "a", b"1", True, True))
    Job.objects.update(wake_at=datetime(2020, 1, 1, tzinfo=UTC), deaths=1)
    recovery.recover_expired(running.number, running.token)
    recovery.forgive(running._replace(deaths=1), "w", "cut off")
    assert (job(result).attempts, job(result).crashes, outcomes(result)) == (0, 0, ["handed_back"])


def test_crashing_after_a_step_that_never_comes_fails_the_test(db):
    with (
        pytest.raises(AssertionError, match=r"no step 'b', but \['a'\]"),
        crashing(given, after_step="b"),
    ):
        run(lambda current: current.step("a", int))


def in_transaction(call):
    with transaction.atomic():
        call()


MISUSES = {
    "cannot be stored as json": lambda j: j.step("a", object),
    "bytes, which is over CELERY_RELIABLE_MAX": lambda j: j.step("a", lambda: "x" * 5000),
    "recorded values are": lambda j: [j.step("ok", lambda: "x" * 3000), j.checkpoint("x" * 3000)],
    "The value of the checkpoint": lambda j: j.checkpoint({1}),
    "at most 3 steps": lambda j: [j.step(f"ok{n}", int) for n in range(3)] + [j.step("a", Crash)],
    "comes twice": lambda j: [j.step("ok", int), j.step("ok", int)],
    "'a' comes twice": lambda j: j.step("a", lambda: j.step("a", int)),
    "loop 'a' comes twice": lambda j: [j.iterate("a", []), j.iterate("a", [])],
    "given no function": lambda j: j.step("a", 5),
    "name is empty": lambda j: j.step(" ", int),
    "name is text": lambda j: j.wait_for(None),
    "not a duration": lambda j: j.sleep("a", "soon"),
    "sleep 'a' is inside a transaction": lambda j: in_transaction(lambda: j.sleep("a", 1)),
    "wait 'a' is inside a transaction": lambda j: in_transaction(lambda: j.wait_for("a")),
    "numbers from 0 up": lambda j: j.progress("3 of 4"),
    "not nan": lambda j: j.progress(float("nan")),
}


@pytest.mark.parametrize("words", MISUSES)
def test_a_misuse_gives_up_at_once_and_stores_nothing(db, monkeypatch, words):
    db.configure(CELERY_RELIABLE_MAX_MESSAGE_BYTES=4000)
    monkeypatch.setattr(records, "MOST_RECORDS", 3)
    row = run(MISUSES[words])
    assert (row.reason, row.attempts) == ("not_retryable", 1) and words in row.error
    assert all(step.name.startswith("ok") for step in row.steps.all())


def test_resuming_reads_all_steps_in_one_query(db):
    def body(current):
        with CaptureQueriesContext(connection) as queries:
            for number in range(50):
                current.step(number, int)
        assert current.attempt == 2
        return len(queries)

    assert run(body).result == 1


def test_a_job_with_a_secret_keeps_none_in_its_steps(db):
    def body(current):
        current.step("pay with hunter2000", lambda: "hunter2000")
        current.progress(1, note="tried hunter2000")
        given_secret.update_state(state="PAYING", meta="hunter2000")
        return ["hunter2000"]

    with as_body(body):
        result = given_secret.delay("hunter2000")
        drain()
    rows = [vars(row) for model in (Job, Step, Report) for row in model.objects.all()]
    stored = [bytes(v) if isinstance(v, memoryview) else v for row in rows for v in row.values()]
    assert len(rows) == 3 and "hunter" not in repr(stored)
    assert (job(result).state, job(result).arguments) == ("succeeded", {})


@pytest.mark.databases
def test_purging_takes_steps_tags_and_events_along(db):
    send_event("read"), send_event("other")
    with as_body(lambda j: [j.wait_for("read"), j.progress(1)]):
        given.apply_async(tags=["a"])
        drain()
    with as_body(lambda j: j.wait_for("unread")):
        given.delay()
        drain()
    send_event("unread")
    assert sum(retention.purge_jobs(retention.ages(-1, None))) == 1
    assert sum(retention.purge_events(-1)) == 2
    assert [event.name for event in SentEvent.objects.all()] == ["unread"]
    assert [step.name for step in Step.objects.all()] == ["unread"]
    assert not (Tag.objects.exists() or Report.objects.exists())


@pytest.mark.in_turn("seed", range(6))
def test_finished_work_is_kept_through_random_faults(db, seed):
    chance, returned, items = random.Random(seed), set(), Counter()
    program = [
        (chance.choice(["step", "atomic", "sleep", "wait", "loop"]), f"n{n}") for n in range(12)
    ]

    def fault():
        if chance.random() < 0.06:
            raise chance.choice([Crash, KeyError])

    def work(name):
        assert name not in returned or pytest.fail(f"{name} ran again")
        fault()
        return name

    def body(current):
        for kind, name in program:
            if kind == "step":
                returned.add(current.step(name, lambda name=name: work(name)))
            elif kind == "atomic":
                with transaction.atomic():
                    current.step(name, lambda name=name: Entry.objects.create(name=name).pk)
                    fault()
            elif kind == "sleep":
                current.sleep(name, "1h")
            elif kind == "wait":
                assert current.wait_for(name) == name or pytest.fail("wrong payload")
            else:
                for item in current.iterate(name, range(4)):
                    items[name, item] += 1
                    fault()
            fault()

    result, unsent = given.delay(), [name for kind, name in program if kind == "wait"]
    chance.shuffle(unsent)
    with as_body(body):
        for _ in range(200):
            if unsent and chance.random() < 0.5:
                assert send_event(unsent[-1], unsent[-1]) and not send_event(unsent.pop(), "late")
            drain(skip_waits=chance.random() < 0.7)
            if job(result).state == "succeeded":
                break
            with suppress(operations.Refused):
                chance.choice(
                    [operations.cancel, operations.retry, operations.retry, operations.run_now]
                )(result.id)
    assert job(result).state == "succeeded"
    assert sorted(e.name for e in Entry.objects.all()) == sorted(
        n for k, n in program if k == "atomic"
    )
    assert set(items) == {(n, item) for kind, n in program if kind == "loop" for item in range(4)}


def test_a_step_that_has_committed_is_known_though_a_hook_raises(db):
    def write():
        transaction.on_commit(lambda: 1 / 0)
        return Entry.objects.create().pk

    def body(current):
        for _ in range(2):
            with suppress(ZeroDivisionError), transaction.atomic():
                current.step("write", write)

    assert "comes twice" in run(body).error and Entry.objects.count() == 1


def test_a_body_that_is_not_async_gets_no_coroutines_from_a_loop_around_it():
    async def notebook():
        return given()

    with as_body(lambda current: [current.step("a", lambda: 1), current.sleep("b", 1)]):
        assert asyncio.run(notebook()) == [1, None]


@pytest.mark.databases("postgresql", "mariadb")
def test_open_transactions_with_records_and_tags_hold_up_no_other_job(db):
    other, mine = (claim(given.delay()) for _ in range(2))
    store = LedgerStore(mine, bool, is_named=False)
    current = CurrentJob(given, mine.job_id, 1, records.Records(store, {}))
    first = given.apply_async(idempotency_key="k", tags="user:7")
    with transaction.atomic():
        current.checkpoint(1), current.checkpoint(2)
        assert given.apply_async(idempotency_key="k", tags="user:7").id == first.id
        with private():  # which waits a second for a lock, and then raises
            assert steps.save(Fence(other.number, other.token), Record("f" * 32, "step", "a"))
            Tag.objects.create(job_id=-1, digest="0" * 32)
            assert interventions.cancel(mine.job_id).phase == Phase.STOPPING
    current.finish(None)


def test_a_step_may_enqueue_a_job_and_a_free_crash_outlasts_expires(db):
    with (
        as_body(lambda j: j.step("child", lambda: autoretried.apply_async((1,), countdown=1000))),
        crashing(given, after_step="child"),
    ):
        result = given.apply_async(expires=60)
        with mock.patch.object(events, "recovered", lambda *_: time_travel.let_pass(100)):
            drain()
    assert job(result).result == Job.objects.get(task=autoretried.name).id
