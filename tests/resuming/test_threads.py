"""A body that passes its job to threads of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
from django.db import OperationalError, connection, connections, transaction

from celery_reliable.db.transactions import end_transaction_of
from celery_reliable.ledger import steps
from celery_reliable.models import Step
from celery_reliable.resuming import records
from celery_reliable.resuming.job import CurrentJob
from celery_reliable.resuming.stores import LedgerStore
from tests.harness.waiting import wait_for
from tests.ledger.helpers import claim
from tests.project.shop.models import Entry
from tests.project.shop.resumable import is_a_lock_awaited

from .helpers import as_body, given, given_atomically, run


@pytest.fixture
def current(db):
    running = claim(given.delay())
    store = LedgerStore(running, lambda: False, is_named=False)
    return CurrentJob(given, running.job_id, 1, records.Records(store, {}))


@pytest.fixture
def second(db):
    """The alias of a database that is not the ledger's."""
    connections.settings["second"] = dict(connections.settings["default"])
    yield "second"
    connections["second"].close()
    del connections["second"], connections.settings["second"]


def stored_checkpoint():
    return Step.objects.get(kind="checkpoint").value


def in_threads(*calls):
    def closing(call):
        try:
            return call()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(closing, calls))


def write(current, name):
    with transaction.atomic():
        return current.step(name, lambda: Entry.objects.create(name=name).name)


def test_a_slow_first_reading_does_not_hide_what_another_thread_has_recorded(current):
    def read_slowly():
        del current._store.read
        found = current._store.read()
        in_threads(lambda: current.checkpoint("theirs"))
        return found

    current._store.read = read_slowly
    assert current.last_checkpoint == "theirs"


def test_a_rollback_is_noticed_though_another_thread_has_recorded_a_step(current):
    with suppress(KeyError), transaction.atomic():
        write(current, "a")
        in_threads(lambda: current.step("b", int))
        raise KeyError
    assert in_threads(lambda: write(current, "a")) == ["a"]
    assert (Entry.objects.count(), Step.objects.count()) == (1, 2)


def test_a_thread_is_not_told_to_stop_because_another_is_asking(current, monkeypatch):
    told, phase_under = [], steps.phase_under

    def asking(fence):
        told.extend(in_threads(lambda: current.should_stop))
        return phase_under(fence)

    monkeypatch.setattr(steps, "phase_under", asking)
    current._store.answered_at -= 3600  # as after a long download
    assert (current.should_stop, told) == (False, [False])


@pytest.mark.parametrize(("silence", "told"), [(0, False), (3600, True)])
def test_a_body_is_told_to_stop_once_the_ledger_has_not_answered_for_a_lease(
    current, monkeypatch, silence, told
):
    def away(fence):
        raise OperationalError

    monkeypatch.setattr(steps, "phase_under", away)
    current._store.answered_at -= silence
    assert current.should_stop is told


@pytest.mark.databases("mariadb")
def test_the_bodys_session_loses_its_name_though_another_thread_came_later(current):
    write(current, "a")
    in_threads(lambda: write(current, "b"))
    current.finish(None)
    assert in_threads(lambda: end_transaction_of(current._store.fence.token)) == [False]


@pytest.mark.parametrize("block", [nullcontext, transaction.atomic])
def test_a_checkpoint_that_waits_for_another_threads_is_not_taken_for_a_cancel(current, block):
    def first():
        with transaction.atomic():
            current.checkpoint("first"), saved.set(), wait_for(is_a_lock_awaited)

    def later():
        saved.wait()
        with block():
            current.checkpoint("later")

    saved = threading.Event()
    in_threads(first, later)
    assert (stored_checkpoint(), current.should_stop) == ("later", False)


def test_a_commit_on_another_database_stores_only_its_own_latest_checkpoint(current, second):
    def theirs():
        with suppress(KeyError), transaction.atomic(second):
            current.checkpoint("rolled back"), saved.set(), committed.wait()
            raise KeyError

    saved, committed = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic(second):
            current.checkpoint("early"), current.checkpoint("committed")
            pool.submit(in_threads, theirs), saved.wait()
        committed.set()
    assert stored_checkpoint() == current.last_checkpoint == "committed"


def test_a_thread_that_reads_during_a_commits_hooks_takes_nothing_for_rolled_back(current, second):
    def read_and_save(record):
        seen.extend(in_threads(lambda: current.last_checkpoint))
        save(record)

    seen, save, current._store.save = [], current._store.save, read_and_save
    with transaction.atomic(second):
        current.checkpoint("kept"), current.step("b", int)
    assert (seen, stored_checkpoint()) == (["kept"] * 2, "kept")


def test_a_record_that_was_committed_by_hand_outlasts_a_later_rollback(current):
    transaction.set_autocommit(False)
    try:
        with transaction.atomic():
            current.checkpoint("kept")
        current.step("b", int)
    finally:
        transaction.rollback(), transaction.set_autocommit(True)
    assert stored_checkpoint() == current.last_checkpoint == "kept"


def test_recovery_finds_the_transaction_of_an_atomic_tasks_thread(db):
    def in_transaction(current):
        with transaction.atomic(), connection.cursor() as cursor:
            current.step("a", int), cursor.execute("SHOW application_name")
            return cursor.fetchone()[0]

    running = claim(given_atomically.delay())
    store = LedgerStore(running, bool, is_named=True)
    current = CurrentJob(given_atomically, running.job_id, 1, records.Records(store, {}))
    assert in_threads(lambda: in_transaction(current)) == [f"celery_reliable {running.token}"]


def test_a_thread_that_cannot_see_a_tests_transaction_says_so(db):
    def body(current):
        assert not (runs.append(1) or runs[5:])
        return in_threads(lambda: current.step("a", int))

    runs = []
    assert run(body).result == [0]
    with transaction.atomic():
        row = run(body)
    assert (row.reason, len(runs)) == ("not_retryable", 2) and "TransactionTestCase" in row.error


def test_a_threads_rollback_is_noticed_in_an_eager_call_inside_a_transaction(db):
    def twice(current):
        with suppress(KeyError), transaction.atomic():
            current.step("a", lambda: "rolled back")
            raise KeyError
        return current.step("a", lambda: "again")

    with transaction.atomic(), as_body(lambda current: in_threads(lambda: twice(current))):
        assert given.apply().result == ["again"]


@pytest.mark.parametrize(("value", "most"), [("x" * 1500, 100), (0, 3)])
def test_steps_that_were_rolled_back_count_against_no_limit(db, monkeypatch, value, most):
    db.configure(CELERY_RELIABLE_MAX_MESSAGE_BYTES=4000)
    monkeypatch.setattr(records, "MOST_RECORDS", most)

    def body(current):
        for name in "abcde":
            with suppress(KeyError), transaction.atomic():
                current.step(name, lambda: value)
                raise KeyError

    assert run(body).state == "succeeded"
