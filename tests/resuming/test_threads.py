"""A body that passes its job to threads of its own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from django.db import connections, transaction

from celery_reliable.db.transactions import end_transaction_of
from celery_reliable.ledger import steps
from celery_reliable.models import Step
from celery_reliable.resuming import records
from celery_reliable.resuming.job import CurrentJob
from celery_reliable.resuming.stores import LedgerStore
from tests.ledger.helpers import claim
from tests.project.shop.models import Entry

from .helpers import given, run


@pytest.fixture
def current(db):
    running = claim(given.delay())
    store = LedgerStore(running, lambda: False, is_named=False, in_test=False)
    return CurrentJob(given, running.job_id, 1, records.Records(store, {}))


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


@pytest.mark.databases("mariadb")
def test_the_bodys_session_loses_its_name_though_another_thread_came_later(current):
    write(current, "a")
    in_threads(lambda: write(current, "b"))
    current.finish(None)
    assert in_threads(lambda: end_transaction_of(current._store.fence.token)) == [False]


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
