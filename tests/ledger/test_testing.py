"""`celery_reliable.testing`, inside a transaction as under Django's TestCase."""

from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from celery import chain, chord
from django.db import transaction

from celery_reliable import ReliableTask, signals, testing
from celery_reliable.models import Job, Schedule
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import job, outcomes, runs

pytestmark = pytest.mark.databases


@pytest.fixture(autouse=True)
def in_a_transaction(db):
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def test_listing_and_asserting():
    testing.assert_not_enqueued(tasks.work)
    result = tasks.work.delay("a", key=(1, 2))
    assert testing.assert_enqueued(tasks.work, name="a", script="ok", key=[1, 2]).id == result.id
    assert [(j.task, j.args) for j in testing.enqueued()] == [("shop.work", ("a",))]
    assert testing.enqueued("shop.once") == []
    with pytest.raises(AssertionError, match='name="a"'):
        testing.assert_enqueued(tasks.work, "b")
    with pytest.raises(AssertionError):
        testing.assert_not_enqueued(tasks.work)


def test_assertions_take_names_wildcards_and_what_json_changes():
    tasks.work.delay("a", key={1: "x"})
    testing.assert_enqueued("shop.work", mock.ANY, key={1: "x"})
    for unusable in ("work", tasks.plain):
        with pytest.raises(TypeError, match="not a reliable task"):
            testing.assert_not_enqueued(unusable)


def test_drain_stops_at_waits_or_jumps_them(db):
    hooks = []

    @db.app.task(base=ReliableTask, shared=False, on_give_up=lambda task, job: hooks.append(job))
    def deliver(event):
        raise ConnectionError("refused")

    deliver.delay(7)
    assert [(row.state, row.attempts) for row in testing.drain()] == [("pending", 1)]
    assert [(row.state, row.attempts) for row in testing.drain(skip_waits=True)] == [("gave_up", 6)]
    assert [(job.args, job.attempts, job.error) for job in hooks] == [
        ((7,), 6, "ConnectionError: refused")
    ]


def test_a_hook_gets_the_arguments_by_name_however_they_were_spelled(db):
    seen = []

    def hook(task, job):
        seen.append(job.arguments)

    @db.app.task(base=ReliableTask, shared=False, backoff=[], typing=False, on_give_up=hook)
    def charge(order, currency="EUR"):
        raise ConnectionError("refused")

    for args, kwargs in (([7], {}), ([], {"order": 7}), ([7, "EUR"], {}), ([7], {"removed": 1})):
        charge.apply_async(args, kwargs)
        testing.drain()
    charge.apply(kwargs={"order": 7})
    usual = {"order": 7, "currency": "EUR"}
    assert seen == [usual, usual, usual, {"order": 7, "removed": 1}, usual]


def test_crashes():
    result = tasks.atomic.delay("a", "write")
    with testing.crashing(tasks.atomic):
        testing.drain()
    assert (outcomes(result), Entry.objects.count()) == (["crashed", "succeeded"], 1)
    poison = tasks.work.delay("poison")
    with testing.crashing(tasks.work, times=9):
        testing.drain(skip_waits=True)
    assert (job(poison).reason, len(notes("hook"))) == ("crashed", 1)


def test_canvases(db):
    db.configure(CELERY_RESULT_BACKEND="cache+memory://")
    results = [
        chain(tasks.add.s(0, 1, "fail ok"), tasks.add.s(2))(),
        chord([tasks.add.s(0, 3)], tasks.add.s(4))(),
    ]
    testing.drain(skip_waits=True)
    assert [result.get(timeout=1) for result in results] == [3, 7]


def test_a_job_that_never_ends_fails_the_test():
    tasks.work.delay("a", "snooze")
    with pytest.raises(AssertionError, match="still due"):
        testing.drain(skip_waits=True, limit=20)


def test_firing_schedules(db):
    db.configure(
        CELERY_BEAT_SCHEDULE={"code": {"task": "shop.work", "schedule": 7200, "args": ["code"]}}
    )
    Schedule.objects.create(name="hand", task="shop.idempotent", args=["hand"], every="1h")
    fired = testing.fire_schedules(datetime.now(UTC) + timedelta(hours=3, minutes=1))
    testing.drain()
    assert (len(fired), runs("hand"), runs("code")) == (4, 3, 1)
    assert {run["occurrence"] for run in notes("start")} == {
        j.scheduled_for.isoformat() for j in fired
    }


def test_a_hook_that_never_succeeds_is_visible(db):
    def broken(task, job):
        raise RuntimeError("mail is down")

    @db.app.task(base=ReliableTask, shared=False, backoff=[], on_give_up=broken)
    def failing():
        raise ValueError

    failing.delay()
    (row,) = testing.drain(skip_waits=True)
    assert (row.hook, row.follow_up.failures, row.follow_up.error) == (
        "failed",
        24,
        "RuntimeError: mail is down",
    )


def test_overrides_and_handlers_are_part_of_the_attempt(db):
    calls = []

    class Tenant:
        def __call__(self, *args):
            calls.append("call")
            return self.run(*args)

        def before_start(self, *args):
            calls.append("before")
            if len(calls) == 1:
                raise ConnectionError

    class Base(Tenant, ReliableTask):
        pass

    @db.app.task(base=Base, shared=False)
    def empty():
        pass

    result = empty.delay()
    testing.drain(skip_waits=True)
    assert (outcomes(result), calls) == (["failed", "succeeded"], ["before", "before", "call"])


def test_signals_and_log_lines(caplog):
    seen = []

    def harmful(signal, **named):
        seen.append((signal, named.get("job_id")))
        raise RuntimeError("a receiver's bug")

    every = [
        signals.job_retrying,
        signals.job_recovered,
        signals.job_gave_up,
        signals.breaker_changed,
    ]
    for signal in (*every, signals.schedule_fired):
        signal.connect(harmful)
    failing, opening = tasks.work.delay("a", "fail"), tasks.impatient.delay("b", "fail", host="h")
    crashed = tasks.atomic.delay("c")
    Schedule.objects.create(name="s", task="shop.echo", every="1h")
    (fired,) = testing.fire_schedules(datetime.now(UTC) + timedelta(minutes=61))
    with testing.crashing(tasks.atomic):
        testing.drain(skip_waits=True)
    assert sorted(seen, key=str) == sorted(
        [
            *[(signals.job_retrying, failing.id)] * 2,
            *[(signals.job_gave_up, result.id) for result in (failing, opening)],
            (signals.job_recovered, crashed.id),
            (signals.breaker_changed, opening.id),
            (signals.schedule_fired, fired.id),
        ],
        key=str,
    )
    assert Job.objects.filter(state="succeeded").count() == 2
    lines = [r for r in caplog.records if failing.id in r.getMessage()]
    assert len([r for r in lines if r.name == "celery_reliable"]) == 3
    assert len([r for r in lines if r.levelname == "ERROR"]) == 1  # what an error tracker gets
