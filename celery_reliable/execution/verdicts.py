"""What an error from a body means for its job."""

from dataclasses import replace

from celery.exceptions import Reject, Retry

from ..calls.errors import describe
from ..exceptions import GiveUp, RetryAfter, Snooze
from ..integrations.protocols import Task
from ..ledger.attempts import AttemptResult
from ..models import Outcome, Reason
from ..policy.rules import Rules
from ..policy.text import Failure

_REQUEUE_WAIT = 1.0
_FINAL = "reliable_final"


def mark_final(error: BaseException, reason: Reason) -> None:
    """No further attempt follows this error, whatever `retry_on` says."""
    vars(error)[_FINAL] = reason.value


def steers(task: Task, error: BaseException | None) -> bool:
    """Whether `error` decides for itself, so that ``autoretry_for`` must let it pass."""
    return isinstance(error, (GiveUp, RetryAfter, Snooze, *task.reliable.give_up_on))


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
    if final := vars(error).pop(_FINAL, None):
        return end(Reason(final), blame=final == Reason.EXHAUSTED)
    wait = rules.wait_after_failure(attempts)
    if isinstance(error, RetryAfter):
        wait = None if wait is None else error.seconds
    elif not isinstance(error, Retry):
        options = task.reliable
        if isinstance(error, options.give_up_on) or not isinstance(error, options.retry_on):
            return end(Reason.NOT_RETRYABLE)
    return AttemptResult(Outcome.FAILED, failure, wait, counts_against_breaker=True)
