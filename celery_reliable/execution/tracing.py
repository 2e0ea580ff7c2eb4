"""Around Celery's tracer: the claim before it, and the bookkeeping after it."""

from datetime import datetime
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import states
from celery.app.trace import TraceInfo, trace_ok_t
from celery.exceptions import Ignore

from ..broker.message import ETA, HEIR, MARK, PLACE, SCHEDULED_FOR
from ..calls import redaction, secrets
from ..calls.user_code import leave_earlier_tasks_blocks
from ..db.retries import while_waiting
from ..enqueue.next_steps import running_attempt
from ..follow_ups.replay import replay
from ..integrations.protocols import Task
from ..ledger.claims import Claim, ClaimRequest
from ..models import Kind
from .attempt import Attempt
from .duplicates import follow_first
from .slot import Slot


def claim_request_for(
    task: Task, job_id: str, mark: dict[str, Any], token: str, worker: str
) -> ClaimRequest:
    kinds = mark.get("kinds", 0)
    return ClaimRequest(job_id, mark["revision"], token, worker, task.reliable.lease, kinds)


def trace(
    task: Task,
    tracer: Any,
    job_id: str,
    args: Any,
    kwargs: Any,
    request: dict[str, Any] | None = None,
) -> Any:
    """A worker has put the `Slot` where the message had its mark."""
    if not (request and isinstance(slot := request.get(MARK), Slot)):  # a direct call
        return tracer(job_id, args, kwargs, request)
    leave_earlier_tasks_blocks()
    clock = while_waiting.set(slot.waiting)
    with redaction.hiding(lambda: secrets.of_request(task.app, task.name, args, kwargs, request)):
        try:
            traced = _claim_and_run(task, tracer, slot, args, kwargs, request)
            slot.close()
        except BaseException as error:
            if not slot.abandon(error):
                raise
            traced = None
        finally:
            while_waiting.reset(clock)
    return traced or _nothing_to_report()


def _claim_and_run(
    task: Task, tracer: Any, slot: Slot, args: Any, kwargs: Any, request: dict[str, Any]
) -> Any:
    claimed = slot.claim()
    if isinstance(claimed, Claim):
        if not claimed.kinds & Kind.ORIGINAL:
            return _attempt(task, tracer, slot, claimed, args, kwargs, dict(request))
        slot.body_ended(succeeded=False)  # it has none
        follow_first(task, claimed)
    elif claimed:
        replay(task.app, task, claimed)
    return None


def _attempt(
    task: Task,
    tracer: Any,
    slot: Slot,
    claim: Claim,
    args: Any,
    kwargs: Any,
    request: dict[str, Any],
) -> Any:
    attempt, rules = Attempt(task, slot, claim, request.get("retries") or 0), claim.rules
    if rules.secrets:
        redaction.hidden()  # find them now, as the body may change its arguments
    del request[MARK]
    request.pop(HEIR, None)
    request.pop(PLACE, None)
    request["reliable_attempt"] = attempt
    request["retries"] = attempt.retries.earlier + rules.retries(claim.attempts, claim.crashes)
    # What the broker would say. Its own flag is about a message that may never have run.
    redelivered = rules.requeued or claim.crashes + claim.deaths > 0
    request["delivery_info"] = {**(request.get("delivery_info") or {}), "redelivered": redelivered}
    request["eta"] = request.pop(ETA, None)
    if occurrence := request.pop(SCHEDULED_FOR, None):
        request["scheduled_for"] = datetime.fromisoformat(occurrence)
    token = running_attempt.set(attempt)
    try:
        return tracer(claim.job_id, args, kwargs, request)
    finally:
        running_attempt.reset(token)
        attempt.close()


def _nothing_to_report() -> Any:
    try:
        raise Ignore
    except Ignore as ignore:
        return trace_ok_t(
            ExceptionInfo(internal=True), TraceInfo(states.IGNORED, ignore), 0.0, None
        )
