"""Leases, and what happens to a claim whose holder is gone."""

from collections.abc import Collection
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from ..conf import settings
from ..db.clock import Now
from ..db.connections import connection
from ..db.transactions import transaction
from ..models import FollowUp, Job, Lease, Outcome, Phase, Reason
from ..policy.rules import NewerRules
from ..policy.text import Failure
from . import events, follow_ups, states
from .attempts import AttemptResult, record_locked
from .claims import ClaimRequest
from .rows import lock, lock_claimed
from .states import CLAIMED, Event


def renew(running: Collection[ClaimRequest], waiting: Collection[ClaimRequest]) -> None:
    leases = [Lease(token=each.token, until=Now(each.lease)) for each in running]
    leases += [Lease(token=w.token, job_id=w.job_id, until=Now(settings().lease)) for w in waiting]
    unique = ["token"] if connection().features.supports_update_conflicts_with_target else None
    Lease.objects.bulk_create(
        leases, 500, update_conflicts=True, update_fields=["job_id", "until"], unique_fields=unique
    )


def expired(model: Any = Job) -> QuerySet[Any]:
    """The jobs, or the follow-ups, whose leases have run out."""
    renewed = Lease.objects.filter(token=OuterRef("token"), until__gt=Now())
    rows: QuerySet[Any] = model.objects.filter(~Exists(renewed), phase__in=CLAIMED)
    return rows.filter(wake_at__lte=Now())


def recover_expired(number: int, token: str) -> Job | None:
    """Take back a claim whose lease ran out. Of several sweepers, one does."""
    with transaction():
        job = lock(number, skip_locked=True)
        if job is None or (claimed := _claimed(job, token)) is None or claimed.wake_at > job.now:
            return None
        if Lease.objects.filter(token=token, until__gt=job.now).exists():
            return None
        who = job.worker if claimed is job else "its worker"
        silent = f"WorkerLostError: {who} was silent for its lease of {claimed.lease:g} s"
        return _crash(job, claimed, Failure(silent))


def _claimed(job: Job, token: str) -> Job | FollowUp | None:
    """The locked job or its follow-up, whichever runs under this token."""
    row = job if job.phase in CLAIMED else follow_ups.lock_of(job)
    return row if row and row.token == token else None


def record_crash(job_id: str, token: str, failure: Failure) -> Job | None:
    """The process that held a claim has died, and its worker saw it."""
    with transaction():
        if (job := lock_claimed(job_id, token)) is None:
            return None
        if claimed := _claimed(job, token):
            return _crash(job, claimed, failure)
        return follow_ups.owe_result(job, token)


def hand_back(job_id: str, token: str) -> Job | None:
    """A worker that was told to stop abandons a claim, without using an attempt."""
    with transaction():
        if (job := lock_claimed(job_id, token)) is None:
            return None
        claimed = _claimed(job, token)
        if isinstance(claimed, FollowUp):
            states.move(Event.BACK_OFF, claimed, wake_at=job.now, token=None)
            return job
        if claimed:
            stopped = AttemptResult(Outcome.HANDED_BACK, Failure("its worker stopped"), 0)
            return record_locked(job, stopped)
        return follow_ups.owe_result(job, token)


def _crash(job: Job, claimed: Job | FollowUp, failure: Failure) -> Job:
    if isinstance(claimed, FollowUp):
        follow_ups.fail(job, claimed, failure.error, at_once=claimed.failures == 0)
        return job
    cancelled = job.phase == Phase.STOPPING
    if not cancelled:
        job.crashes += 1
        Job.objects.filter(number=job.number).update(crashes=job.crashes)
    try:
        wait = job.rules.wait_after_crash(job.attempts, job.crashes)
        result = AttemptResult(Outcome.CRASHED, failure, wait, Reason.CRASHED)
    except NewerRules:  # not ours to judge
        result = AttemptResult(Outcome.CRASHED, failure, 0)
    except ValueError as error:
        result = AttemptResult(Outcome.CRASHED, Failure(str(error)), None, Reason.CORRUPT)
    record_locked(job, result)
    if not cancelled:
        events.recovered(job)
    return job
