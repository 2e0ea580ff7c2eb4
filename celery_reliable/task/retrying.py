"""``self.retry()``."""

from collections.abc import Callable
from typing import Any

from celery.exceptions import MaxRetriesExceededError, Reject

from ..models import Reason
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
