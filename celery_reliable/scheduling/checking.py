"""Whether a schedule's call can be made, and what to say if not."""

import difflib
import inspect
from contextlib import suppress
from functools import cache
from typing import Any

from django.core.exceptions import ValidationError

from ..calls.kinds import is_reliable
from ..calls.secrets import cut_secrets
from ..integrations.protocols import App, Task
from ..integrations.tasks import load_tasks
from ..models import Schedule
from ..models.schedule_definition import blame
from ..models.schedule_fields import from_json
from ..policy import parameters
from ..policy.durations import to_seconds
from . import code_values


def unknown_task(app: App, name: str) -> str:
    """A note for a name that may be another service's task, or may be a slip."""
    if name in load_tasks(app):
        return ""
    guess = "".join(
        f" Did you mean {other}?" for other in difflib.get_close_matches(name, app.tasks, 1)
    )
    return f"This project has no task {name}, so it is only sent by name.{guess}"


def check_call(app: App, schedule: Schedule) -> None:
    """Raises ``ValidationError`` naming the field at fault."""
    _check_placeholders(schedule)
    schedule.check_options()
    if not schedule.task.strip():
        raise ValidationError({"task": "name the task to run"})
    if not isinstance(schedule.args, list | tuple | None):
        raise ValidationError({"args": 'expected a JSON list, such as [7, "eu"]'})
    if not isinstance(schedule.kwargs, dict | None):
        raise ValidationError({"kwargs": 'expected a JSON object, such as {"dry_run": true}'})
    if not 0 <= (schedule.priority or 0) <= 255:
        raise ValidationError({"priority": "a priority is from 0 to 255"})
    queue = schedule.queue.strip()
    if queue and not app.conf.task_create_missing_queues and queue not in app.amqp.queues:
        raise ValidationError({"queue": f"task_queues has no queue {queue!r}"})
    if schedule.jitter is not None:
        with blame("jitter"):
            to_seconds(schedule.jitter)
    task = app.tasks.get(schedule.task.strip())
    if task is None:
        return
    if schedule.overlap == "skip" and not is_reliable(task):
        raise ValidationError({"overlap": "only a reliable task's jobs can be seen to overlap"})
    if task.typing:
        try:
            signature_of(task).bind(*schedule.args or (), **schedule.kwargs or {})
        except TypeError as error:
            field = "kwargs" if "keyword" in str(error) else "args"
            raise ValidationError({field: f"{task.name}{signature_of(task)}: {error}"}) from None


def _check_placeholders(schedule: Schedule) -> None:
    declared = from_json(schedule.declared) if schedule.declared else {}
    known = {p for field in code_values.FIELDS for p in code_values.places_in(declared.get(field))}
    for field in code_values.FIELDS:
        if set(code_values.places_in(getattr(schedule, field))) - known:
            raise ValidationError({field: "no entry in code gives this value: write it out"})


@cache
def signature_of(task: Task) -> inspect.Signature:
    return parameters.signature_of(task.run)


def masked_name(app: App, row: Schedule) -> str:
    """A name that Celery made of the call may have its secrets in it."""
    if str(row) == row.name:
        return str(row.name)
    load_tasks(app)
    return cut_secrets(row.name, app, row.task, row.args, row.kwargs, row.options)


def explain_call(app: App, call: Any, error: Exception) -> str:
    """`explain`, without the secrets of a row or of its `Fire`."""
    return cut_secrets(explain(error), app, call.task.strip(), call.args, call.kwargs, call.options)


def explain(error: Exception) -> str:
    """One line that names the field at fault."""
    if isinstance(error, ValidationError):
        with suppress(AttributeError):
            return "; ".join(f"{k}: {' '.join(v)}" for k, v in error.message_dict.items())
        return " ".join(error.messages)
    return f"{type(error).__name__}: {error}"
