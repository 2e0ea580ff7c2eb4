"""One attempt: running the body of a claimed job, and recording how it ended."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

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

from ..broker.after_commit import dispatch_next, pass_turn, send_now
from ..calls.canvas import as_data, heir_mark, mark_heir, with_ids
from ..calls.user_code import autocommitting, guarded
from ..db.connections import UNAVAILABLE, alias, connection, is_shared, retry_while_down
from ..db.transactions import lift_idle_limit, limit_idle_time, lock_for_writing, transaction
from ..enqueue import calls
from ..enqueue.enqueuing import store_all
from ..exceptions import GiveUp
from ..follow_ups.running import FollowUpRun
from ..follow_ups.results import dump_result
from ..integrations.protocols import Task
from ..integrations.worker import is_process_told_to_exit
from ..ledger import claims, follow_ups, inherited_keys
from ..ledger.claims import Claim, AttemptResult
from ..ledger.replacements import record_id
from ..models import Job, Outcome, Reason, State
from ..policy.text import Failure
from .kept_results import keep
from .retrying import Retries
from .verdicts import judge

logger = logging.getLogger("celery_reliable")


@dataclass
class _Success:
    value: Any
    stored: bytes | None = None
    owed: bool = False
    reason: str = ""
    brief: bool = False


class _ClaimLost(Exception):
    pass


class Attempt:
    """Runs inside Celery's tracer, and tells it by its own exceptions what to report."""

    request_entered = has_ended = False
    early_error: Exception | None = None

    def __init__(self, task: Task, claim: Claim, earlier_retries: int) -> None:
        self.task, self.claim = task, claim
        self.retries = Retries(task, claim, earlier_retries)
        #: Retries that become jobs of their own, in the transaction that ends this attempt.
        self.further: list[calls.Call] = []
        #: Whether this attempt or an earlier one may have enqueued a job with its own key.
        self.passes_key = claim.attempts > 1
        self.next_job: str | None = None
        #: Options of the call that its request no longer shows to Celery.
        self.taken_off: dict[str, Any] = {}
        self.replacement: Any = None
        #: Recorded once Celery has stored RETRY, which could otherwise follow the next attempt.
        self.setback: AttemptResult | None = None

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
        if not (recorded or retry_while_down(lambda: self._succeed(success) or self._succeeded())):
            self._stand_down()
        return self._follow_success(success)

    def _run_body(self, body: Callable[[], Any]) -> _Success:
        if self.early_error:
            raise self.early_error
        try:
            value = guarded(body)
        except Ignore:
            if self.replacement is not None:
                self.further = self.retries.further(job_retries=False)
                stored = dump_result(as_data(self.replacement), self.task.serializer)
                return _Success(self.replacement, stored, True, Reason.REPLACED)
            if not self.retries.asked:
                return _Success(None, reason=Reason.IGNORED)
        if self.retries.asked:  # with throw=False
            raise self.retries.as_error()
        kept = keep(self.task, self.request, self.claim, value)
        return _Success(value, kept.stored, kept.owed, brief=kept.brief)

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
            if success is None or not retry_while_down(self._succeeded):
                raise
            logger.exception("Job %r committed, but this followed", self.claim.job_id)
        finally:
            with suppress(Error):
                lift_idle_limit()
        return success

    def _succeed(self, success: _Success) -> bool:
        claim = self.claim
        key = claim.key if self.passes_key else None
        with transaction() if key or self.further else nullcontext():
            if not claims.succeed(
                claim, success.stored, owed=success.owed, reason=success.reason, brief=success.brief
            ):
                return False
            if self.further:
                store_all(self.task.app, self.further)
            if key:
                self.next_job = inherited_keys.pass_on(key)
        return True

    def _succeeded(self) -> bool:
        return claims.state_under(self.claim) == State.SUCCEEDED

    def _follow_success(self, success: _Success) -> Any:
        task, claim, request = self.task, self.claim, self.request
        self.has_ended = True
        if claim.line:
            pass_turn(task.app, claim.line)
        if self.next_job:
            send_now(task.app, self.next_job)
        if success.owed:
            value = success.value if success.reason else task.backend.prepare_value(success.value)
            self._follow_up().succeeded(value, replaced=bool(success.reason))
        elif not success.reason and calls.stores(task, request.ignore_result):
            try:
                task.backend.mark_as_done(claim.job_id, success.value, request)
            except Exception as error:
                logger.warning("The result of job %r will be stored later: %r", claim.job_id, error)
                if success.stored:
                    retry_while_down(lambda: follow_ups.owe_result(claim.job_id, claim.token))
        if success.reason:
            raise Ignore(success.reason)
        self._leave_celery_nothing_to_send()
        request.ignore_result = True
        return success.value

    def _fail(self, error: BaseException) -> NoReturn:
        claim = self.claim
        if isinstance(error, Retry) and self.retries.asked:
            setback = self.retries.setback(error)
            self.further = self.retries.further(job_retries=True)
        else:
            setback = judge(self.task, claim.rules, claim.attempts, error)
            # A job that runs again as it was will come to the same retries again.
            self.further = self.retries.further(job_retries=False) if setback.wait is None else []
        if setback.wait is None:
            self._give_up(self._set_back(setback, keep_claim=True), error, setback.failure)
        if retry_while_down(lambda: claims.state_under(claim)) != State.RUNNING:
            self._stand_down()
        self.setback = setback
        self._leave_celery_nothing_to_send()
        cause = error.exc if isinstance(error, Retry) else error
        raise Retry(exc=cause, when=round(setback.wait, 3)) from error

    def close(self) -> None:
        """After Celery's tracer."""
        if self.setback:
            dispatch_next(self.task.app, self._set_back(self.setback))
        # The two refer to each other, which would keep the arguments until a collection.
        vars(self).pop("request", None)

    def _set_back(self, setback: AttemptResult, *, keep_claim: bool = False) -> Job | None:
        def record() -> Job | None:
            with transaction():
                job = claims.set_back(claim.job_id, claim.token, setback, keep_claim=keep_claim)
                if self.further and job and job.state != State.CANCELLED:
                    store_all(self.task.app, self.further)
                return job

        claim = self.claim
        return retry_while_down(record)

    def _give_up(self, job: Job | None, error: BaseException, failure: Failure) -> NoReturn:
        if job is None or job.state != State.GAVE_UP:
            dispatch_next(self.task.app, job)
            raise Ignore("the job is no longer this worker's")
        if job.turn_over:
            pass_turn(self.task.app, job.turn_over)
        rejection = error if isinstance(error, Reject) else None  # what Celery's get() raises
        if isinstance(error, Retry | Reject | MemoryError):  # Celery would act on these
            cause, error = error, GiveUp(failure.error)
            error.__cause__ = cause
        self._follow_up().gave_up(job, rejection or error, failure.traceback)
        self.has_ended = True
        self._leave_celery_nothing_to_send()
        self.request.ignore_result = True
        # Celery may store the failure once more, and the hook or an errback may have taken the id.
        record = record_id(job.pk, job.revision)
        if job.revision and retry_while_down(lambda: Job.objects.filter(pk=record).exists()):
            self.request.id = record
        raise error

    def _stand_down(self) -> NoReturn:
        """The lease was lost, or the job cancelled. In the second case, let go of its keys."""
        claim = self.claim
        logger.info("Job %r was taken over or cancelled, so this attempt is void", claim.job_id)
        stopped = AttemptResult(Outcome.HANDED_BACK, Failure(""), 0)
        dispatch_next(
            self.task.app,
            retry_while_down(lambda: claims.set_back(claim.job_id, claim.token, stopped)),
        )
        raise Ignore("the job is no longer this worker's") from None

    def _follow_up(self) -> FollowUp:
        return FollowUp(
            self.task.app, self.task, self.claim.token, self.request, self.claim.revision
        )

    def _leave_celery_nothing_to_send(self) -> None:
        request = self.request
        self.taken_off = {
            "link": request.callbacks,
            "link_error": request.errbacks,
            "chain": request.chain,
            "ignore_result": request.ignore_result,
        }
        request.callbacks = request.errbacks = request.chain = request.chord = None

    def retry(self, celery_retry: Callable[..., Any], options: dict[str, Any]) -> Any:
        if self.has_ended:  # from a handler such as on_failure: a new call under the job's id
            return celery_retry(**self.taken_off | options)
        return self.retries.ask(celery_retry, options)

    def freeze_links(self) -> None:
        """A replacement takes them over, and may be sent twice."""
        request, seed = self.task.request, self._follow_up().seed
        request.callbacks = [
            with_ids(self.task.app, link, f"{seed} link {index}")
            for index, link in enumerate(request.callbacks or ())
        ] or None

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
                stack.enter_context(autocommitting())
                stack.enter_context(atomic(alias()))
                lock_for_writing()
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
        or is_process_told_to_exit()
        or isinstance(error, WorkerShutdown | WorkerTerminate)
        or (gevent and isinstance(error, gevent.GreenletExit))
    ):
        raise error
    else:
        ordinary = RuntimeError(f"the body raised {error!r}")
    ordinary.__cause__ = error
    return ordinary
