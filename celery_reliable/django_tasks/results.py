"""Django's ``TaskResult``, from a job's rows or from a call."""

from datetime import datetime
from typing import Any

from django.conf import settings as django_settings
from django.utils import timezone

from ..models import Attempt, Job, Outcome, State
from . import apis
from .errors import errors_of

_STATUSES = {
    State.PENDING: "READY",
    State.RUNNING: "RUNNING",
    State.SUCCEEDED: "SUCCESSFUL",
    State.GAVE_UP: "FAILED",
    State.CANCELLED: "FAILED",
}
#: These use no attempt.
_FREE = (Outcome.SNOOZED, Outcome.SUSPENDED, Outcome.HANDED_BACK)

Rows = tuple[Job, list[Attempt]]


def read_rows(job_id: str, *, with_payload: bool = True) -> Rows | None:
    jobs = Job.objects.filter(id=job_id, state__in=list(_STATUSES))
    job = next(iter(jobs if with_payload else jobs.defer("message")), None)
    if job is None:
        return None
    # An attempt that has ended between the two reads is in both.
    history: dict[object, Attempt] = {}
    for each in job.history:
        history.setdefault((each.number, each.started_at, each.outcome in _FREE), each)
    return job, list(history.values())


def of_call(chosen: Any, job_id: str, args: Any, kwargs: Any) -> Any:
    base = apis.of_task(chosen).base
    return base.TaskResult(
        task=chosen,
        id=job_id,
        status=base.TaskResultStatus.READY,
        enqueued_at=timezone.now(),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=chosen.backend,
        errors=[],
        worker_ids=[],
    )


def of_first_attempt(call: Any, enqueued: datetime, started: datetime, worker: str) -> Any:
    """What `of_rows` would make of the result of a `call`."""
    times = dict.fromkeys(("started_at", "last_attempted_at"), _local(started))
    return change(call, "RUNNING", enqueued_at=_local(enqueued), worker_ids=[worker], **times)


def of_rows(chosen: Any, rows: Rows, args: Any, kwargs: Any) -> Any:
    (job, history), base = rows, apis.of_task(chosen).base
    starts = [each.started_at for each in history if each.started_at] or [None]
    return change(
        of_call(chosen, job.id, args, kwargs),
        status=_STATUSES[State(job.state)],
        enqueued_at=_local(job.enqueued_at),
        started_at=_local(starts[0]),
        last_attempted_at=_local(starts[-1]),
        finished_at=_local(job.finished_at),
        errors=[
            base.TaskError(exception_class_path=path, traceback=trace)
            for path, trace in errors_of(job, history)
        ],
        worker_ids=[each.worker for each in history if each.outcome not in _FREE],
        _return_value=job.result,
    )


def change(result: Any, status: str, **fields: object) -> Any:
    """It is frozen, and Django's own backends change it like this."""
    fields["status"] = type(result.status)(status)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def _local(moment: datetime | None) -> datetime | None:
    if moment is None or django_settings.USE_TZ or timezone.is_naive(moment):
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())
