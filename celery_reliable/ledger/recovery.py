"""Leases, and what happens to a claim whose holder is gone."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from django.db import Error
from django.db.models import Exists, F, OuterRef, QuerySet
from django.db.models.constants import OnConflict

from ..conf import settings
from ..db.clock import Now
from ..db.connections import connection
from ..db.statements import dialect, execute, in_batches
from ..db.transactions import end_transaction_of, transaction
from ..models import Attempt, FollowUp, Job, Lease, Outcome, Phase, Reason
from ..policy.deaths import APART_AFTER, Death
from ..policy.rules import NewerRules
from ..policy.text import Failure
from . import endings, events, follow_ups, gates, states, steps
from .attempts import AttemptResult, record_locked
from .claims import Claim, ClaimRequest
from .rows import column_of, lock, lock_claimed, rules_or_safest
from .states import CLAIMED, Event

logger = logging.getLogger("celery_reliable")


def renew(running: Collection[ClaimRequest], waiting: Collection[ClaimRequest]) -> None:
    """With no transaction, in which a stalled link would keep the rows from the next connection."""
    leases: list[tuple[str, str | None, float]]
    leases = [(each.token, None, float(each.lease)) for each in running]
    leases += [(each.token, each.job_id, float(settings().lease)) for each in waiting]
    or_update = connection().ops.on_conflict_suffix_sql(
        [], OnConflict.UPDATE, ["job_id", "until"], ["token"]
    )
    for some in in_batches(sorted(leases)):  # or two threads that renew could deadlock
        values = ", ".join(["(%s, %s, {later})"] * len(some))
        sql = f"INSERT INTO celery_reliable_lease (token, job_id, until) VALUES {values}"
        execute(f"{sql} {or_update}", [value for lease in some for value in lease])


def lost(held: Collection[Claim]) -> list[Claim]:
    """Those of these claims that their jobs are no longer under, or that are to be stopped."""
    rows = Job.objects.filter(number__in=[claim.number for claim in held])
    tokens = {token for token, why in rows.values_list("token", "reason") if why != Reason.STOPPED}
    return [claim for claim in held if claim.token not in tokens]


def is_stopped(claim: Claim) -> bool:
    """Whether an operator has asked for the end of its body."""
    return bool(column_of(claim.number, "reason") == Reason.STOPPED)


def must_stop_if_cut_off(kinds: int) -> bool:
    return gates.is_exclusive(kinds) and dialect().can_be_cut_off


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
        renewal = Lease.objects.filter(token=token).first()
        if renewal and renewal.until > job.now:
            return None
        who = job.worker if claimed is job else "its worker"
        silent = f"WorkerLostError: {who} was silent for its lease of {claimed.lease:g} s"
        if claimed is not job or job.phase == Phase.STOPPING:
            return _crash(job, claimed, Failure(silent))
        return _die(job, Failure(silent), seen_running=bool(renewal and not renewal.job_id))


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


def record_killed(job_id: str, token: str, result: AttemptResult) -> Job | None:
    """A worker has ended a body at its time limit. None if the attempt had ended by then."""
    with transaction():
        job = lock_claimed(job_id, token)
        if job is None or job.phase not in CLAIMED:
            return None
        _end_transaction(job)
        return record_locked(job, result)


def hand_back(job_id: str, token: str, why: str) -> Job | None:
    """A worker has stopped a body, or abandons it. That uses no attempt."""
    with transaction():
        if (job := lock_claimed(job_id, token)) is None:
            return None
        claimed = _claimed(job, token)
        if isinstance(claimed, FollowUp):
            states.move(Event.BACK_OFF, claimed, wake_at=job.now, token=None)
            return job
        if claimed:
            _end_transaction(job)
            return record_locked(job, AttemptResult(Outcome.HANDED_BACK, Failure(why), 0))
        return follow_ups.owe_result(job, token)


def give_back(job_id: str, token: str) -> Job | None:
    """Undo a claim that no slot has started on."""
    with transaction():
        if (job := lock_claimed(job_id, token)) is None:
            return None
        if job.phase not in CLAIMED:
            return hand_back(job_id, token, "")  # its follow-up
        job.attempts -= 1
        Job.objects.filter(number=job.number).update(attempts=job.attempts)
        if job.phase == Phase.STOPPING:
            return endings.cancel(job, Reason(job.reason))
        gates.stand_aside(job)
        return states.move(Event.BACK_OFF, job, token=None, wake_at=job.due_at)


def forgive(claim: Claim, worker: str, why: str) -> None:
    """A worker that was taken for dead had only been cut off, and stopped the body itself."""
    with transaction():
        job = lock(claim.number)
        rows = Attempt.objects.filter(job=claim.number, number=claim.attempts, worker=worker)
        taken_for_crash = [row.pk for row in rows if row.outcome == Outcome.CRASHED]
        if not (job and taken_for_crash and job.deaths > claim.deaths):
            return
        if job.phase == Phase.GAVE_UP:  # its hook has been told so
            return
        no_failure = {"outcome": Outcome.HANDED_BACK, "error": why, "error_class": None}
        rows.filter(pk=max(taken_for_crash)).update(**no_failure)
        charged = int(Death(claim.deaths + 1, False, True, False).is_charged)
        charged &= job.crashes > claim.crashes  # not if it had got further
        counts = {name: F(name) - charged for name in ("attempts", "crashes")}
        Job.objects.filter(number=job.number).update(**counts, deaths=F("deaths") - 1)


def _die(job: Job, failure: Failure, *, seen_running: bool) -> Job:
    """A running job's whole worker has gone silent."""
    result, unstarted = _after_crash(job, failure), job.ahead and not seen_running
    job.deaths += 1
    once = rules_or_safest(job).backoff.attempts == 1 or result.reason == Reason.CORRUPT
    death = Death(job.deaths, unstarted, must_stop_if_cut_off(job.kinds), once)
    if not (death.is_charged or result.is_free):
        outcome = Outcome.HANDED_BACK if unstarted else Outcome.CRASHED
        result = replace(result, outcome=outcome, wait=0, is_free=True)
    elif result.wait is None and death.may_earn_run_apart and _had_company(job):
        result, job.deaths = replace(result, wait=0), APART_AFTER
    return _recover(job, result)


def _had_company(job: Job) -> bool:
    """Whether its worker had other jobs, which may have been recovered already."""
    running = Job.objects.filter(phase__in=CLAIMED, worker=job.worker).exclude(number=job.number)
    recovered = Attempt.objects.filter(finished_at__gte=job.started_at, worker=job.worker)
    return (
        running.exists()
        or recovered.filter(outcome=Outcome.CRASHED).exclude(job=job.number).exists()
    )


def _crash(job: Job, claimed: Job | FollowUp, failure: Failure) -> Job:
    if isinstance(claimed, FollowUp):
        follow_ups.fail(job, claimed, failure.error, at_once=claimed.failures == 0)
        return job
    return _recover(job, _after_crash(job, failure))


def _after_crash(job: Job, failure: Failure) -> AttemptResult:
    if steps.has_got_further(job):
        return AttemptResult(
            Outcome.CRASHED, failure, 0, revised={"expires_at": None}, is_free=True
        )
    try:
        wait = job.rules.wait_after_crash(job.attempts, job.crashes + 1)
        return AttemptResult(Outcome.CRASHED, failure, wait, Reason.CRASHED)
    except NewerRules:  # not ours to judge
        return AttemptResult(Outcome.CRASHED, failure, 0)
    except ValueError as error:
        return AttemptResult(Outcome.CRASHED, Failure(str(error)), None, Reason.CORRUPT)


def _recover(job: Job, result: AttemptResult) -> Job:
    _end_transaction(job)
    if job.phase == Phase.STOPPING:
        return record_locked(job, result)
    job.crashes += not result.is_free
    Job.objects.filter(number=job.number).update(crashes=job.crashes, deaths=job.deaths)
    attempt = job.attempts
    record_locked(job, result)
    events.recovered(job, attempt)
    return job


def _end_transaction(job: Job) -> None:
    """An `AtomicTask` that is frozen or cut off still has its locks, which its rerun would need."""
    try:
        if end_transaction_of(job.token or ""):
            logger.warning("The open transaction of job %r's lost attempt is ended", job.id)
    except Error as error:  # such as a session of another user
        logger.warning("Job %r may still have a transaction open: %r", job.id, error)
