"""``self.retry()``."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from celery.exceptions import MaxRetriesExceededError, Reject

from ..exceptions import GiveUp
from ..ledger.claims import Claim
from ..ledger.enqueue import KEY_SHOWN
from ..models import Reason
from ..policy.keys import digest
from ..policy.text import storable
from .calls import Call, moment
from .verdicts import mark_final, steers


def call_retry(task: Any, celery_retry: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Celery's own ``retry``, whose limit is final."""
    cause = options["exc"]
    if cause is not None and steers(task, cause):
        raise cause
    try:
        return celery_retry(**options)
    except Reject as error:  # how Celery reports that the new arguments cannot be sent
        if isinstance(error.reason, Exception):
            mark_final(error.reason, Reason.NOT_RETRYABLE)
            raise error.reason from None
        raise
    except Exception as error:
        if isinstance(error, MaxRetriesExceededError) and error is not cause:
            error.args = (f"Can't retry {task.name}",)  # Celery's text ignores argsrepr
        if error is cause or isinstance(error, MaxRetriesExceededError):
            mark_final(error, Reason.EXHAUSTED)
        raise


def has_new_arguments(options: dict[str, Any]) -> bool:
    return options["args"] is not None or options["kwargs"] is not None


def require_same_ordering_key(claim: Claim, call: Call) -> None:
    """The job keeps its own turn, so it would run beside the other key's jobs."""
    key = call.job.ordering_key
    if key is not None and claim.line not in (None, digest(key)):
        raise GiveUp(
            f"self.retry() cannot move a job to the ordering key {key!r}. "
            "Use self.replace(), or enqueue a new job."
        )


def revised_columns(task: Any, claim: Claim, call: Call, options: dict[str, Any]) -> dict[str, Any]:
    """What the call that ``retry`` built changes in the job's row."""
    job, rules = call.job, claim.rules
    revised: dict[str, Any] = {"message": job.message, "queue": job.queue, "priority": job.priority}
    if rules.breaker and has_new_arguments(options):
        key = job.breaker_key
        revised["breaker"] = None if key is None else digest(key)
        revised["breaker_key"] = storable(key or "", KEY_SHOWN)
    if claim.attempts >= rules.backoff.attempts:  # Celery's limit allows more
        revised["policy"] = replace(rules, celery_retries=True).stored
    if "expires" in options:
        expires = call.message.headers["expires"]
        revised["expires_at"] = expires and moment(task.app, expires)
    return revised
