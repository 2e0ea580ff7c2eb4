"""One attempt: running the body of a claimed job, and recording how it ended."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from billiard import common as billiard
from celery.exceptions import (
    Ignore,
    Reject,
    Retry,
    TimeLimitExceeded,
    WorkerShutdown,
    WorkerTerminate,
)
from django.db import Error
from django.db.transaction import atomic
from kombu.exceptions import EncodeError

from ..broker.message import SCHEDULED_FOR
from ..db.connections import UNAVAILABLE, alias, connection, insist, is_shared
from ..db.transactions import lift_idle_limit, limit_idle_time, lock_sqlite
from ..exceptions import GiveUp, MessageTooLarge
from ..ledger import claims, follow_ups
from ..ledger.claims import Claim, Setback
from ..models import Job, Outcome, Reason, State
from ..policy.text import Failure
from . import calls
from .base import Collector
from .canvas import as_data, heir_mark, mark_heir
from .follow_up import FollowUp
from .moving_on import move_on, pass_turn
from .results import dump_result
from .retrying import call_retry, has_new_arguments, require_same_ordering_key, revised_columns
from .verdicts import describe, judge, mark_final

logger = logging.getLogger("celery_reliable")


@dataclass
class _Success:
    value: Any
    stored: bytes | None = None
    owed: bool = False
    reason: str = ""


class _ClaimLost(Exception):
    pass


class Attempt:
    """Runs inside Celery's tracer, and tells it by its own exceptions what to report."""

    request_entered = False
    early_error: Exception | None = None

    def __init__(self, task: Any, claim: Claim, earlier_retries: int) -> None:
        self.task, self.claim = task, claim
        #: Retries that a message had behind it when it was adopted.
        self.earlier_retries = earlier_retries
        self.asked_retry: tuple[calls.Call, dict[str, Any]] | None = None
        self.replacement: Any = None
        #: Recorded once Celery has stored RETRY, which could otherwise follow the next attempt.
        self.setback: Setback | None = None

    def run(self, body: Callable[[], Any]) -> Any:
        self.request = self.task.request
        try:
            if self.task.runs_atomically:
                success = self._run_atomically(body)
            else:
                success = self._run_body(body)
        except _ClaimLost:
            self._stand_down()
        except BaseException as error:
            self._fail(_as_error(error))
        recorded = self.task.runs_atomically
        if not (recorded or insist(lambda: self._succeed(success) or self._succeeded())):
            self._stand_down()
        return self._follow_success(success)

    def _run_body(self, body: Callable[[], Any]) -> _Success:
        if self.early_error:
            raise self.early_error
        try:
            value = body()
        except Ignore:
            if self.replacement is None:
                return _Success(None, reason=Reason.IGNORED)
            stored = dump_result(as_data(self.replacement), self.task.serializer)
            return _Success(self.replacement, stored, True, Reason.REPLACED)
        if self.asked_retry:  # retry(throw=False)
            raise Retry(exc=self.asked_retry[1]["exc"])
        request = self.request
        owed = bool(request.callbacks or request.chain or request.chord)
        return _Success(value, self._keep(value, owed), owed)

    def _keep(self, value: Any, owed: bool) -> bytes | None:
        wanted = calls.stores(self.task, self.request.ignore_result)
        if not (wanted or owed or self.claim.keyed):
            return None
        try:
            return dump_result(
                value, self.task.backend.serializer if wanted else self.task.serializer
            )
        except (EncodeError, MessageTooLarge) as error:
            if owed or (wanted and isinstance(error, EncodeError)):
                mark_final(error, Reason.NOT_RETRYABLE)
                raise
            return None

    def _run_atomically(self, body: Callable[[], Any]) -> _Success:
        success = None
        try:
            with _begin():
                finished = self._run_body(body)
                if not is_shared():
                    limit_idle_time()
                if not self._succeed(finished):
                    raise _ClaimLost
                success = finished
        except Exception:
            # The commit may have gone through, with its answer lost or an on_commit hook failing.
            if success is None or not insist(self._succeeded):
                raise
            logger.exception("Job %r committed, but this followed", self.claim.job_id)
        finally:
            with suppress(Error):
                lift_idle_limit()
        return success

    def _succeed(self, success: _Success) -> bool:
        return claims.succeed(self.claim, success.stored, owed=success.owed, reason=success.reason)

    def _succeeded(self) -> bool:
        return claims.state_under(self.claim) == State.SUCCEEDED

    def _follow_success(self, success: _Success) -> Any:
        task, claim, request = self.task, self.claim, self.request
        if claim.line:
            pass_turn(task.app, claim.line)
        if success.owed:
            self._follow_up().succeeded(success.value, replaced=bool(success.reason))
        elif not success.reason and calls.stores(task, request.ignore_result):
            try:
                task.backend.mark_as_done(claim.job_id, success.value, request)
            except Exception as error:
                logger.warning("The result of job %r will be stored later: %r", claim.job_id, error)
                if success.stored:
                    insist(lambda: follow_ups.owe_result(claim.job_id, claim.token))
        if success.reason:
            raise Ignore(success.reason)
        self._leave_celery_nothing_to_send()
        request.ignore_result = True
        return success.value

    def _fail(self, error: BaseException) -> NoReturn:
        claim = self.claim
        setback = self._judge(error)
        if setback.wait is None:
            job = insist(
                lambda: claims.set_back(claim.job_id, claim.token, setback, keep_claim=True)
            )
            self._give_up(job, error, setback.failure)
        if insist(lambda: claims.state_under(claim)) != State.RUNNING:
            self._stand_down()
        self.setback = setback
        self._leave_celery_nothing_to_send()
        cause = error.exc if isinstance(error, Retry) else error
        raise Retry(exc=cause, when=round(setback.wait, 3)) from error

    def _judge(self, error: BaseException) -> Setback:
        rules = self.claim.rules
        if not (isinstance(error, Retry) and self.asked_retry):
            return judge(self.task, rules, self.claim.attempts, error)
        call, options = self.asked_retry
        revised = revised_columns(self.task, self.claim, call, options)
        wait = call.job.due
        if isinstance(wait, datetime):
            wait = max(wait.timestamp() - time.time(), 0)
        return Setback(
            Outcome.FAILED, describe(error.exc or error), wait or 0, Reason.EXHAUSTED, True, revised
        )

    def _give_up(self, job: Job | None, error: BaseException, failure: Failure) -> NoReturn:
        if job is None or job.state != State.GAVE_UP:
            move_on(self.task.app, job)
            raise Ignore("the job is no longer this worker's")
        if job.turn_over:
            pass_turn(self.task.app, job.turn_over)
        if isinstance(error, Retry | Reject | MemoryError):  # Celery would act on these
            cause, error = error, GiveUp(failure.error)
            error.__cause__ = cause
        self._follow_up().gave_up(job, error, failure.traceback)
        self._leave_celery_nothing_to_send()
        self.request.ignore_result = True
        raise error

    def _stand_down(self) -> NoReturn:
        """The lease was lost, or the job cancelled. In the second case, let go of its keys."""
        claim = self.claim
        logger.info("Job %r was taken over or cancelled, so this attempt is void", claim.job_id)
        stopped = Setback(Outcome.HANDED_BACK, Failure(""), 0)
        move_on(self.task.app, insist(lambda: claims.set_back(claim.job_id, claim.token, stopped)))
        raise Ignore("the job is no longer this worker's") from None

    def _follow_up(self) -> FollowUp:
        return FollowUp(self.task.app, self.task, self.claim.token, self.request)

    def _leave_celery_nothing_to_send(self) -> None:
        request = self.request
        request.callbacks = request.errbacks = request.chain = request.chord = None

    def retry(self, celery_retry: Callable[..., Any], options: dict[str, Any]) -> Any:
        """Only note the wish: in an `AtomicTask` a write made now would roll back."""
        if (
            options["countdown"] is None
            and not options["eta"]
            and not self.task.reliable.celery_delay
        ):
            options["countdown"] = self.claim.rules.backoff.wait_after(self.claim.attempts)
        request = self.task.request
        options["headers"] = {**(options.get("headers") or request.headers or {})}
        options["headers"]["retries"] = self.earlier_retries
        if request.scheduled_for:
            options["headers"][SCHEDULED_FOR] = request.scheduled_for.isoformat()
        collected = Collector()
        collected.with_keys = has_new_arguments(options)
        if not collected.with_keys:  # keep the text that stands for them, which may hide secrets
            options = {name: request.get(name) for name in ("argsrepr", "kwargsrepr")} | options
        try:
            return call_retry(self.task, celery_retry, options | {"producer": collected})
        finally:
            if collected:
                require_same_ordering_key(self.claim, collected[0])
                self.asked_retry = (collected[0], options)

    def replace(self, signature: Any) -> NoReturn:
        """The replacement is this job's continuation, so it is sent after the job has ended."""
        claim = self.claim
        mark_heir(signature, claim.job_id, [heir_mark(claim.job_id, claim.revision)])
        self.replacement = signature
        raise Ignore("Replaced by new task")


def _begin() -> ExitStack:
    """Open the body's transaction. Waiting for the database is not the body's failure."""
    while True:
        try:
            with ExitStack() as stack:
                stack.enter_context(atomic(alias()))
                lock_sqlite()
                return stack.pop_all()
        except UNAVAILABLE:
            if connection().in_atomic_block:
                raise
            connection().close()
            time.sleep(0.25)


def _as_error(error: BaseException) -> BaseException:
    """Anything that a body raised, as an ordinary error. Orders to stop pass through."""
    if isinstance(error, Exception):
        return error
    gevent = sys.modules.get("gevent")
    if gevent and isinstance(error, gevent.Timeout):
        ordinary: Exception = TimeLimitExceeded(error.seconds)
    elif (
        is_shared()
        or billiard._should_have_exited[0]
        or isinstance(error, WorkerShutdown | WorkerTerminate)
        or (gevent and isinstance(error, gevent.GreenletExit))
    ):
        raise error
    else:
        ordinary = RuntimeError(f"the body raised {error!r}")
    ordinary.__cause__ = error
    return ordinary
