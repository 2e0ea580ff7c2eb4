"""What follows a job's end. Its result, its continuation and its hook are sent or run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.canvas import maybe_signature
from django.db.transaction import atomic
from kombu.exceptions import EncodeError

from ..calls.errors import describe
from ..calls.give_up_hook import run_hook
from ..calls.user_code import autocommitting, guarded
from ..db.connections import alias, retry_while_down
from ..db.transactions import lock_for_writing
from ..enqueue import calls, next_steps
from ..exceptions import GiveUp
from ..integrations.backends import counts_chords_in_database, keeping_chord_counters
from ..integrations.protocols import App, Request, Task
from ..ledger import follow_ups
from ..ledger.rows import claimed_id
from ..models import Hook, Job, Reason
from . import continuations
from .results import outline

logger = logging.getLogger("celery_reliable")

#: Sending the successor again would fail again, so the canvas fails, as it does in Celery.
_PERMANENT = (TypeError, ValueError, EncodeError, NotImplementedError)


class FollowUp:
    """A claimed follow-up. `task` is None on a worker that does not know it."""

    def __init__(
        self, app: App, task: Task | None, token: str, request: Request, revision: int
    ) -> None:
        self.app, self.task, self.token, self.request = app, task, token, request
        #: For the ids of links and errbacks. It changes when an operator retries the job.
        self.seed = f"{request.id} {revision}"
        self.backend = task.backend if task else app.backend
        self.error: str | None = None
        #: Set once ``on_failure`` has been called for an end that no attempt saw.
        self.failure_info: Any = None
        #: What a replaced job keeps of its replacement, once that is sent.
        self.outline: bytes | None = None

    def succeeded(self, value: Any, *, replaced: bool) -> None:
        self.or_later(partial(self._continue_success, value, replaced))

    def gave_up(self, job: Job, error: BaseException, trace: str, *, replay: bool = False) -> None:
        hook = job.hook != Hook.DONE and job.reason != Reason.DUPLICATE
        hook = hook and bool(self.task.reliable.hook if self.task else job.hook)
        if job.continuation_owed:
            self._tried(partial(self._continue_failure, error, trace, replay, hook))
        hook_ran = hook and self._tried(partial(self._run_hook, job))
        if hook or self.error or not job.continuation_owed:
            self._finish(hook_ran=hook_ran)

    def cancelled(self, job: Job) -> None:
        request = self.request

        def announce() -> None:
            with self._once():
                stores = self._stores(errors=True)
                self.backend.mark_as_revoked(
                    self._result_id(), job.reason, request, store_result=stores
                )
            if job.reason == Reason.EXPIRED:
                details = {"terminated": False, "signum": None, "expired": True}
                signals.task_revoked.send(self.task, request=self.request, **details)

        self.or_later(announce)

    def or_later(self, step: Callable[[], None]) -> None:
        """Do `step`, and if it fails, have the follow-up tried again."""
        if not self._tried(step):
            self._finish(hook_ran=False)

    def _tried(self, step: Callable[[], None]) -> bool:
        try:
            with next_steps.sending(self.request):
                guarded(step)
        except Exception as error:
            self.error = describe(error).error
            logger.warning("The follow-up of job %r failed", self.request.id, exc_info=True)
            return False
        return True

    def _finish(self, *, hook_ran: bool) -> None:
        job_id = self.request.id
        retry_while_down(
            lambda: follow_ups.finish(job_id, self.token, hook_ran=hook_ran, error=self.error)
        )

    @contextmanager
    def _once(self, *, hook_next: bool = False) -> Iterator[None]:
        """Record the continuation as sent: with the backend's own writes, where it has any."""
        done = partial(
            follow_ups.continued,
            self.request.id,
            self.token,
            hook_next=hook_next,
            outline=self.outline,
        )
        if counts_chords_in_database(self.backend):
            with autocommitting(), atomic(alias()):
                lock_for_writing()
                with next_steps.sending(self.request, in_transaction=True):
                    yield
                # A replacement that has taken over the id has also settled this job.
                if not (
                    done() or Job.objects.filter(duplicate_of=self.request.id, token=self.token)
                ):
                    raise GiveUp("the follow-up has passed to another worker")
        else:
            yield
            retry_while_down(done)

    def _continue_success(self, value: Any, replaced: bool) -> None:
        app, request = self.app, self.request
        self.outline = outline(value, request.id) if replaced else None
        following = (
            [value] if replaced else [*(request.callbacks or ()), *(request.chain or ())[-1:]]
        )
        # A plain task's message cannot wait for a commit, so it goes out before any transaction.
        together = continuations.all_reliable(app, following)
        try:
            with ExitStack() as stack:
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
            self._continue_failure(error, describe(error).traceback, replay=False, hook_next=False)

    def _send(self, value: Any, replaced: bool) -> None:
        try:
            with keeping_chord_counters(self.app.backend):
                if replaced:
                    maybe_signature(value, app=self.app).delay()
                else:
                    continuations.successors(self.app, self.request, value, self.seed)
        except _PERMANENT as error:
            raise _Unsendable(error) from None

    def _continue_failure(
        self, error: BaseException, trace: str, replay: bool, hook_next: bool
    ) -> None:
        backend, request, stores = self.backend, self.request, self._stores(errors=True)
        # Errbacks are user code, so they stay outside the transaction that counts a chord.
        if stores:
            backend.store_result(self._result_id(), error, states.FAILURE, trace, request=request)
        continuations.errbacks(backend, request, error, trace, self.seed)
        if replay and self.task:
            with next_steps.sending(None):
                self._call_handlers(self.task, error)
        with self._once(hook_next=hook_next):
            if request.chord or request.chain:
                backend.mark_as_failure(
                    self._result_id(), error, trace, request, stores, call_errbacks=False
                )

    def _call_handlers(self, task: Task, error: BaseException) -> None:
        """What Celery's tracer does when the failure happens inside it."""
        request = self.request
        try:
            raise error
        except BaseException:
            info = self.failure_info = ExceptionInfo()
        call = (request.id, request.args, request.kwargs)
        try:
            task.on_failure(error, *call, info)
        except Exception:
            logger.exception("A handler of job %r raised", request.id)
        named = dict(zip(("task_id", "args", "kwargs"), call, strict=True))
        signals.task_failure.send(
            task, exception=error, traceback=error.__traceback__, einfo=info, **named
        )

    def _run_hook(self, job: Job) -> None:
        if self.task is None:
            raise GiveUp(f"no worker knows the task {job.task}")
        self.request.scheduled_for = job.scheduled_for  # even if its message is damaged
        with next_steps.sending(None):
            run_hook(self.task, self.request, job.attempts, job.error, job.reason)

    def _result_id(self) -> str:
        """A later call that has taken the job's id must not get its failure. A chord needs it."""
        job_id: str = self.request.id
        if self.request.chord:
            return job_id
        return retry_while_down(lambda: claimed_id(job_id, self.token)) or job_id

    def _stores(self, *, errors: bool = False) -> bool:
        if self.task is None:
            return not self.request.ignore_result
        return calls.stores(self.task, self.request.ignore_result, errors=errors)


class _Unsendable(Exception):
    pass
