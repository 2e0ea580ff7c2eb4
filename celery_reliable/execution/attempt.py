"""One attempt: running the body of a claimed job, and recording how it ended."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from celery.exceptions import (
    Ignore,
    Reject,
    Retry,
)

from ..broker.after_commit import dispatch_next
from ..calls.bodies import Body, running_body
from ..calls.canvas import heir_mark, mark_heir
from ..calls.user_code import guarded
from ..db.connections import UNAVAILABLE, is_shared
from ..db.retries import retry_while_down
from ..enqueue import calls
from ..exceptions import GiveUp
from ..follow_ups.running import FollowUpRun, ignoring, seed_of
from ..integrations.protocols import Task
from ..ledger import attempts, follow_ups
from ..ledger.attempts import AttemptResult
from ..ledger.claims import Claim
from ..ledger.rows import column_of
from ..models import FollowUp, Job, Outcome, Reason, State
from ..policy.text import Failure, own_frames
from ..resuming.job import CurrentJob
from ..resuming.records import Records
from ..resuming.stores import Interruption, LedgerStore
from ..resuming.transactions import depths_now
from . import plans
from .atomic import BodyTransaction
from .kept_results import dump_if_possible
from .plans import Plan
from .replacing import prepare_replacement
from .retrying import Retries
from .slot import Slot, has_succeeded, stand_down
from .storing import store_result, store_result_and_dispatch, store_success, store_success_once
from .verdicts import as_error, judge

logger = logging.getLogger("celery_reliable")

GOES_ON_LATER = "the job goes on later"
_NOT_OURS = "the job is no longer this worker's"


class _ClaimLost(Exception):
    pass


class Attempt:
    """Runs inside Celery's tracer, and tells it by its own exceptions what to report."""

    request_entered = has_ended = False
    early_error: Exception | None = None

    def __init__(self, task: Task, slot: Slot, claim: Claim, earlier_retries: int) -> None:
        self.task, self.slot, self.claim = task, slot, claim
        self.retries = Retries(task, claim, earlier_retries)
        #: Retries that become jobs of their own, in the transaction that ends this attempt.
        self.further: list[calls.Call] = []
        #: Options of the call that its request no longer shows to Celery.
        self.taken_off: dict[str, Any] = {}
        self.replacement: Any = None
        #: Recorded once Celery has stored RETRY, which could otherwise follow the next attempt.
        self.result: AttemptResult | None = None

    def run(self, body: Callable[[], Any]) -> Any:
        self.request = self.task.request
        #: Set if it runs in a test's own thread and transaction.
        self.test_depths = depths_now() if is_shared() else None
        try:
            if self.task.runs_atomically:
                success = self._run_atomically(body)
            else:
                success = self._run_body(body)
        except _ClaimLost:
            self._stand_down()
        except Interruption as interruption:
            self._leave(interruption)
        except BaseException as error:
            self._fail(as_error(error))
        if self.task.runs_atomically:
            self.slot.succeeded(self.claim)
        elif not self._succeed(success, self._store):
            raise Ignore(_NOT_OURS)
        return self._follow_success(success)

    def _run_body(self, body: Callable[[], Any]) -> Plan:
        if self.early_error:
            raise self.early_error
        self.slot.body_begins(self.claim)
        try:
            with Body(self._current_job):
                value = guarded(body)
        except Ignore:
            if self.replacement is not None:
                self.further = self.retries.further(job_retries=False)
                return plans.replaced(self.task, self.claim, self.request, self.replacement)
            if not self.retries.asked:
                return Plan(None, ignoring(self.claim, self.request))
        if self.retries.asked:  # with throw=False
            raise self.retries.as_error()
        return plans.returned(self.task, self.claim, self.request, value)

    def _current_job(self) -> CurrentJob:
        task, claim, depths = self.task, self.claim, self.test_depths
        store = LedgerStore(
            claim, self.slot.is_worker_stopping, is_named=task.runs_atomically, test_depths=depths
        )
        return CurrentJob(task, claim.job_id, claim.attempts, Records(store, depths or {}))

    def update_state(self, state: str | None, meta: Any) -> None:
        body = running_body.get()
        if body and not (body.is_direct or calls.has_backend(self.task.backend)):
            body.get_job().report_state(state or "", dump_if_possible(self.task, meta))

    def _leave(self, interruption: Interruption) -> NoReturn:
        """It has begun in time, so it no longer expires. And it has not killed its worker."""
        self.slot.body_ended(succeeded=False)
        suspension, revised = interruption.suspension, {"expires_at": None, "deaths": 0}
        outcome = Outcome.SUSPENDED if suspension else Outcome.HANDED_BACK
        failure = Failure("" if suspension else str(interruption))
        self.result = AttemptResult(outcome, failure, 0, revised=revised, suspension=suspension)
        logger.info("Job %r leaves its worker, because %s", self.claim.job_id, interruption)
        raise Ignore(GOES_ON_LATER) from None

    def _run_atomically(self, body: Callable[[], Any]) -> Plan:
        success = None
        try:
            with BodyTransaction(self.slot, self.claim.token) as transaction:
                finished = self._run_body(body)
                transaction.body_returned()
                if not self._succeed(finished, self._store_with_body):
                    raise _ClaimLost
                success = finished
        except Exception:
            # The commit may have gone through, with its answer lost or an on_commit hook failing.
            if success is None or not retry_while_down(partial(has_succeeded, self.claim)):
                raise
            logger.exception("Job %r committed, but this followed", self.claim.job_id)
        return success

    def _succeed(self, success: Plan, store: Callable[[Plan], bool]) -> bool:
        replacement = self.replacement
        try:
            return store(plans.with_place(success, self.request, replacement))
        except UNAVAILABLE:
            raise
        except Exception:
            if not success.successors:
                raise
            logger.exception("Job %r leaves its next steps to its follow-up", self.claim.job_id)
        owed = plans.sending_later(
            self.task, self.claim, replacement if success.record.reason else None
        )
        success.successors, success.record = None, success.record._replace(follow_up=owed)
        return store(plans.with_place(success, self.request, replacement))

    def _store_with_body(self, success: Plan) -> bool:
        record = success.record._replace(with_body=not is_shared())
        return store_success(self.task.app, record, self.further, success.successors)

    def _store(self, success: Plan) -> bool:
        app, record = self.task.app, success.record
        if not (success.successors or self.further):
            is_followed = record.follow_up or record.reason or success.for_backend
            return self.slot.succeed(
                record, wait=bool(is_followed) or self.task.is_success_watched()
            )
        self.slot.body_ended(succeeded=True)
        store = partial(store_success_once, app, record, self.further, success.successors)
        if not retry_while_down(store):
            stand_down(app, self.claim)
            return False
        self.slot.succeeded(self.claim)
        return True

    def _follow_success(self, success: Plan) -> Any:
        task, claim, request = self.task, self.claim, self.request
        self.has_ended = True
        record = success.record
        if owed := record.follow_up:
            owed.job_id, value = claim.number, task.backend.prepare_value(success.value)
            more = claim.rules.secrets or record.brief or record.keeps_place
            replacement = self.replacement if record.reason else None
            if record.reason == Reason.IGNORED:
                self._follow_up(owed).ignored()
            else:
                self._follow_up(owed).succeeded(value, record.result, replacement, has_more=more)
            if record.keeps_place:
                self.slot.succeeded(claim)
        elif success.for_backend:
            try:
                task.backend.mark_as_done(claim.job_id, success.value, request)
            except Exception as error:
                logger.warning("The result of job %r will be stored later: %r", claim.job_id, error)
                if record.result:
                    retry_while_down(partial(follow_ups.owe_result_of, claim.number, claim.token))
        if record.reason:
            raise Ignore(record.reason)
        self._leave_celery_nothing_to_send()
        request.ignore_result = True
        return success.value

    def _fail(self, error: BaseException) -> NoReturn:
        claim = self.claim
        self.slot.body_ended(succeeded=False)
        error.__traceback__ = own_frames(error)  # Celery formats and pickles each frame
        if isinstance(error, Retry) and self.retries.asked:
            result = self.retries.own_retry(error)
            self.further = self.retries.further(job_retries=True)
        else:
            result = judge(self.task, claim.rules, claim.attempts, error)
            # A job that runs again as it was will come to the same retries again.
            self.further = self.retries.further(job_retries=False) if result.wait is None else []
        if result.wait is None:
            ending = (self.task.app, claim, result, self.further)
            job = retry_while_down(partial(store_result, *ending, keep_claim=True))
            self._give_up(job, error, result.failure)
        if retry_while_down(partial(attempts.state_under, claim)) != State.RUNNING:
            self._stand_down()
        self.result = result
        self._leave_celery_nothing_to_send()
        cause = error.exc if isinstance(error, Retry) else error
        raise Retry(exc=cause, when=round(result.wait, 3)) from error

    def close(self) -> None:
        """After Celery's tracer."""
        if self.result:
            ending = (self.task.app, self.claim, self.result, self.further)
            retry_while_down(partial(store_result_and_dispatch, *ending))
        # The two refer to each other, which would keep the arguments until a collection.
        vars(self).pop("request", None)

    def _give_up(self, job: Job | None, error: BaseException, failure: Failure) -> NoReturn:
        if job is None or job.state != State.GAVE_UP:
            dispatch_next(self.task.app, job)
            raise Ignore(_NOT_OURS)
        if job.kinds:
            dispatch_next(self.task.app, job)
        rejection = error if isinstance(error, Reject) else None  # what Celery's get() raises
        if isinstance(error, Retry | Reject | MemoryError):  # Celery would act on these
            cause, error = error, GiveUp(failure.error)
            error.__cause__ = cause
        self._follow_up(job.follow_up).gave_up(job, rejection or error, failure.traceback)
        self.has_ended = True
        self._leave_celery_nothing_to_send()
        self.request.ignore_result = True
        # Celery may store the failure once more, and the hook or an errback may have taken the id.
        if job.revision:
            self.request.id = retry_while_down(partial(column_of, job.number, "id")) or job.id
        raise error

    def _stand_down(self) -> NoReturn:
        stand_down(self.task.app, self.claim)
        raise Ignore(_NOT_OURS) from None

    def _follow_up(self, owed: FollowUp) -> FollowUpRun:
        return FollowUpRun(self.task.app, self.task, self.request, owed, self.claim.revision)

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

    def prepare_replacement(self, signature: Any) -> Any:
        seed = seed_of(self.claim.job_id, self.claim.revision)
        return prepare_replacement(self.task, self.claim, seed, signature)

    def replace(self, signature: Any) -> NoReturn:
        """A reliable replacement commits with this job's end, and any other is sent after that."""
        claim = self.claim
        mark_heir(signature, claim.job_id, [heir_mark(claim.job_id, claim.revision)])
        self.replacement = signature
        raise Ignore("Replaced by new task")
