"""A duplicate inside a canvas runs no body. Once its original has ended, it takes that outcome."""

import logging
from functools import partial

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from ..broker.after_commit import dispatch_next
from ..broker.message import Message
from ..calls.canvas import step_with_id
from ..calls.kinds import is_reliable
from ..db.retries import retry_while_down
from ..enqueue import calls
from ..follow_ups.replay import replay
from ..follow_ups.results import dump_result
from ..follow_ups.running import ignoring
from ..follow_ups.successors import takes_value
from ..integrations.protocols import Request, Task
from ..integrations.values import load_value
from ..ledger import attempts, endings
from ..ledger.attempts import AttemptResult, Success
from ..ledger.claims import Claim
from ..ledger.gates.original import original_of
from ..ledger.rows import UNFINISHED, column_of, rules_or_safest, without_payload
from ..models import Job, Key, Kind, Outcome, Reason, State
from ..policy.text import Failure

logger = logging.getLogger("celery_reliable")

_NOT_KEPT = "kept no result to pass on, because of ignore_result or of a secret in it"


def follow_first(task: Task, claim: Claim) -> None:
    key, first = retry_while_down(partial(_original, claim))
    state = first.state if first else None
    result = bytes(first.stored_result) if first and first.stored_result else None
    if first and first.reason == Reason.REPLACED:
        state, result = _outcome_of_replacement(task, first)
    brief = bool(first and rules_or_safest(first).brief_result)
    if first and brief and not result:
        state, result = _outcome_in_backend(task, first)
    lost = first and state == State.SUCCEEDED and not result and (brief or not first.reason)
    if lost and _needs_value(task, claim, or_stores=brief):
        state = None
    if first and first.reason == Reason.IGNORED:
        retry_while_down(partial(attempts.succeed, [ignoring(claim, _request(task, claim))]))
    elif state == State.SUCCEEDED:
        owed = endings.follow_up(claim.token, next_owed=True)
        success = Success(claim, result, Reason.DUPLICATE, owed, brief)
        retry_while_down(partial(attempts.succeed, [success]))
    else:
        if first and state in UNFINISHED:  # it was retried, or only the backend will know
            note = Failure(f"it is a duplicate, and waits for job {first.id}")
            ending = AttemptResult(Outcome.SNOOZED, note, _next_look(first))
        elif first and state == State.GAVE_UP:
            failure = Failure(first.error, exception=result)
            ending = AttemptResult(Outcome.FAILED, failure, None, Reason.DUPLICATE)
        else:
            what = _NOT_KEPT if lost else "was cancelled or removed"
            gone = Failure(f"job {key.text}, which held its key or id, {what}")
            ending = AttemptResult(Outcome.FAILED, gone, None, Reason.DUPLICATE)
        retry_while_down(
            partial(attempts.record, claim.job_id, claim.token, ending, keep_claim=True)
        )
    job = retry_while_down(partial(_with_follow_up, claim))
    if job and job.owed and job.owed.token == claim.token:
        dispatch_next(task.app, job)
        replay(task.app, task, job)
    elif job and job.token == claim.token:
        dispatch_next(task.app, retry_while_down(partial(attempts.stand_down, claim)))


def _original(claim: Claim) -> tuple[Key, Job | None]:
    key = Key.objects.get(job=claim.number, kind=Kind.ORIGINAL)
    if first := original_of(key):
        first.refresh_from_db(fields=["stored_result"])
    return key, first


def _with_follow_up(claim: Claim) -> Job | None:
    return without_payload().select_related("follow_up").filter(number=claim.number).first()


def _outcome_in_backend(task: Task, first: Job) -> tuple[str, bytes | None]:
    """Of a success. A value that has a secret in it is kept only there."""
    if isinstance(task.backend, DisabledBackend | RPCBackend):
        return State.SUCCEEDED, None
    status, result = _ask_backend(task, first)
    return State.SUCCEEDED if status else State.PENDING, result


def _ask_backend(task: Task, first: Job) -> tuple[str | None, bytes | None]:
    """Celery's state of a job, or None if the backend does not answer, and a success's value."""
    try:
        meta = task.backend.get_task_meta(first.id)
    except Exception as error:  # each backend has its own errors
        logger.warning("A duplicate waits until the result of %r can be read: %r", first.id, error)
        return None, None
    if meta["status"] != states.SUCCESS:
        return meta["status"], None
    return states.SUCCESS, dump_result(meta["result"], task.backend.serializer)


def _request(task: Task, claim: Claim) -> Request:
    stored = retry_while_down(partial(column_of, claim.number, "message"))
    request: Request = Message.load(stored).request(task.app.conf.accept_content)
    return request


def _needs_value(task: Task, claim: Claim, *, or_stores: bool) -> bool:
    request = _request(task, claim)
    return takes_value(request) or (or_stores and calls.stores(task, request.ignore_result))


def _outcome_of_replacement(task: Task, first: Job) -> tuple[str, bytes | None]:
    """Until a reliable replacement takes over the id, only the result backend knows."""
    step = step_with_id(load_value(task.app, first.stored_result), first.id) or {"options": {}}
    heir = task.app.tasks.get(step.get("task", ""))
    stores = calls.stores(heir or task, step["options"].get("ignore_result"))
    if not (stores or is_reliable(heir)):
        return State.SUCCEEDED, None  # nobody will ever say more
    if isinstance(task.backend, DisabledBackend):
        return State.PENDING, None
    status, result = _ask_backend(task, first)
    if status == states.SUCCESS:
        return State.SUCCEEDED, result
    return State.CANCELLED if status in states.READY_STATES else State.PENDING, None


def _next_look(first: Job) -> float:
    until_due = (first.due_at - first.now).total_seconds()
    under_way = (first.now - (first.started_at or first.due_at)).total_seconds()
    return min(max(until_due, under_way / 4, 0.25), 30)
