"""An attempt: claiming a job, and recording how the attempt ended.

Every write after the claim carries its token, so a worker that lost its lease changes nothing.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from ..db.connections import connection
from ..db.statements import execute, execute_hot
from ..db.transactions import transaction
from ..models import Attempt, Job, Outcome, Phase, Reason, State
from ..policy.rules import Rules, load_rules
from ..policy.text import Failure
from . import breakers, endings, erasure, events
from .rows import change, light, lock, lock_claimed


@dataclass(frozen=True)
class Ticket:
    """A worker's request to claim the job of a message."""

    job_id: str
    revision: int
    token: str
    worker: str
    lease: float


@dataclass(frozen=True)
class Claim:
    job_id: str
    token: str
    lease: float
    attempts: int
    crashes: int
    rules: Rules
    #: The idempotency key that the job holds.
    key: str | None
    line: str | None
    breaker: str | None
    duplicate_of: str | None
    revision: int


@dataclass(frozen=True)
class Setback:
    """How an attempt ended, if not in success."""

    outcome: Outcome
    failure: Failure
    #: Seconds until the next attempt. None gives up, for `reason`.
    wait: float | None
    reason: Reason = Reason.EXHAUSTED
    counts_against_breaker: bool = False
    #: Columns that `self.retry` or `Reject` changed.
    revised: dict[str, Any] = field(default_factory=dict)


_CLAIMED = ("attempts", "crashes", "policy", "held_key", "line", "breaker", "duplicate_of")
# "phase + 0" keeps the planner on the primary key, whatever its statistics say.
_CLAIM = f"""
    UPDATE celery_reliable_job
    SET state = 'running', phase = {Phase.RUNNING.value}, attempts = attempts + 1, sends = 0,
        held_since = NULL, started_at = {{now}}, wake_at = {{later}},
        lease = %s, token = %s, worker = %s
    WHERE id = %s AND revision = %s AND state = 'pending'
        AND phase + 0 IN ({Phase.WAITING.value}, {Phase.SENT.value}) AND due_at <= {{now}}
        AND (expires_at IS NULL OR expires_at > {{now}})
        AND (line IS NULL OR turn IS NOT NULL) AND (breaker IS NULL OR %s)
"""
_CLAIM_RETURNING = f"{_CLAIM} RETURNING {', '.join(_CLAIMED)}"
_SUCCEED = """
    UPDATE celery_reliable_job
    SET state = 'succeeded', phase = %s, continuation_owed = %s, reason = %s,
        error = '', expires_at = NULL, turn_over = turn, finished_at = {now}, wake_at = {later}
"""
# The inner table is for MySQL, which cannot otherwise read the table that it updates.
_RESULT_IF_AWAITED = """, result = CASE WHEN EXISTS (
    SELECT 1 FROM (
        SELECT 1 AS found FROM celery_reliable_job
        WHERE duplicate_of = %s AND finished_at IS NULL LIMIT 1
    ) AS waiting
) THEN %s ELSE result END"""
_FENCE = " WHERE id = %s AND token = %s AND state = 'running'"


def claim(ticket: Ticket) -> Claim | Job | None:
    """Start an attempt. Returns the job instead if its message moved it some other way."""
    row = _try_claim(ticket, admitted=False)
    if row is None:
        job = light().filter(pk=ticket.job_id).first()
        if job and job.token == ticket.token and job.state == State.RUNNING:
            row = [getattr(job, name) for name in _CLAIMED]  # ours, but the answer was lost
        elif job and job.state == State.PENDING and (job.breaker or job.expires_at):
            with transaction():
                job = lock(ticket.job_id)
                if job is None or not _is_offered(job, ticket):
                    return None
                if job.expires_at and job.expires_at <= job.now:
                    return endings.expire(job)
                if job.breaker and not breakers.admit(job):
                    return job
                row = _try_claim(ticket, admitted=True)
    if row is None:
        return None
    attempts, crashes, policy, key, line, breaker, duplicate_of = row
    try:
        rules = load_rules(policy)
    except ValueError as error:
        corrupt = Setback(Outcome.FAILED, Failure(str(error)), None, Reason.CORRUPT)
        return set_back(ticket.job_id, ticket.token, corrupt)
    return Claim(
        ticket.job_id,
        ticket.token,
        ticket.lease,
        attempts,
        crashes,
        rules,
        key,
        line,
        breaker,
        duplicate_of,
        ticket.revision,
    )


def _is_offered(job: Job, ticket: Ticket) -> bool:
    return (
        job.state == State.PENDING
        and job.revision == ticket.revision
        and job.phase in (Phase.WAITING, Phase.SENT)
        and job.due_at <= job.now
        and job.turn == job.line
    )


def _try_claim(ticket: Ticket, *, admitted: bool) -> Any:
    lease = float(ticket.lease)
    params = (lease, lease, ticket.token, ticket.worker, ticket.job_id, ticket.revision, admitted)
    current = connection()
    if current.vendor != "mysql" and current.features.can_return_columns_from_insert:
        rows = execute_hot(_CLAIM_RETURNING, params).fetchall()
        return rows[0] if rows else None
    if not execute(_CLAIM, params).rowcount:
        return None
    read = f"SELECT {', '.join(_CLAIMED)} FROM celery_reliable_job WHERE id = %s AND token = %s"
    return execute(read, (ticket.job_id, ticket.token)).fetchone()


def succeed(
    claim: Claim, result: bytes | None, *, owed: bool = False, reason: str = "", brief: bool = False
) -> bool:
    """Record a success, unless the claim is lost or the job cancelled.

    If a continuation is `owed`, the claim goes on for the follow-up. A `brief` result is kept only
    for that, and for duplicates that are waiting.
    """
    phase = Phase.FOLLOWING_UP if owed else Phase.SUCCEEDED
    sql = _SUCCEED
    params: list[object] = [phase.value, owed, str(reason), claim.lease if owed else 0.0]
    if brief and not owed:
        sql += _RESULT_IF_AWAITED
        params.append(claim.job_id)
    else:
        sql += ", result = %s"
    params.append(result)
    if brief:
        sql += ", policy = %s"
        params.append(replace(claim.rules, brief_result=True).stored)
    if claim.key and claim.rules.key_ttl:
        sql += ", held_until = {later}"
        params.append(claim.rules.key_ttl)
    elif claim.key:
        sql += ", held_key = NULL"
    erases = claim.rules.secrets and not owed
    with transaction() if claim.breaker or erases else nullcontext():
        if not execute_hot(sql + _FENCE, [*params, claim.job_id, claim.token]).rowcount:
            return False
        if erases:
            erasure.erase_message(claim.job_id)
        if claim.breaker:
            breakers.record_success(claim.breaker, claim.job_id)
    return True


def state_under(claim: Claim) -> str | None:
    """The job's state, or None if the claim has passed to someone else."""
    row = Job.objects.filter(pk=claim.job_id).values_list("token", "state").first()
    return row[1] if row and row[0] == claim.token else None


def set_back(job_id: str, token: str, setback: Setback, *, keep_claim: bool = False) -> Job | None:
    """Record an attempt that did not succeed. Returns None if the claim is lost."""
    with transaction():
        job = lock_claimed(job_id, token)
        if job is None or job.phase != Phase.RUNNING:
            return None
        return apply_setback(job, setback, keep_claim=keep_claim)


def apply_setback(job: Job, setback: Setback, *, keep_claim: bool = False) -> Job:
    """`set_back` for a running job that the caller has locked."""
    if job.state == State.CANCELLED:
        _record(job, Outcome.CANCELLED, setback.failure)
        return endings.stopped(job)
    _record(job, setback.outcome, setback.failure)
    if job.breaker and setback.counts_against_breaker:
        breakers.record_failure(job)
    elif job.breaker:
        breakers.record_no_verdict(job)
    if setback.wait is None:
        return endings.give_up(job, setback.reason, setback.failure, keep_claim=keep_claim)
    due = job.now + timedelta(seconds=setback.wait)
    fields = {"state": State.PENDING, "phase": Phase.WAITING, "due_at": due, "wake_at": due}
    if setback.outcome in (Outcome.SNOOZED, Outcome.HANDED_BACK):
        fields["attempts"] = job.attempts - 1
    if "message" in setback.revised:
        fields["revision"] = job.revision + 1
    change(job, **fields, **setback.revised, token=None, error=setback.failure.error)
    if setback.outcome == Outcome.FAILED:
        events.retrying(job, setback.wait)
    return job


def _record(job: Job, outcome: Outcome, failure: Failure) -> None:
    if outcome == Outcome.SNOOZED:  # a job may snooze without end, so keep only the latest
        Attempt.objects.filter(job_id=job.pk, number=job.attempts, outcome=outcome).delete()
    Attempt.objects.create(
        job_id=job.pk,
        task=job.task,
        number=job.attempts,
        worker=job.worker,
        started_at=job.started_at,
        finished_at=job.now,
        outcome=outcome,
        error=failure.error,
        traceback=failure.traceback,
    )
