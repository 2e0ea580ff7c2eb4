"""For your own tests, under pytest or Django's ``TestCase``. Needs no broker and no worker."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from unittest import mock

from celery import current_app
from celery.app.trace import build_tracer
from kombu import serialization
from kombu.exceptions import EncodeError

from .broker import dispatch
from .broker.message import MARK, Message
from .broker.publisher import switched_off
from .db.clock import to_utc
from .db.connections import connection, shared
from .ledger import agenda, breakers, due, lines, recovery, schedules, time_travel
from .models import Job, Phase, State
from .policy.keys import same_value, typed_text
from .policy.text import Failure
from .scheduling import ticking
from .scheduling.declared import Declared, read_entries
from .scheduling.fires import load_tasks
from .task.base import ReliableTask
from .task.tracing import trace

__all__ = [
    "Crash",
    "Enqueued",
    "assert_enqueued",
    "assert_not_enqueued",
    "crashing",
    "drain",
    "enqueued",
    "fire_schedules",
    "no_broker",
]


class Crash(BaseException):
    """Raised in a body or a hook under `drain`, it counts as the death of the process."""


@dataclass(frozen=True)
class Enqueued:
    id: str
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    queue: str
    due_at: datetime


def no_broker() -> AbstractContextManager[None]:
    """Publish no job in this block. Only tests that really commit need it."""
    return switched_off(_app())


def enqueued(task: Any = None) -> list[Enqueued]:
    """The pending jobs, of one task if it or its name is given, oldest first."""
    jobs = Job.objects.filter(state=State.PENDING).order_by("enqueued_at", "wake_at")
    found = []
    for job in jobs.filter(task=getattr(task, "name", task)) if task else jobs:
        args, kwargs, _ = Message.load(job.message).payload(_app().conf.accept_content)
        found.append(Enqueued(job.id, job.task, tuple(args), kwargs, job.queue, job.due_at))
    return found


def assert_enqueued(task: Any, /, *args: Any, **kwargs: Any) -> Enqueued:
    """Assert that exactly one pending job makes this call, however either is spelled."""
    task = _reliable(task)
    wanted = task.reliable.bind(args, kwargs)
    calls = [(task.reliable.bind(job.args, job.kwargs), job) for job in enqueued(task)]
    matches = [
        job
        for call, job in calls
        if all(_arrives_as(task, v, call.arguments[k]) for k, v in wanted.arguments.items())
    ]
    if len(matches) != 1:
        listing = "".join(f"\n  {task.name}({typed_text(call)})" for call, _ in calls) or " none"
        raise AssertionError(
            f"Expected one job {task.name}({typed_text(wanted)}). Pending:{listing}"
        )
    return matches[0]


def assert_not_enqueued(task: Any) -> None:
    if jobs := enqueued(_reliable(task)):
        raise AssertionError(f"Expected no pending job, but found {jobs}")


def _reliable(task: Any) -> Any:
    """An assertion about any other task could never tell right from wrong."""
    name = getattr(task, "name", task)
    if not isinstance(found := load_tasks(_app()).get(name), ReliableTask):
        raise TypeError(f"{name!r} is not a reliable task, nor the full name of one")
    return found


def _arrives_as(task: Any, wanted: Any, found: Any) -> bool:
    if wanted == found or same_value(wanted, found):  # the first also serves mock.ANY
        return True
    with suppress(EncodeError):  # JSON makes text of a dict's keys, for one
        kind, encoding, data = serialization.dumps(wanted, task.serializer)
        return same_value(serialization.loads(data, kind, encoding, accept=[kind]), found)
    return False


@contextmanager
def crashing(task: Any, times: int = 1) -> Iterator[None]:
    """The task's next attempts crash at the worst moment: after the body, before its record."""
    task = _app().tasks[task.name]
    body, left = task.run, iter(range(times))

    def run(*args: Any, **kwargs: Any) -> Any:
        value = body(*args, **kwargs)
        if next(left, None) is not None:
            raise Crash
        return value

    with mock.patch.object(task, "run", run):
        yield


def drain(*, skip_waits: bool = False, limit: int = 10_000) -> list[Job]:
    """Run due jobs, and those that they lead to, by the ledger's real rules.

    With `skip_waits`, time jumps to the next deadline whenever nothing is due. Returns the jobs
    that were delivered, as they now stand. `limit` stops a job that snoozes or enqueues for ever.
    """
    app = _app()
    load_tasks(app)
    delivered: dict[str, None] = {}
    with shared(), no_broker():
        for _ in range(limit):
            with _running_commit_hooks():
                worked, jobs = _sweep()
                for job in jobs:
                    delivered[job.id] = None
                    _deliver(app, job)
            if not worked:
                wait = agenda.read().seconds_to_next()
                waiting = Job.objects.filter(phase__lt=Phase.SUCCEEDED).exists()
                if wait is None or not waiting or (wait > 0 and not skip_waits):
                    found = Job.objects.in_bulk(delivered)
                    return [found[job_id] for job_id in delivered if job_id in found]
                time_travel.let_pass(max(wait, 0) + 0.001)
    raise AssertionError(f"Jobs were still due after {limit} rounds")


def fire_schedules(until: datetime) -> list[Job]:
    """Fire every occurrence up to `until`, as a punctual beat would. Returns the new jobs."""
    if not isinstance(until, datetime):
        raise TypeError(f"fire_schedules takes a datetime, not {until!r}")
    app = _app()
    load_tasks(app)
    fires = Job.objects.filter(schedule__isnull=False).order_by("scheduled_for")
    before = set(fires.values_list("pk", flat=True))
    declared = Declared(read_entries(app))
    with shared(), no_broker(), _running_commit_hooks():
        declared.reconcile(may_retire=False)
        while ticking.review_edited(app):
            pass
        while (at := schedules.outlook(declared.entries).next_fire_at) and at <= to_utc(until):
            ticking.fire_due(app, declared.entries, at)
    return [job for job in fires.all() if job.pk not in before]


def _app() -> Any:
    return current_app._get_current_object()


def _sweep() -> tuple[bool, list[due.Outgoing]]:
    time_travel.recall_sent()
    steps = [due.end_overdue(pk) for pk in [*agenda.expired_jobs(), *agenda.held_too_long()]]
    worked = any([*steps, *(lines.advance(line) for line in list(lines.unpassed()))])
    for breaker in agenda.breakers_to_tend():
        breakers.tend(breaker)
    taken = due.take()
    for line, arrivals in taken.arrivals.items():
        lines.advance(line, arrivals)
    return worked or bool(taken.count), taken.outgoing


def _deliver(app: Any, job: due.Outgoing) -> None:
    message, task = dispatch.load(app, job), app.tasks.get(job.task)
    if message is None:
        return
    request = vars(message.request(["json", *app.conf.accept_content]))
    args, kwargs = request.pop("args"), request.pop("kwargs")
    if job.plain:
        due.forwarded([job.id])
        if task:
            task.apply(args, kwargs, task_id=job.id)
        return
    if not isinstance(task, ReliableTask):
        raise AssertionError(f"{job.task} is not a registered reliable task")
    token = os.urandom(16).hex()
    request[MARK] = dispatch.mark(job) | {"token": token, "worker": "drain"}
    request.pop("headers", None)  # the tracer works them out again, without ours
    try:
        trace(task, build_tracer(task.name, task, app=app), job.id, args, kwargs, request)
    except Crash:
        recovery.record_crash(job.id, token, Failure("WorkerLostError: a simulated crash"))


@contextmanager
def _running_commit_hooks() -> Iterator[None]:
    """A test's transaction never commits, but a worker's would have."""
    current = connection()
    start = len(current.run_on_commit)
    yield
    while len(current.run_on_commit) > start:
        current.run_on_commit.pop(start)[1]()
