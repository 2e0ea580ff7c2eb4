"""What a job still owes after its end: plain next steps, its outcome, and its give-up hook."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from django.db.models import QuerySet

from ..db.base import Statement
from ..db.loading import load
from ..db.statements import all_of, dialect, ending_in, execute, marks, may_be_lost, one_of, write
from ..db.transactions import transaction
from ..models import FollowUp, Hook, Job, Phase
from ..policy.backoff import growing
from ..policy.text import MAX_ERROR, printable, storable
from . import erasure, states
from .claims import ClaimRequest
from .gates.ordering import leave_place
from .rows import lock
from .states import Event

logger = logging.getLogger("celery_reliable")

#: With waits that double from a second to six hours, this is about two and a half days.
HOOK_TRIES = 24
_TABLE = FollowUp._meta.db_table


def _row(number: int) -> QuerySet[FollowUp]:
    return FollowUp.objects.filter(job=number)


def lock_of(job: Job) -> FollowUp | None:
    """Lock the follow-up of a locked job, if it owes one."""
    lock_of_all([job])
    return job.owed


def lock_of_all(jobs: Sequence[Job]) -> None:
    theirs = ending_in(one_of("job", [job.number for job in jobs]), dialect().for_update)
    found = {row.job_id: row for row in (load(FollowUp, theirs, ("replacement",)) if jobs else ())}
    for job in jobs:
        job.remember(found.get(job.number))


def delete(jobs: Sequence[Job]) -> None:
    """Of locked jobs."""
    numbers = [job.number for job in jobs]
    execute(f"DELETE FROM {_TABLE} WHERE job IN ({marks(numbers)})", numbers, hot=True)
    for job in jobs:
        job.remember(None)


def claim(request: ClaimRequest) -> Job | None:
    """Returns the job, with its `follow_up`."""
    with transaction():
        job = lock(request.job_id)
        if job is None or (owed := lock_of(job)) is None:
            return None
        if owed.phase == Phase.RUNNING:
            return job if owed.token == request.token else None
        if owed.phase == Phase.WAITING and owed.wake_at > job.now:
            return None
        until = job.now + timedelta(seconds=request.lease)
        states.move(
            Event.CLAIM, owed, token=request.token, started_at=job.now, wake_at=until, sends=0
        )
        return job


def record(number: int, token: str, **done: Any) -> bool:
    """Note a part that is done. False if the claim is lost."""
    changes = ", ".join(f"{name} = %s" for name in done)
    sql = f"UPDATE {_TABLE} SET {changes} WHERE job = %s AND token = %s"
    params = [*map(states.stored, done.values()), number, token]
    return bool(execute(sql, params, hot=True).rowcount)


def record_next_sent(number: int, token: str) -> bool:
    """In the transaction that stores the reliable ones. False if that is no longer to be done."""
    lock(number)  # first, because a replacement is about to take its id
    unsent = _row(number).filter(token=token, next_owed=True)
    return bool(unsent.update(next_owed=False, replacement=None))


def close(number: int, token: str, *, may_repeat: bool) -> None:
    """All is done, for a job that has no hook to show and nothing to erase.

    For a follow-up that `may_repeat` without harm, this does not wait for the disk.
    """
    done = Statement(f"DELETE FROM {_TABLE} WHERE job = %s AND token = %s", [number, token])
    write(all_of(done, may_be_lost()) if may_repeat else done, "job", [], lambda _: [])


def finish(
    number: int, token: str, error: str | None, trim: Callable[[Job], None] | None, **done: Any
) -> None:
    """End a try, in which the parts in `done` were. `trim` is called if nothing is left to do."""
    with transaction():
        job = lock(number)
        if job is None or (owed := lock_of(job)) is None or owed.token != token:
            return
        vars(owed).update(done)
        if done and (error is not None or owed.hook):  # or the row is about to go
            record(number, token, **done)
        if error is not None:
            fail(job, owed, error)
            return
        if trim:
            trim(job)
        _settle(job, owed, Hook.NONE)


def fail(job: Job, owed: FollowUp, error: str, *, at_once: bool = False) -> None:
    """Try a locked follow-up again later. Only a hook is ever abandoned."""
    columns = {"failures": owed.failures + 1, "error": error}
    for_ever = owed.next_owed or owed.outcome_owed
    if not for_ever and (owed.hook != Hook.OWED or owed.failures + 1 >= HOOK_TRIES):
        if owed.hook == Hook.OWED:
            line = "The give-up hook of job %s never succeeded: %s"
            logger.error(line, printable(job), printable(error))
        if owed.phase != Phase.RUNNING:
            states.move(Event.CLAIM, owed)
        _settle(job, owed, Hook.FAILED, **columns)
        return
    if not at_once:  # it may go on failing for long
        leave_place(job)
    wait = 0 if at_once else growing(owed.failures + 1, first=1, cap=300 if for_ever else 6 * 3600)
    event = Event.BACK_OFF if owed.phase == Phase.RUNNING else Event.WAKE
    states.move(event, owed, **columns, wake_at=job.now + timedelta(seconds=wait), token=None)


def _settle(job: Job, owed: FollowUp, unrun_hook: Hook, **columns: Any) -> None:
    hook = unrun_hook if owed.hook == Hook.OWED else owed.hook
    if hook:
        states.move(Event.SUCCEED, owed, **columns, hook=hook, wake_at=job.now, token=None)
    else:
        delete([job])
        states.note(Event.SUCCEED, owed, hook=hook)
    leave_place(job)
    erasure.after_follow_up(job)


def refused(number: int, error: str) -> None:
    """The broker would not take its message."""
    with transaction():
        job = lock(number)
        if job and (owed := lock_of(job)) and owed.phase == Phase.SENT:
            _row(number).update(refused=True)
            fail(job, owed, storable(error, MAX_ERROR))


def owe_result(job: Job, token: str | None = None) -> Job | None:
    """A locked job has succeeded with no follow-up, and its result may not be in the backend."""
    # One that has had a follow-up has no token, and must not be counted in a chord again.
    ours = job.token is not None and token in (None, job.token)
    if job.phase != Phase.SUCCEEDED or not ours or job.reason or not job.rules.watched:
        return None
    # A result that was too large to keep has gone to the backend alone.
    if not Job.objects.filter(number=job.number, stored_result__isnull=False).update(token=None):
        return None
    route = {"queue": job.queue, "priority": job.priority}
    job.remember(FollowUp.objects.create(job_id=job.number, **route, outcome_owed=True))
    return job


def owe_result_of(number: int, token: str | None = None) -> Job | None:
    with transaction():
        job = lock(number, skip_locked=token is None)
        return job and owe_result(job, token)
