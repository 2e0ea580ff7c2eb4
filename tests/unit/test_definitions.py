"""Defining tasks, and running them with no broker and no database."""

import subprocess
import sys

import pytest
from celery import Celery
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

from celery_reliable import (
    AtomicTask,
    Backoff,
    Breaker,
    Concurrency,
    Debounce,
    GiveUp,
    IdempotentTask,
    Rate,
    ReliableTask,
    Snooze,
    reliable_task,
)
from celery_reliable.conf import settings


@pytest.fixture
def app():
    return Celery("definitions", set_as_current=False, fixups=[], broker="redis://127.0.0.1:1")


def charge(order_id, cents=0):
    return cents


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("backoff", [-1], "negative"),
        ("backoff", ["5 parsecs"], "unknown unit"),
        ("backoff", "5m", "list of waits"),
        ("idempotency_key", "{order}", "names no parameter"),
        ("idempotency_key", "{}", "names no parameter"),
        ("idempotency_key", lambda: 1, "not the task's arguments"),
        ("idempotency_ttl", "soon", "not a duration"),
        ("ordering_key", 7, "format string or a callable"),
        ("breaker", "{order_id}", "expected a Breaker"),
        ("breaker", Breaker("{host}"), "names no parameter"),
        ("retry_on", (ValueError("x"),), "not an exception class"),
        ("on_give_up", lambda job: None, r"must take \(task, job\)"),
        ("lease", 0, "at least one second"),
        ("back_off", [1], "Did you mean backoff"),
        ("limits", [Rate("vendor", "10/fortnight")], "unknown unit 'fortnight'"),
        ("limits", [Rate("vendor", "0/s")], "from 1 to"),
        ("limits", [Rate("vendor", 10)], "is not a rate"),
        ("limits", [Concurrency("all", 0)], "not 0. To stop a task, pause it"),
        ("limits", [Concurrency("all", 2.5)], "whole number"),
        ("limits", [Concurrency("{tenant}", 1)], "names no parameter"),
        (
            "limits",
            [
                Concurrency(
                    "all",
                    lambda tenant: 1,
                )
            ],
            "not the task's arguments",
        ),
        ("limits", [Concurrency(3, "all")], "format string or a callable"),
        ("limits", 3, "list of Concurrency and Rate"),
        ("limits", [Debounce("all", 1)], "list of Concurrency and Rate"),
        ("debounce", "10s", "expected Debounce"),
        ("debounce", Debounce("{document}", "10s"), "names no parameter"),
        ("debounce", Debounce("all", 0), "longer than 0"),
        ("debounce", Debounce("all", "soon"), "not a duration"),
        ("debounce", Debounce("all", "5m", max_wait="10s"), "less than its wait"),
        ("concurrency", 3, r"Did you mean limits=\[Concurrency"),
        ("rate", "10/s", r"Did you mean limits=\[Rate"),
        ("limit", Rate("vendor", "10/s"), "Did you mean limits"),
        ("rate_limit", Rate("vendor", "10/s"), "Celery's limit for each worker"),
    ],
)
def test_a_wrong_option_fails_at_definition(app, option, value, cause):
    for decorator in (
        reliable_task,
        lambda **kw: app.task(base=ReliableTask, lazy=False, shared=False, **kw),
    ):
        with pytest.raises(ImproperlyConfigured, match=cause) as error:
            decorator(name="shop.charge", **{option: value})(charge)
        assert "shop.charge" in str(error.value)
        assert option in str(error.value)


@pytest.mark.parametrize("keyed", [{"idempotency_key": "{order_id}"}, {"base": IdempotentTask}])
def test_a_debounce_excludes_an_idempotency_key(keyed):
    with pytest.raises(
        ImproperlyConfigured, match=r"shop\.charge, option debounce: an idempotency"
    ):
        reliable_task(name="shop.charge", debounce=Debounce("all", 1), **keyed)(charge)


def test_celerys_rate_limit_and_a_method_that_looks_like_an_option_are_left_alone(app):
    class Base(ReliableTask):
        def throttle(self): ...

    task = app.task(base=Base, shared=False, rate_limit="10/s")(charge)
    assert (task.rate_limit, bool(task.reliable.limits)) == ("10/s", False)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("LEASES", 5, "Did you mean CELERY_RELIABLE_LEASE"),
        ("LEASE", "long", "CELERY_RELIABLE_LEASE: .*not a duration"),
        ("DATABASE", "other", "not an alias"),
        ("MAX_MESSAGE_BYTES", -1, "positive"),
        ("KEY_SCOPE", "nowhere.tenant", "KEY_SCOPE: No module named 'nowhere'"),
        ("KEY_SCOPE", "os.sep", "not a function"),
        ("KEY_SCOPE", "os.path.basename", "called with no arguments"),
    ],
)
def test_a_wrong_setting(name, value, cause):
    with (
        override_settings(**{f"CELERY_RELIABLE_{name}": value}),
        pytest.raises(ImproperlyConfigured, match=cause),
    ):
        settings()


def test_tasks_can_be_defined_before_django_is_set_up():
    code = "import celery_reliable as r; r.reliable_task(backoff=[1])(lambda: 1)"
    subprocess.run([sys.executable, "-c", code], check=True, env={})


def test_options_as_attributes_and_combined_bases(app):
    class Charge(IdempotentTask, AtomicTask):
        name = "charge"
        backoff = Backoff.exponential(initial=1, attempts=3)

        def ordering_key(self, order_id):
            return f"{self.name}:{order_id}"

        def on_give_up(self, job):
            pass

        def run(self, order_id):
            pass

    task = app.register_task(Charge())
    call = task.reliable.bind((7,), {})
    assert task.reliable.ordering_key(call) == "charge:7"
    assert task.reliable.idempotency_key(call) != task.reliable.idempotency_key(
        task.reliable.bind(("7",), {})
    )
    assert (task.max_retries, task.runs_atomically, task.reliable.rules.hook) == (2, True, True)


def test_a_direct_call_just_runs(app):
    @app.task(base=AtomicTask, shared=False)
    def divide(a, b):
        return a / b

    assert divide(6, 3) == 2
    with pytest.raises(ZeroDivisionError):
        divide(1, 0)


@pytest.mark.parametrize("propagates", [False, True])
def test_eager_calls_run_every_attempt_and_the_hook_without_waiting(app, propagates):
    app.conf.update(task_always_eager=True, task_eager_propagates=propagates)
    seen, hooks = [], []

    @app.task(
        base=ReliableTask, bind=True, shared=False, on_give_up=lambda task, job: hooks.append(job)
    )
    def flaky(self, errors):
        seen.append(self.request.retries)
        if errors and len(seen) <= errors:
            raise Snooze("1h") if len(seen) == 1 else ValueError("boom")
        return self.request.scheduled_for

    throw = {"throw": False} if propagates else {}
    result = flaky.apply_async((3,), idempotency_key="k", countdown=3600, **throw)
    assert (result.get(), result.duplicate, seen) == (None, False, [0, 0, 1, 2])
    with pytest.raises(ValueError, match="boom"):
        flaky.apply((100,), **throw).get()
    assert [(job.args, job.attempts, job.reason) for job in hooks] == [((100,), 6, "exhausted")]


def test_eager_self_retry_and_autoretry(app):
    runs = []

    @app.task(base=ReliableTask, shared=False, autoretry_for=(Exception,), max_retries=2)
    def failing(error):
        runs.append(error)
        raise error

    assert isinstance(failing.apply((KeyError,)).result, KeyError)
    assert isinstance(failing.apply((GiveUp,)).result, GiveUp)
    assert runs == [KeyError] * 3 + [GiveUp]
