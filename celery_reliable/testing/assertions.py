"""What a test has enqueued."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..broker.message import Message, round_trip
from ..calls.kinds import is_reliable
from ..integrations.protocols import Task
from ..integrations.tasks import load_tasks
from ..models import Job, State
from ..policy.keys import typed_text
from ..policy.values import same_value
from .delivering import the_app


@dataclass(frozen=True)
class Enqueued:
    """A pending job, with its `id`, `task`, `args`, `kwargs`, `queue` and `due_at`."""

    id: str
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    queue: str
    due_at: datetime


def enqueued(task: object = None) -> list[Enqueued]:
    """The pending jobs, of one task if it or its name is given, oldest first."""
    jobs = Job.objects.filter(state=State.PENDING).order_by("number")
    found = []
    for job in jobs.filter(task=getattr(task, "name", task)) if task else jobs:
        args, kwargs, _ = Message.load(job.message).payload(the_app().conf.accept_content)
        found.append(Enqueued(job.id, job.task, tuple(args), kwargs, job.queue, job.due_at))
    return found


def assert_enqueued(task: object, /, *args: Any, **kwargs: Any) -> Enqueued:
    """Assert that exactly one pending job makes this call, however either is spelled.

    `task` is a reliable task or its full name. `mock.ANY` matches any argument.
    """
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


def assert_not_enqueued(task: object) -> None:
    """Assert that a reliable task, or the task of this full name, has no pending job."""
    if jobs := enqueued(_reliable(task)):
        raise AssertionError(f"Expected no pending job, but found {jobs}")


def _reliable(task: object) -> Task:
    """An assertion about any other task could never tell right from wrong."""
    name = getattr(task, "name", task)
    if not is_reliable(found := load_tasks(the_app()).get(name)):
        raise TypeError(f"{name!r} is not a reliable task, nor the full name of one")
    return found


def _arrives_as(task: Task, wanted: Any, found: Any) -> bool:
    if wanted == found or same_value(wanted, found):  # the first also serves mock.ANY
        return True
    with suppress(ValueError):  # JSON makes text of a dict's keys, for one
        return same_value(round_trip(wanted, task.serializer), found)
    return False
