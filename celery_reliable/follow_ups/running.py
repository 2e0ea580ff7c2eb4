"""Running a follow-up: plain next steps, the job's outcome, and its give-up hook."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.exceptions import TaskRevokedError
from django.db.transaction import atomic

from ..broker.message import Message, NewerFormat
from ..calls.canvas import ahead_of, place_of, signatures
from ..calls.chords import counted_in
from ..calls.errors import describe
from ..calls.give_up_hook import run_hook
from ..calls.user_code import autocommitting, guarded
from ..db.connections import alias
from ..db.retries import retry_while_down
from ..db.transactions import lock_for_writing
from ..enqueue import calls, next_steps
from ..exceptions import GiveUp
from ..integrations.backends import counts_chords_in_database
from ..integrations.protocols import App, Request, Task
from ..ledger import endings, erasure, follow_ups
from ..ledger.attempts import Success
from ..ledger.claims import Claim
from ..ledger.rows import column_of
from ..models import FollowUp, Hook, Job, Reason
from . import chords, successors
from .successors import Successors, Unsendable

logger = logging.getLogger("celery_reliable")

#: A succeeded job keeps a canvas of up to so many further steps.
_STEPS_KEPT = 4


def has_long_canvas(request: Request) -> bool:
    ahead = signatures(ahead_of(vars(request)))
    return any(index >= _STEPS_KEPT for index, _ in enumerate(ahead))


def ignoring(claim: Claim, request: Request) -> Success:
    """The end of a job that raised ``Ignore``. Its chords must hear of it, also after a crash."""
    owed = endings.follow_up(claim.token) if chords.is_awaited(request) else None
    return Success(claim, reason=Reason.IGNORED, follow_up=owed)


class FollowUpRun:
    """One try of a claimed follow-up. `task` is None on a worker that does not know it."""

    def __init__(
        self, app: App, task: Task | None, request: Request, owed: FollowUp, revision: int
    ) -> None:
        self.app, self.task, self.request, self.owed = app, task, request, owed
        self.number, self.token = owed.job_id, owed.token or ""
        self.seed = seed_of(request.id, revision)
        self.backend = task.backend if task else app.backend
        self.error: str | None = None
        #: What this try has done, and has not yet recorded.
        self.done: dict[str, Any] = {}
        #: Set once ``on_failure`` has been called for an end that no attempt saw.
        self.failure_info: Any = None
        chords.count_plain_members(self.backend)

    def succeeded(
        self, value: Any, stored: bytes | None, replacement: Any, *, has_more: bool
    ) -> None:
        """`has_more` if the job may have secrets, a brief result, a kept place or an original."""
        following = Successors(self.app, self.request, self.seed, value, replacement)
        unsendable: list[Exception] = []
        if self.owed.next_owed and not self._tried(partial(self._send, following, unsendable)):
            pass
        elif unsendable:
            error = unsendable[0]
            logger.error("What follows job %r cannot be sent", self.request.id, exc_info=error)
            self._tried(partial(self._announce_failure, error, describe(error).traceback, False))
        elif replacement is None and self.owed.outcome_owed:
            self._tried(partial(self._announce_success, value))
            # Also if the backend is down, which the ledger's count does not need.
            if not self._tried(partial(chords.count_success, self.app, self.request, stored)):
                self.done.pop("outcome_owed", None)
        long = has_long_canvas(self.request)
        if self.error or has_more or long:
            self._finish(partial(erasure.trim_canvas, _trimmed) if long else None)
        else:
            in_backends_chord = self.request.chord and not counted_in(self.request.chord)
            close = partial(follow_ups.close, self.number, self.token)
            retry_while_down(partial(close, may_repeat=not in_backends_chord))

    def ignored(self) -> None:
        self._tried(partial(chords.note_ignored, self.request))
        self._finish()

    def gave_up(self, job: Job, error: BaseException, trace: str, *, replay: bool = False) -> None:
        hook = self.owed.hook != Hook.DONE and job.reason != Reason.DUPLICATE
        hook = hook and bool(self.task.reliable.hook if self.task else self.owed.hook)
        if self.owed.outcome_owed:
            self._tried(partial(self._announce_failure, error, trace, replay))
        if hook and self.owed.outcome_owed:  # so that a crash in the hook repeats nothing else
            self._record(**self.done, hook=Hook.OWED)
        if hook:
            has_run = self._tried(partial(self._run_hook, job))
            self.done |= {"hook": Hook.DONE} if has_run else {"hook_was_tried": True}
        self._finish()

    def cancelled(self, job: Job) -> None:
        request = self.request

        def announce() -> None:
            details = (self._result_id(), job.reason, request, self._stores(errors=True))
            if chords.is_awaited(request):  # its state comes before its chord's, as in Celery
                self.backend.mark_as_revoked(*details)
                error = TaskRevokedError(job.reason)
                chords.count_failure(self.app, request, error, self.number, self.seed)
                self.done["outcome_owed"] = False
            else:
                with self._once():
                    self.backend.mark_as_revoked(*details)
            if job.reason == Reason.EXPIRED:
                how = {"terminated": False, "signum": None, "expired": True}
                signals.task_revoked.send(self.task, request=self.request, **how)

        self._tried(announce)
        self._finish()

    def or_later(self, step: Callable[[], None]) -> None:
        """Do `step`, and if it fails, have the follow-up tried again."""
        if not self._tried(step):
            self._finish()

    def _tried(self, step: Callable[[], None]) -> bool:
        try:
            with next_steps.sending(self.request):
                guarded(step)
        except Exception as error:
            self.error = describe(error).error
            logger.warning("The follow-up of job %r failed", self.request.id, exc_info=True)
            return False
        return True

    def _record(self, **done: Any) -> bool:
        return retry_while_down(partial(follow_ups.record, self.number, self.token, **done))

    def _finish(self, trim: Callable[[Job], None] | None = None) -> None:
        claim = (self.number, self.token)
        retry_while_down(partial(follow_ups.finish, *claim, self.error, trim, **self.done))

    @contextmanager
    def _once(self) -> Iterator[None]:
        """Tell the backend. If that counts chords in our database, record it in the same commit."""
        request = self.request
        may_count = request.chain or (request.chord and not counted_in(request.chord))
        if may_count and counts_chords_in_database(self.backend):
            with autocommitting(), atomic(alias()):
                lock_for_writing()
                with next_steps.sending(request, in_transaction=True):
                    yield
                if not follow_ups.record(self.number, self.token, outcome_owed=False):
                    raise GiveUp("the follow-up has passed to another worker")
        else:
            yield
        self.done["outcome_owed"] = False

    def _send(self, following: Successors, unsendable: list[Exception]) -> None:
        """The reliable steps commit with the record that all were sent."""
        try:
            batch = following.send()
        except Unsendable as error:
            unsendable.append(error.cause)
            return
        all_sent = partial(follow_ups.record_next_sent, self.number, self.token)
        retry_while_down(partial(batch.store_if, self.app, all_sent))

    def _announce_success(self, value: Any) -> None:
        with self._once():
            self.backend.mark_as_done(self.request.id, value, self.request, self._stores())

    def _announce_failure(self, error: BaseException, trace: str, replay: bool) -> None:
        backend, request, stores = self.backend, self.request, self._stores(errors=True)
        # A chord must not fail before the rest of this chain has, or get() raises another error.
        spreads_first = stores and request.chain and chords.is_awaited(request)
        if spreads_first:
            backend.mark_as_failure(self._result_id(), error, trace, request, call_errbacks=False)
        elif stores:
            backend.store_result(self._result_id(), error, states.FAILURE, trace, request=request)
        # Errbacks are user code, so they stay outside the transaction that counts a chord.
        successors.errbacks(backend, request, error, trace, self.seed)
        if replay and self.task:
            with next_steps.sending(None):
                self._call_handlers(self.task, error)
        chords.count_failure(self.app, request, error, self.number, self.seed)
        # Celery asks for the state of a chain's steps, which with no backend it cannot.
        if spreads_first or not ((request.chord or request.chain) and calls.has_backend(backend)):
            self.done["outcome_owed"] = False
            return
        with self._once():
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
        if self.request.chord and not counted_in(self.request.chord):
            return self.request.id
        return retry_while_down(partial(column_of, self.number, "id")) or self.request.id

    def _stores(self, *, errors: bool = False) -> bool:
        if self.task is None:
            return not self.request.ignore_result
        return calls.stores(self.task, self.request.ignore_result, errors=errors)


def seed_of(job_id: str, revision: int) -> str:
    """For the ids of links and errbacks. It changes when an operator retries the job."""
    return f"{job_id} {revision}"


def _trimmed(stored: bytes) -> tuple[bytes, str | None]:
    with suppress(ValueError, NewerFormat):
        message = Message.load(stored)
        args, kwargs, canvas = message.payload([message.content_type])
        return message.with_payload(args, kwargs, {}).dump(), place_of(message.headers, canvas)
    return stored, None
