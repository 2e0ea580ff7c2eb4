"""What a body raises to steer its job, and what the package raises in callers."""

from .policy.durations import Duration, to_seconds


class GiveUp(Exception):
    """Raise from a body to end the job now, with no further attempts. Its hook runs."""


class _Wait(Exception):
    def __init__(self, duration: Duration, reason: str = "") -> None:
        self.seconds = to_seconds(duration)
        self.reason = reason
        super().__init__(self.seconds, reason)

    def __str__(self) -> str:
        return self.reason or f"again in {self.seconds:g} s"


class RetryAfter(_Wait):
    """Raise from a body to fail this attempt and choose the wait before the next.

    `RetryAfter("30s", "why")` uses an attempt, so the last one gives up.
    """


class Snooze(_Wait):
    """Raise from a body to run again later without using an attempt.

    `Snooze("5m", "why")` is no failure, and a job may snooze for ever.
    """


class IdempotencyConflict(Exception):
    """A literal idempotency key or a task id came back with other arguments."""

    def __init__(self, message: str, job_id: str = "") -> None:
        super().__init__(message)
        self.job_id = job_id
        """The job that holds the key."""


class MessageTooLarge(ValueError):
    """A call is larger than ``CELERY_RELIABLE_MAX_MESSAGE_BYTES``."""
