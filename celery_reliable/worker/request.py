"""Celery's request in the main process. Where Celery would store an outcome, the row decides."""

import time
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import Terminated, TimeLimitExceeded
from celery.worker import state

from ..broker.message import MARK
from ..execution.tracing import claim_request_for
from ..integrations.request import RequestWithoutResults


class ReliableRequest(RequestWithoutResults):
    runtime: Any
    #: The runtime has taken over what is left to do.
    abandoned = False

    def __init__(self, message: Any, *args: Any, **options: Any) -> None:
        mark = message.headers[MARK]
        if mark.get("follow_up"):
            options.update(body=([], {}, {}), decoded=True)
        super().__init__(message, *args, **options)
        self.mark = self.request_dict[MARK] = mark | self.runtime.identity()
        self.claim_request = claim_request_for(self.task, self.id, self.mark)
        self.renewed_at = time.monotonic()
        self.runtime.holdings.add(self)

    def maybe_expire(self) -> bool:
        return False

    def revoked(self) -> bool:
        if self.mark.get("follow_up") or self.mark.get("retried"):
            return False  # a revoke that still applies has reached the row
        return bool(super().revoked())

    def record_revoke(self) -> None:
        self.runtime.revoke([self.id], self.claim_request.revision)

    def record_cancellation(self) -> None:
        self.abandon(Terminated("its worker stopped"))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)
        else:
            self.acknowledge()
            self.abandon(TimeLimitExceeded(timeout))

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> None:
        if not return_ok:  # the attempt did not get to say how it ended
            error = exc_info.exception
            self.acknowledge()
            self.abandon(error.exc if isinstance(error, ExceptionWithTraceback) else error)
            return
        super().on_failure(exc_info, send_failed_event, return_ok)
        self.runtime.attempt_failed(self, exc_info)

    def abandon(self, error: BaseException) -> None:
        if not self.abandoned:
            self.abandoned = True
            self.runtime.abandon(self, error)
            state.task_ready(self)
