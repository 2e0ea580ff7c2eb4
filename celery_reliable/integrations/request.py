"""Celery's request in a worker's main process."""

from typing import Any, cast

from celery import signals
from celery.worker import request as celery_request
from celery.worker import state

from .protocols import WorkerRequest


class RequestWithoutResults(celery_request.Request):  # type: ignore[misc]
    """Where Celery would store a revoke or a cancellation as the result, a subclass records it."""

    def record_revoke(self) -> None:
        raise NotImplementedError

    def record_cancellation(self) -> None:
        raise NotImplementedError

    @property
    def was_cancelled(self) -> bool:
        return bool(self._already_cancelled)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        state.task_ready(self)
        self.acknowledge()
        self._already_revoked = True
        self.record_revoke()
        details = {"terminated": terminated, "signum": signum, "expired": expired}
        self.send_event("task-revoked", **details)
        signals.task_revoked.send(self.task, request=self._context, **details)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        self._already_cancelled = True
        self.send_event("task-cancelled")
        self.record_cancellation()


def is_in_prefork_pool(request: WorkerRequest) -> bool:
    """A child may be running it unheard: the main process is deaf while the broker is away."""
    reference = cast(Any, request)._apply_result
    job = reference and reference()
    return hasattr(job, "_cache") and job._job in job._cache and not job.ready()
