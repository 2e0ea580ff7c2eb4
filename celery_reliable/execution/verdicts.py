"""What an error from a body means for its job."""

import sys
from dataclasses import replace

from celery.exceptions import Reject, Retry, TimeLimitExceeded, WorkerShutdown, WorkerTerminate

from ..calls.errors import FINAL, describe
from ..db.connections import is_shared
from ..exceptions import GiveUp, RetryAfter, Snooze
from ..integrations.protocols import Task
from ..integrations.worker import is_process_told_to_exit
from ..ledger.attempts import AttemptResult
from ..models import Outcome, Reason
from ..policy.rules import Rules
from ..policy.text import Failure

_REQUEUE_WAIT = 1.0
#: Begins the text of the error that stands in for a ``SystemExit`` and its like.
BODY_RAISED = "the body raised "


def steers(task: Task, error: BaseException | None) -> bool:
    """Whether `error` decides for itself, so that ``autoretry_for`` must let it pass."""
    own = (GiveUp, RetryAfter, Snooze, *task.reliable.give_up_on)
    return isinstance(error, own) or getattr(error, FINAL, None) == Reason.NOT_RETRYABLE


def as_error(error: BaseException) -> BaseException:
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
        ordinary = RuntimeError(f"{BODY_RAISED}{error!r}")
    ordinary.__cause__ = error
    return ordinary


def judge(task: Task, rules: Rules, attempts: int, error: BaseException) -> AttemptResult:
    failure = describe(error)

    def end(reason: Reason, *, blame: bool = False) -> AttemptResult:
        return AttemptResult(Outcome.FAILED, failure, None, reason, blame)

    if isinstance(error, Snooze):
        return AttemptResult(Outcome.SNOOZED, Failure(failure.error), error.seconds)
    if isinstance(error, Reject) and error.requeue:
        revised = {"stored_rules": replace(rules, requeued=True).stored}
        return AttemptResult(Outcome.SNOOZED, failure, _REQUEUE_WAIT, revised=revised)
    if isinstance(error, GiveUp | Reject):
        return end(Reason.REQUESTED)
    if final := vars(error).pop(FINAL, None):
        return end(Reason(final), blame=final == Reason.EXHAUSTED)
    wait = rules.wait_after_failure(attempts)
    if isinstance(error, RetryAfter):
        wait = None if wait is None else error.seconds
    elif not isinstance(error, Retry):
        options = task.reliable
        is_retried = isinstance(error, options.retry_on) and not rules.errors_are_final
        if isinstance(error, options.give_up_on) or not is_retried:
            return end(Reason.NOT_RETRYABLE)
    return AttemptResult(Outcome.FAILED, failure, wait, counts_against_breaker=True)
