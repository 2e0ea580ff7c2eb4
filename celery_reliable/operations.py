"""What operators do to jobs, breakers and schedules. The admin and the commands call these too.

Each function is safe beside a worker, and raises `Refused` with the reason if it does not apply.
Where one takes `by`, the job's or the pause's page shows that name.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from celery.exceptions import QueueNotFound
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.db.transaction import set_rollback
from kombu.exceptions import KombuError

from .broker import sending
from .db.clock import database_now
from .db.connections import alias, connection
from .db.transactions import transaction
from .enqueue import old_results
from .enqueue.calls import is_usable
from .integrations.protocols import Task
from .integrations.state import get_current_app
from .integrations.tasks import load_tasks
from .ledger import interventions, pauses
from .ledger.gates import breaker
from .ledger.interventions import Refused
from .ledger.states import CLAIMED, PENDING
from .models import Job, Pause, Phase, Schedule
from .models.base import MAX_NAME
from .policy.keys import digest
from .policy.values import plain_text
from .scheduling import checking, fires, switching

__all__ = [
    "Refused",
    "Summary",
    "cancel",
    "delete",
    "for_each",
    "pause",
    "reset_breaker",
    "resume",
    "retry",
    "retry_afresh",
    "run_now",
    "run_schedule",
    "set_enabled",
    "stop",
]

T = TypeVar("T")

_PAGE = 500


def retry(job_id: str, *, afresh: bool = False, by: str = "") -> Job:
    """Give a job that gave up or was cancelled a fresh set of attempts. Its history stays.

    It resumes after the steps that it has recorded, unless it is retried afresh.
    """
    job = interventions.retry(job_id, afresh=afresh, by=by)
    connection().on_commit(partial(_forget_result, job))
    return _then_publish(job)


def retry_afresh(job_id: str, *, by: str = "") -> Job:
    """Retry a job from its start. It forgets its steps and progress, so each step runs again."""
    return retry(job_id, afresh=True, by=by)


def _forget_result(job: Job) -> None:
    app = get_current_app()
    with old_results.or_warn(job.id):
        if not old_results.is_read_by_chord(job):
            task = app.tasks.get(job.task) or load_tasks(app).get(job.task)
            old_results.forget((task or app).backend, job.id, old_results.later_steps(job))


def run_now(job_id: str, *, by: str = "") -> Job:
    """End a pending job's wait for its time, or its sleep. One that is due is sent again."""
    return _then_publish(interventions.run_now(job_id, by=by))


def cancel(job_id: str, *, by: str = "") -> Job:
    """End an unfinished job. A running body is not interrupted, but its outcome is void."""
    return _then_publish(interventions.cancel(job_id, by=by))


def stop(job_id: str, *, by: str = "") -> Job:
    """Cancel a job and end its running body, wherever that is. What it has done stays done."""
    return interventions.stop(job_id, by=by)


def delete(job_id: str) -> Job:
    """Remove a job that has ended, with its history, steps and tags, and any that it replaced."""
    return interventions.delete(job_id)


RETRIES = (retry, retry_afresh)
_FAILED = (Phase.GAVE_UP, Phase.STOPPING, Phase.CANCELLED)
#: The phases in which each of those is worth trying.
APPLIES_TO: dict[Callable[..., Job], tuple[Phase, ...]] = {
    **dict.fromkeys(RETRIES, _FAILED),
    run_now: PENDING,
    cancel: (*PENDING, Phase.RUNNING),
    stop: CLAIMED,
    delete: (*_FAILED, Phase.SUCCEEDED, Phase.FORWARDED),
}
_STARTING = (*RETRIES, run_now)


def _then_publish(job: Job) -> Job:
    connection().on_commit(lambda: sending.after_change(get_current_app(), job), robust=True)
    return job


@dataclass
class Summary:
    """What `for_each` did."""

    done: int = 0
    refused: int = 0
    #: The first few refusals, by job id.
    reasons: dict[str, str] = field(default_factory=dict)


def for_each(
    action: Callable[[str], object],
    jobs: QuerySet[Job],
    progress: Callable[[], object] = int,
    *,
    dry_run: bool = False,
    by: str = "",
) -> Summary:
    """Apply one of the functions above to any number of jobs, each in a transaction of its own."""
    summary, apply = Summary(), _rehearsal(action) if dry_run else action
    if by and not dry_run:
        apply = made_by(by, action)
    for job_id in _ids(jobs, action):
        try:
            apply(job_id)
            summary.done += 1
        except Refused as refusal:
            summary.refused += 1
            if len(summary.reasons) < 10:
                summary.reasons[job_id] = str(refusal)
        progress()
    return summary


def made_by(name: str, action: Callable[..., T]) -> Callable[[str], T]:
    return action if action is delete else partial(action, by=name)  # which leaves no page


def _rehearsal(action: Callable[[str], Any]) -> Callable[[str], None]:
    taken: dict[str, str] = {}

    def rehearse(job_id: str) -> None:
        with transaction(savepoint=True):
            job = action(job_id)
            set_rollback(True, using=alias())
        if action in RETRIES and (conflicts := interventions.key_conflicts([job], taken)):
            raise Refused(conflicts[job.id])

    return rehearse


def in_order(jobs: QuerySet[Job], action: object) -> QuerySet[Job]:
    """Jobs start in the order of their calls. Others go newest first, so that a cancelled job
    does not release the next one to be cancelled.
    """
    return jobs.order_by("number" if action in _STARTING else "-number")


def _ids(jobs: QuerySet[Job], action: object) -> Iterator[str]:
    """Jobs that arrive meanwhile are left alone."""
    present = jobs.filter(enqueued_at__lte=database_now())
    rows = in_order(present, action).values_list("number", "id")
    beyond = "number__gt" if action in _STARTING else "number__lt"
    page = list(rows[:_PAGE])
    while page:
        yield from (job_id for _, job_id in page)
        page = list(rows.filter(**{beyond: page[-1][0]})[:_PAGE])


def reset_breaker(key: str) -> None:
    """Close an open breaker, which releases its jobs."""
    if not breaker.reset(digest(key)):
        raise Refused(f"no breaker with the key {key} is open")


def pause(
    *,
    task: Task | str | None = None,
    queue: str | None = None,
    key: object = None,
    reason: str = "",
    by: str = "",
) -> Pause:
    """Start no more jobs of a task, queue or key. Calls are accepted, and running bodies finish."""
    return pauses.add(_target(task, queue, key), reason.strip(), by)


def resume(
    *, task: Task | str | None = None, queue: str | None = None, key: object = None
) -> Pause:
    """End a pause. Its jobs are sent in the order in which they fell due."""
    target = _target(task, queue, key)
    if (ended := pauses.remove(target.id)) is None:
        raise Refused(f"the {target.kind} {target.name} is not paused")
    return ended


def _target(task: Task | str | None, queue: str | None, key: object) -> pauses.Target:
    named = {"task": getattr(task, "name", task), "queue": queue, "key": key}
    given = [(kind, name) for kind, name in named.items() if name is not None]
    if len(given) != 1:
        raise TypeError("Give exactly one of task, queue and key")
    ((kind, name),) = given
    if kind == "key":
        if not (text := plain_text(name)).strip():
            raise Refused("the key is empty")
        return pauses.Target(kind, text)
    if not (isinstance(name, str) and is_usable(name.strip(), MAX_NAME)):
        raise Refused(f"the name of a {kind} is 1 to {MAX_NAME} characters, not {name!r:.80}")
    return pauses.Target(kind, name.strip())


def set_enabled(schedules: QuerySet[Schedule], enabled: bool) -> int:
    """Returns how many changed. A row that is enabled again waits for its next occurrence."""
    return switching.set_enabled(schedules, enabled)


def run_schedule(schedule: Schedule, *, job_id: str | None = None) -> Any:
    """Send what a fire would, and leave the next occurrence alone. Returns the ``AsyncResult``.

    Calls with the same `job_id` give one job.
    """
    app = get_current_app()
    try:
        return fires.run_now(app, schedule, job_id)
    except (ValidationError, ValueError, TypeError, KombuError, QueueNotFound) as error:
        raise Refused(checking.explain_call(app, schedule, error)) from None
