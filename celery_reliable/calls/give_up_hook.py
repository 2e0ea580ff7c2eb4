"""What a give-up hook is told."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..integrations.protocols import Request, Task
from ..policy.parameters import by_name
from .project_class import call_in_place_of_body


@dataclass(frozen=True)
class GivenUpJob:
    """What a give-up hook is told about its job."""

    id: str
    """The job's id."""
    task: str
    """The task's full name."""
    args: tuple[Any, ...]
    """The positional arguments, as the caller spelled them."""
    kwargs: dict[str, Any]
    """The keyword arguments, as the caller spelled them."""
    arguments: dict[str, Any]
    """All arguments by parameter name, with defaults filled in."""
    attempts: int
    """How many attempts it used."""
    error: str
    """The last error, as text such as `"ValueError: no such card"`."""
    reason: str
    """[Why it gave up](giving-up.md#reasons), such as `"exhausted"` or `"crashed"`."""
    scheduled_for: datetime | None = None
    """The occurrence, if a schedule fired it."""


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
