"""What operators do to jobs, breakers and schedules. The admin and the commands call these too.

Each function is safe beside a worker, and raises `Refused` with the reason if it does not apply.
Where one takes `by`, the job's or the pause's page shows that name.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from celery.exceptions import QueueNotFound
from django.core.exceptions import ValidationError
from django.db import OperationalError
from django.db.models import QuerySet
from django.db.transaction import set_rollback
from kombu.exceptions import KombuError

from .broker import sending
from .db.base import BRIEF_LOCK_WAIT
from .db.clock import database_now
from .db.connections import alias, connection
from .db.retries import is_locked_out
from .db.transactions import in_transaction, limit_lock_wait, transaction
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
    return _then_publish(*_retry_all([job_id], afresh=afresh, by=by))


def _retry_all(job_ids: Sequence[str], *, afresh: bool = False, by: str) -> list[Job]:
    jobs = interventions.retry_all(job_ids, afresh=afresh, by=by)
    connection().on_commit(partial(_forget_results, jobs))
    return jobs


def retry_afresh(job_id: str, *, by: str = "") -> Job:
    """Retry a job from its start. It forgets its steps and progress, so each step runs again."""
    return retry(job_id, afresh=True, by=by)


def _forget_results(jobs: Sequence[Job]) -> None:
    app = get_current_app()
    for job in jobs:
        with old_results.or_warn(job.id):
            if not old_results.is_read_by_chord(job):
                task = app.tasks.get(job.task) or load_tasks(app).get(job.task)
                old_results.forget((task or app).backend, job.id, old_results.later_steps(job))


def run_now(job_id: str, *, by: str = "") -> Job:
    """End a pending job's wait for its time, or its sleep. One that is due is sent again."""
    return _then_publish(interventions.run_now(job_id, by=by))


def cancel(job_id: str, *, by: str = "") -> Job:
    """End an unfinished job. A running body is not interrupted, but its outcome is void."""
    return _then_publish(*interventions.cancel_all([job_id], by=by))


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
#: The forms that change all of several jobs, or none.
_TOGETHER: dict[object, Callable[..., list[Job]]] = {
    retry: _retry_all,
    retry_afresh: partial(_retry_all, afresh=True),
    cancel: interventions.cancel_all,
}


def _then_publish(*jobs: Job) -> Job:
    connection().on_commit(lambda: sending.after_change(get_current_app(), *jobs), robust=True)
    return jobs[0]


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
    """Apply one of the functions above to any number of jobs. A refusal stops no other job."""
    bulk = _Bulk(action, progress, dry_run, by)
    for page in _pages(jobs, action):
        bulk.apply(page)
    return bulk.summary


def made_by(name: str, action: Callable[..., T]) -> Callable[[str], T]:
    return action if action is delete else partial(action, by=name)  # which leaves no page


@dataclass
class _Bulk:
    action: Callable[..., Any]
    progress: Callable[[], object]
    dry_run: bool
    by: str
    summary: Summary = field(default_factory=Summary)
    #: The idempotency keys that a dry run would have taken.
    taken: dict[str, str] = field(default_factory=dict)
    #: Then sweepers publish the jobs, while this goes on.
    is_large: bool = False

    def apply(self, job_ids: list[str]) -> None:
        """Together, or else half by half, down to the jobs that are in the way."""
        self.is_large |= len(job_ids) >= _PAGE
        if len(job_ids) == 1:
            self._apply_to_one(*job_ids)
        elif not self._apply_to_all(job_ids):
            self.apply(job_ids[: len(job_ids) // 2])
            self.apply(job_ids[len(job_ids) // 2 :])

    def _apply_to_one(self, job_id: str) -> None:
        action = made_by(self.by, self.action) if self.by else self.action
        try:
            self._do(lambda: [action(job_id)])
        except Refused as refusal:
            self.summary.refused += 1
            if len(self.summary.reasons) < 10:
                self.summary.reasons[job_id] = str(refusal)
            self.progress()

    def _apply_to_all(self, job_ids: list[str]) -> bool:
        # A caller's own action may not be hashable.
        together = next((form for one, form in _TOGETHER.items() if one is self.action), None)
        if together is None:
            return False
        outermost = not in_transaction()

        def change() -> list[Job]:
            if self.dry_run and outermost:  # the change cannot tell that the transaction is ours
                limit_lock_wait(BRIEF_LOCK_WAIT)
            jobs = together(job_ids, by=self.by)
            if not self.is_large:
                _then_publish(*jobs)
            return jobs

        try:
            self._do(change)
        except Refused:
            return False
        except OperationalError as error:
            if not (outermost and is_locked_out(error)):
                raise
            return False
        return True

    def _do(self, change: Callable[[], list[Job]]) -> None:
        for _ in self._rehearse(change) if self.dry_run else change():
            self.summary.done += 1
            self.progress()

    def _rehearse(self, change: Callable[[], list[Job]]) -> list[Job]:
        with transaction(savepoint=True):
            jobs = change()
            set_rollback(True, using=alias())
        if self.action in RETRIES and (conflicts := interventions.key_conflicts(jobs, self.taken)):
            raise Refused(*conflicts.values())
        return jobs


def in_order(jobs: QuerySet[Job], action: object) -> QuerySet[Job]:
    """Jobs start in the order of their calls. Others go newest first, so that a cancelled job
    does not release the next one to be cancelled.
    """
    return jobs.order_by("number" if action in _STARTING else "-number")


def _pages(jobs: QuerySet[Job], action: object) -> Iterator[list[str]]:
    """Jobs that arrive meanwhile are left alone."""
    present = jobs.filter(enqueued_at__lte=database_now())
    rows = in_order(present, action).values_list("number", "id")
    beyond = "number__gt" if action in _STARTING else "number__lt"
    page = list(rows[:_PAGE])
    while page:
        yield [job_id for _, job_id in page]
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
