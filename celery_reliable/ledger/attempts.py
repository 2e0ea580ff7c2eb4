"""Recording how an attempt ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from ..db.clock import from_selected
from ..db.statements import dialect, execute
from ..db.transactions import limiting_idle_time, transaction
from ..models import FollowUp, Job, Kind, Outcome, Phase, Reason, State
from ..policy import errors
from ..policy.text import Failure
from . import endings, erasure, events, gates, rekeying, states, steps
from .claims import Claim
from .endings import Ending
from .gates import original
from .gates.base import Verdict
from .new_job import NewJob
from .rows import lock, lock_claimed
from .states import CLAIMED, Event

#: A job may do these without end, so its history keeps only the latest.
_ENDLESS = (Outcome.SNOOZED, Outcome.SUSPENDED)
_TO_HISTORY = """
    INSERT INTO celery_reliable_attempt (job, task, number, worker, started_at,
        finished_at, outcome, error, traceback, error_class, place)
    SELECT number, task, attempts, worker, started_at, %s, %s, %s, %s, %s, %s
    FROM celery_reliable_job WHERE number = %s
"""


class Success(NamedTuple):
    claim: Claim
    result: bytes | None = None
    reason: str = ""
    #: From `endings.follow_up`, with the claim's token.
    follow_up: FollowUp | None = None
    #: The result is kept only for the follow-up, and for duplicates that are waiting.
    brief: bool = False
    #: It stays at the front of its ordering key until its follow-up has stored what comes next.
    keeps_place: bool = False
    #: It commits with its body, so nothing limits how long its transaction may stay idle.
    with_body: bool = False


@dataclass(frozen=True)
class AttemptResult:
    """How an attempt ended, if not in success."""

    outcome: Outcome
    failure: Failure
    #: Seconds until the next attempt. None gives up, for `reason`.
    wait: float | None
    reason: Reason = Reason.EXHAUSTED
    counts_against_breaker: bool = False
    #: Columns that `self.retry` or `Reject` changed.
    revised: dict[str, Any] = field(default_factory=dict)
    #: The call of a `self.retry` whose new arguments decide its breaker and its limits.
    new_call: NewJob | None = None
    #: It uses no attempt, though its outcome would.
    is_free: bool = False
    #: What decides when it goes on, in place of `wait`.
    suspension: steps.Suspension | None = None


def succeed(successes: Sequence[Success]) -> set[int]:
    """Returns the jobs whose success it recorded: not those that were cancelled or taken over."""
    unread = [each.claim.number for each in successes if each.brief and not each.follow_up]
    dropped = set(unread) - original.awaited(unread) if unread else set()
    ends = [_ending(each, each.claim.number in dropped) for each in successes]
    if not (more := [each for each in successes if each.claim.asked or _erases(each)]):
        return endings.end(ends)
    with transaction():
        done = endings.end(ends)
        for each in (each for each in more if each.claim.number in done):
            if _erases(each):
                erasure.erase_message(each.claim.number)
            if each.claim.asked and (job := lock(each.claim.number)):
                _tell_gates(job, Verdict.WORKS)
    return done


def _erases(success: Success) -> bool:
    return success.claim.rules.secrets and not success.follow_up


def _ending(success: Success, drop_result: bool) -> Ending:
    claim = success.claim
    columns = {"error": "", "reason": success.reason, "stored_result": success.result}
    if drop_result:
        columns["stored_result"] = None
    if success.brief:
        columns["stored_rules"] = replace(claim.rules, brief_result=True).stored
    if success.follow_up:
        columns["token"] = None  # it passes to the follow-up
    kinds = claim.kinds & ~Kind.ORDERING if success.keeps_place else claim.kinds
    fence = (claim.number, kinds, claim.token)
    owed = (success.follow_up, claim.lease)
    condition = limiting_idle_time() if success.with_body else None
    return Ending(Event.SUCCEED, *fence, columns, claim.rules.key_ttl, *owed, condition)


def _tell_gates(job: Job, verdict: Verdict) -> None:
    for gate in gates.among(job.kinds):
        gate.after_attempt(job, verdict)


def state_under(claim: Claim) -> str | None:
    """The job's state, or None if the claim has passed to someone else."""
    passed_on = "SELECT owed.token FROM celery_reliable_followup owed WHERE owed.job = number"
    sql = f"SELECT state, token, ({passed_on}) FROM celery_reliable_job WHERE number = %s"
    rows = execute(sql, [claim.number], hot=True).fetchall()
    return next((state for state, *tokens in rows if claim.token in tokens), None)


def first_start(claim: Claim) -> tuple[datetime, datetime, str] | None:
    """When the job was enqueued, and when and where it began. None if it has had an attempt."""
    times = ", ".join(map(dialect().selected_time, ("enqueued_at", "started_at")))
    sql, params = steps.under(steps.Fence(claim.number, claim.token), str(Phase.RUNNING.value))
    # A count, because a planner may answer EXISTS by walking the table.
    earlier = "SELECT COUNT(*) FROM celery_reliable_attempt WHERE job = %s"
    sql = f"SELECT {times}, worker {sql} AND ({earlier}) = 0"
    for enqueued, started, worker in execute(sql, [*params, claim.number], hot=True).fetchall():
        return from_selected(enqueued), from_selected(started), worker
    return None


def stand_down(claim: Claim) -> Job | None:
    """An attempt has come to nothing. If its job was cancelled, that now lets go of its keys."""
    return record(claim.job_id, claim.token, AttemptResult(Outcome.HANDED_BACK, Failure(""), 0))


def record(
    job_id: str, token: str, result: AttemptResult, *, keep_claim: bool = False
) -> Job | None:
    """Record an attempt that did not succeed. Returns None if the claim is lost."""
    with transaction():
        job = lock_claimed(job_id, token)
        if job is None or job.phase not in CLAIMED:
            return None
        return record_locked(job, result, keep_claim=keep_claim)


def record_locked(job: Job, result: AttemptResult, *, keep_claim: bool = False) -> Job:
    stopping = job.state == State.CANCELLED
    _add_to_history(job, Outcome.CANCELLED if stopping else result.outcome, result.failure)
    blamed = result.counts_against_breaker and not stopping
    _tell_gates(job, Verdict.FAILS if blamed else Verdict.NONE)
    if job.phase == Phase.STOPPING:
        return endings.cancel(job, Reason(job.reason))
    if result.wait is None:
        return endings.give_up(job, result.reason, result.failure, keep_claim=keep_claim)
    due = job.now + timedelta(seconds=result.wait)
    if result.suspension:
        due = steps.suspend(job, result.suspension)
    columns: dict[str, Any] = {
        "due_at": due,
        "wake_at": due,
        "token": None,
        "error": result.failure.error,
    }
    if result.is_free or result.outcome in (*_ENDLESS, Outcome.HANDED_BACK):
        columns["attempts"] = job.attempts - 1
    if "message" in result.revised:
        columns["revision"] = job.revision + 1
    gates.stand_aside(job)
    if result.new_call:
        rekeying.change_keys(job, Kind.BREAKER | rekeying.ALL_LIMITS, result.new_call.key_rows())
    states.move(Event.BACK_OFF, job, **columns | result.revised)
    if result.outcome == Outcome.FAILED:
        events.retrying(job, result.wait)
    return job


def _add_to_history(job: Job, outcome: Outcome, failure: Failure) -> None:
    if outcome in _ENDLESS:
        sql = "DELETE FROM celery_reliable_attempt WHERE job = %s AND number = %s AND outcome = %s"
        execute(sql, [job.number, job.attempts, outcome.value], hot=True)
    kind = errors.kind_of(outcome, failure.error, failure.traceback)
    values = (job.now, outcome, failure.error, failure.traceback, *kind, job.number)
    execute(_TO_HISTORY, [states.stored(value) for value in values], hot=True)
