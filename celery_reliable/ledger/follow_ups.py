"""What a job still owes after its end: its result, its continuation and its give-up hook.

A follow-up is claimed, leased, recovered and published just as a body is.
"""

import logging
from datetime import timedelta

from ..db.transactions import transaction
from ..models import Hook, Job, Phase, State
from ..policy.backoff import growing
from ..policy.text import printable
from . import erasure
from .claims import Ticket
from .endings import closed_phase
from .rows import UNFINISHED, change, lock, lock_claimed

logger = logging.getLogger("celery_reliable")

#: With waits that double from a second to six hours, this is about two and a half days.
HOOK_TRIES = 24


def claim(ticket: Ticket) -> Job | None:
    with transaction():
        job = lock(ticket.job_id)
        if job is None or job.state in UNFINISHED:
            return None
        if job.phase == Phase.FOLLOWING_UP and job.token == ticket.token:
            return job
        if job.phase != Phase.SENT and not (job.phase == Phase.WAITING and job.wake_at <= job.now):
            return None
        until = job.now + timedelta(seconds=ticket.lease)
        fields = {"token": ticket.token, "lease": ticket.lease, "wake_at": until, "sends": 0}
        return change(job, phase=Phase.FOLLOWING_UP, **fields)


def held(job_id: str, token: str) -> Job | None:
    """Lock the job, if its follow-up is still ours."""
    job = lock_claimed(job_id, token)
    return job if job and job.phase == Phase.FOLLOWING_UP else None


def continued(job_id: str, token: str, *, hook_next: bool, outline: bytes | None = None) -> bool:
    """The result is stored and the continuation sent. False if the claim is lost.

    `outline` takes the place of a replaced job's replacement, whose arguments may be secret.
    """
    with transaction():
        if (job := held(job_id, token)) is None:
            return False
        sent = {"continuation_owed": False} | ({"result": outline} if outline else {})
        if hook_next:
            change(job, **sent, hook=Hook.OWED)
        else:
            _advance(job, **sent, hook=job.hook.replace(Hook.OWED, Hook.NONE))
        return True


def finish(job_id: str, token: str, *, hook_ran: bool, error: str | None) -> None:
    with transaction():
        if job := held(job_id, token):
            if hook_ran:
                change(job, hook=Hook.DONE)
            if error is None:
                _advance(job, hook=job.hook.replace(Hook.OWED, Hook.NONE))
            else:
                fail(job, error)


def fail(job: Job, error: str) -> Job:
    """Try a locked job's follow-up again later. A continuation is never abandoned."""
    tries = job.follow_ups + 1
    fields = {"follow_ups": tries, "follow_up_error": error}
    if not job.continuation_owed and (job.hook != Hook.OWED or tries >= HOOK_TRIES):
        if job.hook == Hook.OWED:
            logger.error(
                "The give-up hook of job %s never succeeded: %s", *map(printable, (job, error))
            )
        return _advance(job, **fields, hook=job.hook.replace(Hook.OWED, Hook.FAILED))
    wait = growing(tries, first=1, cap=300 if job.continuation_owed else 6 * 3600)
    again = job.now + timedelta(seconds=wait)
    return change(job, **fields, phase=Phase.WAITING, wake_at=again, token=None)


def owe_result(job_id: str, token: str | None = None) -> Job | None:
    """A job that nothing follows succeeded, but its result may not have reached the backend."""
    with transaction():
        job = lock(job_id, skip_locked=token is None)
        if job is None or job.phase != Phase.SUCCEEDED or job.state != State.SUCCEEDED:
            return None
        # A job that has had a follow-up has no token, and must not have its canvas sent again.
        ours = job.token is not None and token in (None, job.token)
        if not ours or job.reason or not job.rules.watched:
            return None
        return change(job, continuation_owed=True, phase=Phase.WAITING, wake_at=job.now)


def _advance(job: Job, **fields: object) -> Job:
    change(job, **fields, phase=closed_phase(job), wake_at=job.now, token=None)
    erasure.after_follow_up(job)
    return job
