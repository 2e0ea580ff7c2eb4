"""``apply()`` and ``task_always_eager``: the same attempts, with no ledger and no waits."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from celery.exceptions import Ignore, Reject, Retry
from django.db.transaction import atomic

from ..calls.bodies import Body
from ..calls.eager_throw import eager_throw
from ..calls.give_up_hook import run_hook
from ..conf import settings
from ..exceptions import RetryAfter
from ..integrations.protocols import Request, Task
from ..models import Outcome
from ..resuming.in_memory import records_in_memory
from ..resuming.job import CurrentJob
from ..resuming.records import Records
from .retrying import call_retry
from .verdicts import judge

logger = logging.getLogger("celery_reliable")

#: The header of a call whose rules are not its task's.
RULES = "reliable_rules"
#: Nothing changes between eager attempts, so a body that snoozes may well snooze for ever.
MAX_SNOOZES = 100
#: By id. Celery makes an eager ``self.retry()`` a new call, which knows nothing of the one before.
_retrying: "WeakValueDictionary[str, EagerAttempts]" = WeakValueDictionary()


class EagerAttempts:
    request_entered = False

    def __init__(self, task: Task, request: Request) -> None:
        self.task, self.request = task, request

    def run(self, body: Callable[[], Any]) -> Any:
        task, request = self.task, self.request
        snoozes, self.records = 0, self._resume()
        rules = (request.headers or {}).get(RULES) or task.reliable.rules
        while True:
            job = partial(CurrentJob, task, request.id, request.retries + 1, self.records)
            try:
                with (
                    Body(job),
                    atomic(settings().database) if task.runs_atomically else nullcontext(),
                ):
                    return body()
            except (Retry, Ignore):
                raise
            except Exception as error:
                result = judge(task, rules, request.retries + 1, error)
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

    def _resume(self) -> Records:
        request, before = self.request, _retrying.pop(self.request.id, None)
        if not (before and request.retries):
            return records_in_memory()
        request.retries = before.request.retries + 1
        return before.records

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

    def update_state(self, state: str | None, meta: Any) -> None:
        pass

    def retry(self, celery_retry: Callable[..., Any], options: dict[str, Any]) -> Any:
        try:
            return self._kept_by(call_retry(self.task, celery_retry, options))
        except Retry as retry:
            self._kept_by(retry)
            raise

    def _kept_by(self, retry: Any) -> Any:
        """For as long as Celery may act on it."""
        if isinstance(retry, Retry):
            _retrying[self.request.id] = retry.reliable_attempts = self
        return retry
