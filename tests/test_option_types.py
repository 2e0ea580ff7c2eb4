"""A type checker knows the options of `reliable_task`, and they are the ones that it takes."""

import inspect
import os
import re
import subprocess
import sys

import pytest
from celery import Celery, Task
from django.core.exceptions import ImproperlyConfigured

from celery_reliable import ReliableTask, TaskOptions, reliable_task
from celery_reliable.tasks.option_types import CeleryOptions, ReliableOptions
from celery_reliable.tasks.options import OURS

from .site import ROOT

HEADER = """
from datetime import timedelta
from celery_reliable import *
def hook(task: object, job: GivenUpJob) -> None: ...
def body(order_id: int, card: str = "") -> int: return order_id
def bound(self: object, order_id: int) -> None: ...
WAITS, ERRORS, LIMITS = ["1m", "5m"], [KeyError, OSError], [Rate("a", "1/s")]
SHARED: TaskOptions = {"backoff": [1], "queue": "mail"}
"""
RIGHT = [
    'backoff=["1m", 5, timedelta(hours=1)], retry_on=KeyError, give_up_on=(OSError, KeyError)',
    "backoff=WAITS, retry_on=ERRORS, limits=LIMITS",
    "backoff=[], retry_on=(), on_give_up=hook, lease=None",
    "backoff=range(1, 4), on_give_up=lambda task, job: print(job.reason)",
    'backoff=Backoff.exponential(initial="1s"), lease="1m", base=AtomicTask',
    'idempotency_key="{order_id}", idempotency_ttl=0, ordering_key=lambda order_id, card: card',
    'limits=[Concurrency("a", 3), Rate("b", "1/s")], breaker=Breaker("c"), base=IdempotentTask',
    'limits=Rate("b", "1/s"), debounce=Debounce("{order_id}", "1s"), tags=["order:{order_id}"]',
    'secret_args=("card",), public_args="order_id", tags="orders"',
    'name="a", queue="mail", time_limit=30, ignore_result=True, rate_limit="1/s", acks_late=True',
    "autoretry_for=(KeyError,), max_retries=None, retry_backoff=True, retry_kwargs={'a': 1}",
    "**SHARED",
]
WRONG = [
    "backof=[1]",
    "concurrency=3",
    "time_limt=30",
    'backoff="5m"',
    "backoff=5",
    "backoff=[None]",
    "retry_on=KeyError()",
    'give_up_on=["KeyError"]',
    "on_give_up=lambda job: None",
    "idempotency_key=7",
    "idempotency_ttl=None",
    "ordering_key=True",
    'limits="10/s"',
    'debounce="10s"',
    'breaker="crm"',
    "tags=7",
    "lease=[1]",
    "secret_args=True",
    "public_args=[1]",
    'max_retries="3"',
    'rate_limit=Rate("a", "1/s")',
    "base=dict",
    "bind=True, backof=[1]",
]


def test_mypy_accepts_right_options_and_refuses_wrong_ones(tmp_path):
    right = [f"reliable_task({options})(body).delay(7)" for options in RIGHT]
    right += ["reliable_task(bind=True, backoff=[1])(bound).delay(7)", "reliable_task(body)(7) + 1"]
    wrong = [f"reliable_task({options})" for options in WRONG]
    wrong += ['reliable_task(backoff=[1])(body).delay("7")', 'bad: TaskOptions = {"backof": [1]}']
    lines = [*HEADER.splitlines(), *right, *wrong]
    (uses := tmp_path / "uses.py").write_text("\n".join(lines))
    # Without Django's stubs, which no option needs, it takes a second.
    quick = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *quick, "--cache-dir", os.devnull, uses]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    numbers = sorted({int(n) for n in re.findall(r"uses\.py:(\d+): error", done.stdout)})
    assert [lines[number - 1] for number in numbers] == wrong, done.stdout + done.stderr


@pytest.mark.parametrize("options", RIGHT)
def test_what_mypy_accepts_is_taken(options, monkeypatch):
    monkeypatch.setattr("celery_reliable.tasks.decorator.shared_task", lambda **_: lambda f: f)
    scope = {"__name__": "uses"}
    exec(f"{HEADER}\ntask = reliable_task({options})(body)", scope)
    assert scope["task"](7) == 7


def test_the_typed_options_are_the_ones_that_the_code_takes():
    assert set(ReliableOptions.__annotations__) == set(OURS)
    assert set(OURS) <= set(vars(ReliableTask))
    assert set(TaskOptions.__annotations__) == {*OURS, *CeleryOptions.__annotations__, "base"}


def test_every_option_of_celerys_is_typed():
    plain = (type(None), bool, int, tuple)
    names = {name for name, value in vars(Task).items() if isinstance(value, plain)}
    names |= {name for name, _ in Task.from_config}
    names |= set(inspect.signature(Celery._task_from_fun).parameters)
    not_options = {"abstract", "from_config", "request_stack", "self", "fun", "options", "bind"}
    public = {name for name in names if not name.startswith("_")} - not_options
    assert public - set(TaskOptions.__annotations__) == set()


@pytest.mark.parametrize("option", ["backoff", "tags"])
def test_an_iterator_is_refused_as_it_would_be_empty_when_read_again(option):
    with pytest.raises(ImproperlyConfigured, match=f"option {option}: .*Make it a list"):
        reliable_task(**{option: iter(["1m"])})(lambda: None)
