"""A call's arguments as people are shown them."""

from typing import Any

from celery import current_app

from ..broker.message import Message, NewerFormat
from ..models import Job
from ..policy.masking import mask
from ..scheduling.checking import load_tasks, signature_of


def of_job(job: Job) -> tuple[str, str]:
    """The call as Celery shows it, with secrets masked. The body is never decoded."""
    try:
        headers = Message.load(job.message).headers
    except (ValueError, NewerFormat):
        return "(unreadable)", ""
    args, kwargs = (str(headers.get(name) or "") for name in ("argsrepr", "kwargsrepr"))
    return mask(args, parameter_names(job.task)), mask(kwargs)


def parameter_names(task_name: str) -> list[str]:
    """The names of a task's positional parameters, if this project has the task."""
    task = load_tasks(current_app._get_current_object()).get(task_name)
    parameters = signature_of(task).parameters.values() if task else ()
    return [each.name for each in parameters if each.kind <= each.VAR_POSITIONAL]


def of_schedule(task_name: str, args: Any, kwargs: Any, options: Any) -> tuple[str, str, str]:
    """A schedule's args, kwargs and options, with secrets masked."""
    positional = mask(repr(args or []), parameter_names(task_name))
    return positional, mask(repr(kwargs or {})), mask(repr(options or {}))
