"""``apply()`` and ``task_always_eager``: the same attempts, with no ledger and no waits."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from celery.exceptions import Ignore, Reject, Retry
from django.db.transaction import atomic

from ..calls.eager_throw import eager_throw
from ..calls.give_up_hook import run_hook
from ..conf import settings
from ..exceptions import RetryAfter
from ..integrations.protocols import Request, Task
from ..models import Outcome
from .retrying import call_retry
from .verdicts import judge

logger = logging.getLogger("celery_reliable")

#: Nothing changes between eager attempts, so a body that snoozes may well snooze for ever.
MAX_SNOOZES = 100


class EagerAttempts:
    request_entered = False

    def __init__(self, task: Task, request: Request) -> None:
        self.task, self.request = task, request

    def run(self, body: Callable[[], Any]) -> Any:
        task, request = self.task, self.request
        snoozes = 0
        while True:
            try:
                with atomic(settings().database) if task.runs_atomically else nullcontext():
                    return body()
            except (Retry, Ignore):
                raise
            except Exception as error:
                result = judge(task, task.reliable.rules, request.retries + 1, error)
                if result.outcome == Outcome.SNOOZED:
                    snoozes += 1
                    if snoozes > MAX_SNOOZES:
                        raise
                    request.delivery_info["redelivered"] = isinstance(error, Reject)
                elif result.wait is not None:
                    if self._propagates() and not isinstance(error, RetryAfter):
                        raise
                    request.retries += 1
                else:
                    self._run_hook(result.failure.error, result.reason)
                    raise

    def _propagates(self) -> bool:
        return bool(self.task.app.conf.task_eager_propagates) and eager_throw.get() is not False

    def _run_hook(self, error: str, reason: str) -> None:
        task, request = self.task, self.request
        if task.reliable.hook:
            try:
                run_hook(task, request, request.retries + 1, error, reason)
            except Exception:
                if self._propagates():
                    raise
                logger.exception("The give-up hook of %s raised", task.name)

    def retry(self, celery_retry: Callable[..., Any], options: dict[str, Any]) -> Any:
        return call_retry(self.task, celery_retry, options)
