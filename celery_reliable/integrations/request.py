"""Celery's request in a worker's main process."""

from typing import Any

from celery import signals
from celery.utils.functional import maybe_list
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

    def has_revoked_stamp(self) -> bool:
        """Celery's ``revoked()`` does not tell this from a revoked id."""
        return any(
            value in maybe_list(state.revoked_stamps.get(name, []))
            for name, stamp in (self.stamps or {}).items()
            for value in maybe_list(stamp) or ()
        )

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


def is_waiting_for_pool(consumer: Any, requests: list[WorkerRequest]) -> list[bool]:
    """For each, whether Celery still means to run it. It forgets them with their connection."""
    # Other threads change these collections, so each is copied in one step.
    buckets = list(consumer.task_buckets.values())
    limited = {id(item[0]) for bucket in buckets if bucket for item in list(bucket.contents)}
    return [each in state.reserved_requests or id(each) in limited for each in requests]
