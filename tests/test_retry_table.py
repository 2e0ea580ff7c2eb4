"""Each row of the manual's table of retried errors, by running a task that is declared so."""

import logging
import re

import pytest
from celery import Celery, Task, _state, current_task
from django.conf import settings
from django_tasks import task as django_task

from celery_reliable import ReliableTask, reliable_task, signals, testing
from celery_reliable.models import Job
from celery_reliable.policy.durations import to_seconds

from .project.shop.django_api import OURS
from .site import ROOT

PAGE = (ROOT / "docs/retries.md").read_text()
TABLE = re.search(r"\| Declared with .*?\n.*?\n(.*?)\n\n", PAGE, re.S)[1]
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.splitlines()]
ERRORS = {error.__name__: error for error in (OSError, ValueError, KeyError)}


def body(how):
    if how == "retry":
        raise current_task.retry()
    raise testing.Crash if how == "crash" else ERRORS[how]


def body_with_backoff(how):
    body(how)


def new_app(**options):
    app = Celery("project", fixups=[], **options)
    app.config_from_object(settings, namespace="CELERY")
    return app


def declare(site, declaration):
    """Returns what enqueues a call of the task that a row's first cell describes."""
    code = re.findall(r"`([^`]+)`", declaration)
    if code[0] == "@task":
        options = eval(code[1]) if code[1:] else {}
        site.configure(TASKS={"default": {"BACKEND": OURS, "OPTIONS": options}})
        return django_task(body_with_backoff if options else body).enqueue
    options = {"name": f"table {declaration}"}
    options |= {} if code[0].startswith("@") else eval(f"dict({code[0]})")
    if "task_cls" in code:
        app = new_app(task_cls="celery_reliable:ReliableTask")
        return app.task(shared=False, **options)(body).delay
    return reliable_task(**options)(body).delay


@pytest.fixture
def first_waits():
    waits = {}

    def note(job_id, wait, **_):
        waits.setdefault(job_id, wait)

    signals.job_retrying.connect(note)
    yield waits
    signals.job_retrying.disconnect(note)


@pytest.fixture(autouse=True)
def tasks_stay_in_their_test(monkeypatch):
    """Celery would give each shared task to every later app, and warn of it again."""
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.msg == "Task %s %s"]


@pytest.mark.parametrize("row", ROWS, ids=[row[0] for row in ROWS])
def test_a_row(db, row, first_waits, caplog):
    declaration, retried, after_error, after_retry, crashes = row
    named = set(re.findall(r"`(\w+)`", retried))
    assert re.fullmatch(r"All|None|(All but )?`\w+`", retried)
    is_retried = set(ERRORS) - named if retried.startswith("All") else named
    assert bool(after_error) == bool(is_retried)
    expected = {name: after_error if name in is_retried else "1" for name in ERRORS}
    expected |= {"crash": crashes} | ({"retry": after_retry} if after_retry else {})

    enqueue = declare(db, declaration)
    ids = {how: enqueue(how).id for how in expected}
    assert bool(warnings(caplog)) == declaration.endswith(("alone", "mixed"))
    with caplog.at_level(logging.CRITICAL):
        testing.drain(skip_waits=True)

    for how, cell in expected.items():
        job, (attempts, _, wait) = Job.objects.get(id=ids[how]), cell.partition(", ")
        assert (how, job.state, job.attempts) == (how, "gave_up", int(attempts))
        if wait:  # jitter adds up to a tenth
            assert 0.99 <= first_waits[job.id] / to_seconds(wait) <= 1.1, how


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_retries": 3}, ["autoretry_for=(Exception,)", "autoretry_for=()"]),
        ({"retry_kwargs": {"max_retries": 1}}, ["autoretry_for=(Exception,)"]),
        ({"default_retry_delay": 10}, ["retry_on=()", "retry_on=Exception"]),
    ],
)
def test_following_a_warning_ends_it(options, advice, caplog):
    def define(name, **more):
        app.task(name=name, base=ReliableTask, shared=False, lazy=False, **options, **more)(body)

    app = new_app(set_as_current=False)
    define("doubtful")
    for option in advice:
        define(option, **eval(f"dict({option})"))
    (warning,) = warnings(caplog)
    assert warning.startswith("Task doubtful ")
    assert re.findall(r"\w+=\S+", warning) == advice


class Retrying(Task):
    autoretry_for = (OSError,)


@pytest.mark.parametrize(
    ("task_cls", "options"),
    [
        (Task, {"base": ReliableTask, "bind": True}),
        (Retrying, {"base": ReliableTask}),
        (ReliableTask, {}),
    ],
)
def test_max_retries_that_has_a_use_gives_no_warning(task_cls, options, caplog):
    app = new_app(set_as_current=False, task_cls=task_cls)
    task = app.task(shared=False, lazy=False, max_retries=3, **options)(body)
    assert isinstance(task, ReliableTask) and not warnings(caplog)
