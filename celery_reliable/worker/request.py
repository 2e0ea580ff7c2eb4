"""Celery's request in the main process. Where Celery would store an outcome, the row decides."""

import logging
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import Terminated
from celery.worker import state

from ..broker.message import MARK
from ..integrations import pools
from ..integrations.request import RequestWithoutResults
from ..integrations.shutdown import mark_cold_shutdown

logger = logging.getLogger("celery_reliable")


class ReliableRequest(RequestWithoutResults):
    runtime: Any
    acknowledged: bool

    def __init__(self, message: Any, *args: Any, **options: Any) -> None:
        self.mark = message.headers[MARK]
        #: Of threads that race to acknowledge it, the one that gets in here first does.
        self.releasers: dict[int, object] = {}
        if self.mark.get("follow_up"):
            options.update(body=([], {}, {}), decoded=True)
        super().__init__(message, *args, **options)
        self.holding = self.runtime.hold(self, self.mark)

    def release_message(self) -> None:
        """Acknowledge it once, and without Celery's flag, which a cold shutdown goes by."""
        if self.releasers.setdefault(0, mine := object()) is mine:
            self.on_ack(logger, self.connection_errors)

    def acknowledge(self) -> None:
        if not self.acknowledged:
            self.release_message()
            self.acknowledged = True

    def reject(self, requeue: bool = False) -> None:
        if not self.releasers:
            super().reject(requeue)

    def cancel(self, pool: Any, *args: Any, **options: Any) -> None:
        """On a pool that cannot stop it, Celery would raise, and on the solo pool into the body."""
        if pools.is_gevent(pool):
            mark_cold_shutdown()
        if pools.is_prefork(pool) or pools.is_gevent(pool):
            super().cancel(pool, *args, **options)

    def maybe_expire(self) -> bool:
        return False

    def revoked(self) -> bool:
        if self.mark.get("follow_up") or self.mark.get("retried"):
            return False  # a revoke that still applies has reached the row
        if self.mark.get("reused") and not self.has_revoked_stamp():
            return False
        return bool(super().revoked())

    def record_revoke(self) -> None:
        self.runtime.revoke([self.id], self.holding.claim_request.revision)

    def record_cancellation(self) -> None:
        self._abandon(Terminated("its worker stopped"))

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> None:
        if not return_ok:  # the attempt did not get to say how it ended
            error = exc_info.exception
            self.acknowledge()
            self._abandon(error.exc if isinstance(error, ExceptionWithTraceback) else error)
            return
        super().on_failure(exc_info, send_failed_event, return_ok)
        self.runtime.attempt_failed(exc_info)

    def _abandon(self, error: BaseException) -> None:
        self.runtime.abandon(self.holding, error, told_to_stop=self.was_cancelled)
        state.task_ready(self)
