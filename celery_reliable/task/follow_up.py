"""What follows a job's end. It runs right after the attempt, or later from the row alone."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery._state import _task_stack
from celery.canvas import maybe_signature
from celery.exceptions import WorkerLostError
from django.db.transaction import atomic
from kombu.exceptions import ContentDisallowed, DecodeError, EncodeError

from ..broker import dispatch
from ..broker.message import SCHEDULED_FOR, Message, NewerFormat, blank
from ..db.connections import alias, close_stale, insist, private
from ..db.transactions import lock_sqlite
from ..exceptions import GiveUp, IdempotencyConflict
from ..ledger import follow_ups
from ..models import Attempt, Hook, Job, Reason, State
from ..policy.text import Failure
from . import calls, continuations
from .enqueuing import patiently
from .options import GivenUpJob
from .results import load_result

logger = logging.getLogger("celery_reliable")

#: Sending the successor again would fail again, so the canvas fails, as it does in Celery.
_PERMANENT = (TypeError, ValueError, EncodeError, IdempotencyConflict)
#: Tries that are left to a worker that knows the task, before any worker stores the result.
_TRIES_FOR_OWNER = 5


def move_on(app: Any, job: Job | None) -> None:
    """Publish what a change made due, if that is easy. The sweeper is behind us."""
    if job:
        _best_effort(partial(dispatch.after_change, app, job))


def pass_turn(app: Any, line: str) -> None:
    _best_effort(partial(dispatch.pass_turn, app, line))


def _best_effort(step: Callable[[], None]) -> None:
    try:
        with private():
            step()
    except Exception as error:
        logger.warning("Leaving the next step to the sweeper: %r", error)


class FollowUp:
    """A claimed follow-up. `task` is None on a worker that does not know it."""

    def __init__(self, app: Any, task: Any, token: str, request: Any) -> None:
        self.app, self.task, self.token, self.request = app, task, token, request
        self.backend = task.backend if task else app.backend
        self.error: str | None = None

    def succeeded(self, value: Any, *, replaced: bool) -> None:
        if not self._attempt(partial(self._continue_success, value, replaced)):
            self._finish(hook_ran=False)

    def gave_up(self, job: Job, error: BaseException, trace: str, *, replay: bool = False) -> None:
        hook = job.hook != Hook.DONE and job.reason != Reason.DUPLICATE
        hook = hook and bool(self.task.reliable.hook if self.task else job.hook)
        if job.continuation_owed:
            self._attempt(partial(self._continue_failure, error, trace, replay, hook))
        hook_ran = hook and self._attempt(partial(self._run_hook, job))
        if hook or self.error or not job.continuation_owed:
            self._finish(hook_ran=hook_ran)

    def cancelled(self, job: Job) -> None:
        def announce() -> None:
            with self._once():
                stores = self._stores(errors=True)
                self.backend.mark_as_revoked(job.pk, job.reason, self.request, store_result=stores)
            if job.reason == Reason.EXPIRED:
                details = {"terminated": False, "signum": None, "expired": True}
                signals.task_revoked.send(self.task, request=self.request, **details)

        if not self._attempt(announce):
            self._finish(hook_ran=False)

    def _attempt(self, step: Callable[[], None]) -> bool:
        try:
            step()
        except Exception as error:
            self.error = Failure.of(error).error
            logger.warning("The follow-up of job %r failed", self.request.id, exc_info=True)
            return False
        return True

    def _finish(self, *, hook_ran: bool) -> None:
        job_id = self.request.id
        insist(lambda: follow_ups.finish(job_id, self.token, hook_ran=hook_ran, error=self.error))

    @contextmanager
    def _once(self, *, hook_next: bool = False) -> Iterator[None]:
        """Record the continuation as sent: with the backend's own writes, where it has any."""
        done = partial(follow_ups.continued, self.request.id, self.token, hook_next=hook_next)
        if continuations.counts_chords_in_database(self.backend):
            with atomic(alias()):
                lock_sqlite()
                yield
                # A replacement that has taken over the id has also settled this job.
                if not (
                    done() or Job.objects.filter(duplicate_of=self.request.id, token=self.token)
                ):
                    raise GiveUp("the follow-up has passed to another worker")
        else:
            yield
            insist(done)

    def _continue_success(self, value: Any, replaced: bool) -> None:
        app, request = self.app, self.request
        following = (
            [value] if replaced else [*(request.callbacks or ()), *(request.chain or ())[-1:]]
        )
        # A plain task's message cannot wait for a commit, so it goes out before any transaction.
        together = continuations.all_reliable(app, following)
        try:
            with patiently(), ExitStack() as stack:
                if together:
                    stack.enter_context(self._once())
                self._send(value, replaced)
                if not together:
                    stack.enter_context(self._once())
                if not replaced:
                    self.backend.mark_as_done(request.id, value, request, self._stores())
        except _Unsendable as unsendable:
            error = unsendable.args[0]
            logger.error("What follows job %r cannot be sent", request.id, exc_info=error)
            self._continue_failure(
                error, Failure.of(error).traceback, replay=False, hook_next=False
            )

    def _send(self, value: Any, replaced: bool) -> None:
        try:
            with continuations.keeping_chord_counters(self.app.backend):
                if replaced:
                    maybe_signature(value, app=self.app).delay()
                else:
                    continuations.successors(self.app, self.request, value)
        except _PERMANENT as error:
            raise _Unsendable(error) from None

    def _continue_failure(
        self, error: BaseException, trace: str, replay: bool, hook_next: bool
    ) -> None:
        backend, request, stores = self.backend, self.request, self._stores(errors=True)
        # Errbacks are user code, so they stay outside the transaction that counts a chord.
        if stores:
            backend.store_result(request.id, error, states.FAILURE, trace, request=request)
        continuations.errbacks(backend, request, error, trace)
        if replay and self.task:
            self._call_handlers(error)
        with patiently(), self._once(hook_next=hook_next):
            if request.chord or request.chain:
                backend.mark_as_failure(
                    request.id, error, trace, request, stores, call_errbacks=False
                )

    def _call_handlers(self, error: BaseException) -> None:
        """What Celery's tracer does when the failure happens inside it."""
        task, request = self.task, self.request
        try:
            raise error
        except BaseException:
            info = ExceptionInfo()
        call = (request.id, request.args, request.kwargs)
        try:
            task.on_failure(error, *call, info)
            task.after_return(states.FAILURE, error, *call, info)
        except Exception:
            logger.exception("A handler of job %r raised", request.id)
        named = dict(zip(("task_id", "args", "kwargs"), call, strict=True))
        signals.task_failure.send(
            task, exception=error, traceback=error.__traceback__, einfo=info, **named
        )

    def _run_hook(self, job: Job) -> None:
        if self.task is None:
            raise GiveUp(f"no worker knows the task {job.task}")
        args, kwargs = tuple(self.request.args), dict(self.request.kwargs)
        told = GivenUpJob(
            job.pk,
            job.task,
            args,
            kwargs,
            job.attempts,
            job.error,
            str(job.reason),
            job.scheduled_for,
        )
        self.task.reliable.hook(self.task, told)

    def _stores(self, *, errors: bool = False) -> bool:
        if self.task is None:
            return not self.request.ignore_result
        return calls.stores(self.task, self.request.ignore_result, errors=errors)


class _Unsendable(Exception):
    pass


def replay(app: Any, task: Any, job: Job) -> None:
    """Run a claimed follow-up without the attempt that ended the job."""
    stored = insist(lambda: Job.objects.values_list("message", "result").get(pk=job.pk))
    request = _rebuild_request(app, job, stored[0])
    follow_up = FollowUp(app, task, job.token or "", request)
    with _as_current(task, request):
        if not follow_up._attempt(partial(_replay, follow_up, job, stored[1])):
            follow_up._finish(hook_ran=False)


def _replay(follow_up: FollowUp, job: Job, result: bytes | None) -> None:
    backend = follow_up.backend
    if (
        follow_up.task is None
        and job.reason != Reason.UNKNOWN_TASK
        and job.follow_ups < _TRIES_FOR_OWNER
    ):
        raise GiveUp(f"this worker does not know the task {job.task}")
    if job.continuation_owed:
        with suppress(Exception):  # if the backend is away, the next step says so
            continuations.release_chord(backend, follow_up.request)
    if job.state == State.SUCCEEDED:
        follow_up.succeeded(
            load_result(follow_up.app, result), replaced=job.reason == Reason.REPLACED
        )
    elif job.state == State.CANCELLED:
        follow_up.cancelled(job)
    else:
        attempts = Attempt.objects.filter(job_id=job.pk).order_by("-id")
        trace = insist(lambda: attempts.using(alias()).values_list("traceback", flat=True).first())
        follow_up.gave_up(job, _rebuild_error(backend, job, result), trace or "", replay=True)


def _rebuild_request(app: Any, job: Job, stored: bytes) -> Any:
    try:
        request = Message.load(stored).request(app.conf.accept_content)
    except (ValueError, NewerFormat, ContentDisallowed, DecodeError):
        request = blank(job.pk, job.task, job.queue).request(["json"])
    if occurrence := request.get(SCHEDULED_FOR):
        request.scheduled_for = datetime.fromisoformat(occurrence)
    request.retries = max(job.attempts - 1, 0)
    return request


def _rebuild_error(backend: Any, job: Job, stored: bytes | None) -> BaseException:
    with suppress(Exception):
        error: BaseException = backend.exception_to_python(json.loads(bytes(stored or b"")))
        return error
    if job.reason == Reason.CRASHED:
        lost: BaseException = WorkerLostError(job.error.removeprefix("WorkerLostError: "))
        return lost
    return GiveUp(job.error)


@contextmanager
def _as_current(task: Any, request: Any) -> Iterator[None]:
    with ExitStack() as stack:
        close_stale()
        stack.callback(close_stale)
        if task:
            _task_stack.push(task)
            stack.callback(_task_stack.pop)
            task.request_stack.push(request)
            stack.callback(task.request_stack.pop)
        yield
