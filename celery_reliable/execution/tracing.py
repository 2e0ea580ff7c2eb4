"""Around Celery's tracer: the claim before it, and the bookkeeping after it."""

import logging
import os
from datetime import datetime
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import states
from celery.app.trace import TraceInfo, trace_ok_t
from celery.exceptions import Ignore
from django.db import Error

from ..broker.after_commit import dispatch_next
from ..broker.message import ETA, HEIR, MARK, PLACE, SCHEDULED_FOR
from ..calls import redaction, secrets
from ..calls.errors import describe
from ..calls.user_code import leave_earlier_tasks_blocks
from ..db.connections import is_shared, retry_while_down
from ..enqueue.next_steps import running_attempt
from ..follow_ups.replay import replay
from ..integrations.protocols import Task
from ..ledger import claims, follow_ups, recovery
from ..ledger.claims import Claim, ClaimRequest
from ..models import Job, Kind
from .attempt import Attempt
from .duplicates import follow_first

logger = logging.getLogger("celery_reliable")


def claim_request_for(task: Task, job_id: str, mark: dict[str, Any]) -> ClaimRequest:
    return ClaimRequest(
        job_id,
        mark["revision"],
        mark["token"],
        mark["worker"],
        task.reliable.lease,
        mark.get("kinds", 0),
    )


def trace(
    task: Task,
    tracer: Any,
    job_id: str,
    args: Any,
    kwargs: Any,
    request: dict[str, Any] | None = None,
) -> Any:
    if not (request and (mark := request.get(MARK))):  # someone calls the tracer directly
        return tracer(job_id, args, kwargs, request)
    leave_earlier_tasks_blocks()
    claim_request = claim_request_for(task, job_id, mark)
    with redaction.hiding(lambda: secrets.of_request(task.app, task.name, args, kwargs, request)):
        try:
            return (
                _claim_and_run(task, tracer, claim_request, args, kwargs, request)
                or _nothing_to_report()
            )
        except BaseException as error:
            # In a prefork child the parent learns of this. The other pools may tell nobody.
            if mark.get("pid") == os.getpid():
                _abandon(task, claim_request, error)
            raise


def _claim_and_run(
    task: Task,
    tracer: Any,
    claim_request: ClaimRequest,
    args: Any,
    kwargs: Any,
    request: dict[str, Any],
) -> Any:
    follow_up = request[MARK].get("follow_up")

    def take() -> Claim | Job | None:
        return follow_ups.claim(claim_request) if follow_up else claims.claim([claim_request])[0]

    try:
        claimed = retry_while_down(take, patience=claim_request.lease)
    except Error as error:
        if is_shared():
            raise
        logger.warning(
            "Job %r could not be claimed, and will be sent again: %r", claim_request.job_id, error
        )
        return None
    if isinstance(claimed, Claim):
        if not claimed.kinds & Kind.ORIGINAL:
            return _attempt(task, tracer, claimed, args, kwargs, dict(request))
        follow_first(task, claimed)
    elif claimed and follow_up:
        replay(task.app, task, claimed)
    else:
        dispatch_next(task.app, claimed)
    return None


def _attempt(
    task: Task, tracer: Any, claim: Claim, args: Any, kwargs: Any, request: dict[str, Any]
) -> Any:
    attempt, rules = Attempt(task, claim, request.get("retries") or 0), claim.rules
    if rules.secrets:
        redaction.hidden()  # find them now, as the body may change its arguments
    del request[MARK]
    request.pop(HEIR, None)
    request.pop(PLACE, None)
    request["reliable_attempt"] = attempt
    request["retries"] = attempt.retries.earlier + rules.retries(claim.attempts, claim.crashes)
    # What the broker would say. Its own flag is about a message that may never have run.
    redelivered = rules.requeued or claim.crashes > 0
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


def _abandon(task: Task, claim_request: ClaimRequest, error: BaseException) -> None:
    job_id, token = claim_request.job_id, claim_request.token
    if isinstance(error, Exception):
        job = retry_while_down(lambda: recovery.record_crash(job_id, token, describe(error)))
    else:
        job = retry_while_down(
            lambda: recovery.hand_back(job_id, token), patience=claim_request.lease
        )
    dispatch_next(task.app, job)


def _nothing_to_report() -> Any:
    try:
        raise Ignore
    except Ignore as ignore:
        return trace_ok_t(
            ExceptionInfo(internal=True), TraceInfo(states.IGNORED, ignore), 0.0, None
        )
