"""Running a follow-up from the row alone: after a crash, or for an end that no attempt saw."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

from celery import signals, states
from kombu.exceptions import ContentDisallowed, DecodeError

from ..broker.message import SCHEDULED_FOR, Message, NewerFormat, blank
from ..calls import redaction, secrets
from ..calls.chords import counted_in
from ..calls.project_class import override
from ..db.connections import UNAVAILABLE, close_stale
from ..db.retries import retry_while_down
from ..enqueue import next_steps
from ..exceptions import GiveUp
from ..integrations.protocols import App, Request, Task
from ..integrations.state import as_current_task
from ..integrations.values import load_value
from ..ledger.rows import key_of, rules_or_safest
from ..models import Job, Kind, Reason, State
from . import successors
from .results import last_traceback, rebuild_error
from .running import FollowUpRun

logger = logging.getLogger("celery_reliable")

#: Tries that are left to a worker that knows the task, before any worker stores the result.
_TRIES_FOR_OWNER = 5


def replay(app: App, task: Task | None, job: Job) -> None:
    """Run a claimed follow-up without the attempt that ended the job."""
    stored = retry_while_down(partial(_stored, job.number))
    if stored is None:  # it has been deleted
        return
    request = _rebuild_request(app, job, *stored[:2])
    follow_up = FollowUpRun(app, task, request, job.follow_up, job.revision)
    found = secrets.of_request(app, job.task, request.args, request.kwargs, vars(request))
    with _as_current(task, request), redaction.hiding(lambda: found):
        follow_up.or_later(partial(_replay, follow_up, job, *stored[2:]))


def _stored(number: int) -> Any:
    columns = ("message", "former__task_id", "stored_result", "follow_up__replacement")
    return Job.objects.filter(number=number).values_list(*columns).first()


def _replay(
    follow_up: FollowUpRun, job: Job, result: bytes | None, replacement: bytes | None
) -> None:
    backend = follow_up.backend
    if (
        follow_up.task is None
        and job.reason != Reason.UNKNOWN_TASK
        and follow_up.owed.failures < _TRIES_FOR_OWNER
    ):
        raise GiveUp(f"this worker does not know the task {job.task}")
    leads_on = follow_up.owed.next_owed or rules_or_safest(job).canvas
    if (why := follow_up.request.get("unreadable")) and job.state == State.SUCCEEDED and leads_on:
        raise GiveUp(f"this worker cannot read the message that names its next step: {why}")
    if job.reason == Reason.IGNORED:
        follow_up.ignored()
        return
    if follow_up.owed.outcome_owed:
        with suppress(Exception):  # if the backend is away, the next step says so
            successors.release_chord(backend, follow_up.request)
    if job.state == State.SUCCEEDED:
        value, replaced = load_value(follow_up.app, result), job.reason == Reason.REPLACED
        with _signalled(
            follow_up, job, *((states.IGNORED, None) if replaced else (states.SUCCESS, value))
        ):
            signature = load_value(follow_up.app, replacement or result) if replaced else None
            follow_up.succeeded(value, result and bytes(result), signature, has_more=True)
    elif job.state == State.CANCELLED:
        with _signalled(follow_up, job, states.REVOKED, None):
            follow_up.cancelled(job)
    else:
        trace = retry_while_down(partial(last_traceback, job.number))
        error = rebuild_error(backend, job, result)
        with _signalled(follow_up, job, states.FAILURE, error):
            follow_up.gave_up(job, error, trace or "", replay=True)


@contextmanager
def _signalled(follow_up: FollowUpRun, job: Job, state: str, value: Any) -> Iterator[None]:
    """The signals and handlers around a task, in which projects enter and leave its tenant."""
    task, request, backend = follow_up.task, follow_up.request, follow_up.backend
    if task is None:
        yield
        return
    call = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
    before_start = override(task, "before_start")
    try:
        with next_steps.sending(None):
            for _, answer in signals.task_prerun.send(task, task=task, **call):
                if isinstance(answer, UNAVAILABLE):  # the tenant may not have been entered
                    raise answer
            if before_start:
                _call_handler(request, before_start, task, *call.values())
        # A chord may read its member's result under the id of the job that stood for it.
        stood_in = job.reason == Reason.DUPLICATE and follow_up.owed.outcome_owed
        if stood_in and request.chord and not counted_in(request.chord):
            key = retry_while_down(partial(key_of, job.number, Kind.ORIGINAL))
            if key and backend.get_state(key.text) == states.PENDING:
                backend.store_result(key.text, value, state)
        yield
    finally:
        with next_steps.sending(None):
            ending = (state, value, *call.values(), follow_up.failure_info)
            if follow_up.failure_info:
                _call_handler(request, task.after_return, *ending)
            elif before_start and (after_return := override(task, "after_return")):
                _call_handler(request, after_return, task, *ending)
            signals.task_postrun.send(task, task=task, **call, retval=value, state=state)


def _call_handler(request: Request, handler: Callable[..., object], *args: Any) -> None:
    try:
        handler(*args)
    except UNAVAILABLE:
        raise
    except Exception:
        logger.exception("A handler of job %r raised", request.id)


def _rebuild_request(app: App, job: Job, stored: bytes, former_id: str | None) -> Any:
    try:
        if job.reason == Reason.UNREADABLE and job.follow_up.failures:
            raise ValueError  # reading it for its errbacks may have ended another process
        request = Message.load(stored).request(app.conf.accept_content)
    except (ValueError, NewerFormat, ContentDisallowed, DecodeError) as error:
        request = blank(job.id, job.task, job.queue).request(["json"])
        request.unreadable = type(error).__name__
    request.id = former_id or job.id
    if occurrence := request.get(SCHEDULED_FOR):
        request.scheduled_for = datetime.fromisoformat(occurrence)
    request.retries = max(job.attempts - 1, 0)
    return request


@contextmanager
def _as_current(task: Task | None, request: Request) -> Iterator[None]:
    with ExitStack() as stack:
        close_stale()
        stack.callback(close_stale)
        if task:
            stack.enter_context(as_current_task(task, request))
        yield
