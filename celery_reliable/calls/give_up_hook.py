"""What a give-up hook is told."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..integrations.protocols import Request, Task
from ..policy.parameters import by_name
from .project_class import call_in_place_of_body


@dataclass(frozen=True)
class GivenUpJob:
    id: str
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: By parameter name and with defaults, however the caller spelled them.
    arguments: dict[str, Any]
    attempts: int
    #: The last error, as "ValueError: no such card".
    error: str
    #: A value of `celery_reliable.models.Reason`, such as "exhausted" or "crashed".
    reason: str
    scheduled_for: datetime | None = None


def run_hook(task: Task, request: Request, attempts: int, error: str, reason: str) -> None:
    args, kwargs = tuple(request.args), dict(request.kwargs)
    arguments = by_name(task.reliable.signature, args, kwargs)
    call = (request.id, task.name, args, kwargs, arguments)
    job = GivenUpJob(*call, attempts, error, str(reason), request.scheduled_for)
    # So that retry() only raises. It would run the body of a job that has given up.
    before, request.called_directly = request.called_directly, True
    try:
        call_in_place_of_body(task, lambda: task.reliable.hook(task, job), args, kwargs)
    finally:
        request.called_directly = before
