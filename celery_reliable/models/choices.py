"""The values of the ledger's enumerated columns."""

from django.db import models


class State(models.TextChoices):
    PENDING = "pending", "pending"
    RUNNING = "running", "running"
    SUCCEEDED = "succeeded", "succeeded"
    GAVE_UP = "gave_up", "gave up"
    CANCELLED = "cancelled", "cancelled"
    SENT = "sent", "sent"  # a scheduled plain task, of which nothing more is known


class Phase(models.IntegerChoices):
    """Where a job is in `ledger.states`, and so what its `wake_at` is for."""

    WAITING = 1  # publish it at wake_at
    SENT = 2  # its message was published at wake_at
    RUNNING = 3  # its first lease ends at wake_at
    STOPPING = 4  # likewise, but it was cancelled, and its body has yet to end
    POSTPONED = 5  # no broker or worker would take its message; publish it again at wake_at
    HELD = 6  # a gate holds it; ask again at wake_at, if that is set
    # It has been in this phase since wake_at:
    SUCCEEDED = 7
    GAVE_UP = 8
    CANCELLED = 9
    FORWARDED = 10  # a plain task's message was published

    @property
    def state(self) -> State:
        return _STATES.get(self, State.PENDING)


_STATES = {
    Phase.RUNNING: State.RUNNING,
    Phase.STOPPING: State.CANCELLED,
    Phase.SUCCEEDED: State.SUCCEEDED,
    Phase.GAVE_UP: State.GAVE_UP,
    Phase.CANCELLED: State.CANCELLED,
    Phase.FORWARDED: State.SENT,
}


class Kind(models.IntegerChoices):
    """Of a key, and of its gate. Each is one bit."""

    ORIGINAL = 1  # a duplicate waits for the job whose outcome it takes
    ORDERING = 2
    IDEMPOTENCY = 4
    BREAKER = 8
    PAUSE = 16  # a pause holds the job, or has held it
    DEBOUNCE = 32
    CONCURRENCY = 64
    RATE = 128
    LIMITS = 256  # stands for all of a job's keys of those two kinds
    EVENT = 512  # the job waits for an event, or has waited for one


class Reason(models.TextChoices):
    """Why a job ended, where its state does not say it all."""

    EXHAUSTED = "exhausted", "its attempts were used up"
    CRASHED = "crashed", "its last attempt crashed"
    NOT_RETRYABLE = "not_retryable", "its error is not one to retry"
    REQUESTED = "requested", "its body gave up"
    BREAKER_OPEN = "breaker_open", "its breaker stayed open"
    UNKNOWN_TASK = "unknown_task", "no worker knew it"
    UNDELIVERABLE = "undeliverable", "the broker refused its message"
    CORRUPT = "corrupt", "its row is corrupt"
    UNREADABLE = "unreadable", "its message ended the workers that read it"
    BAD_CALL = "bad_call", "its call could not be made"
    OPERATOR = "operator", "an operator cancelled it"
    STOPPED = "stopped", "an operator stopped it"
    REVOKED = "revoked", "it was revoked"
    EXPIRED = "expired", "it expired"
    IGNORED = "ignored", "its body raised Ignore"
    REPLACED = "replaced", "it was replaced by another task"
    DUPLICATE = "duplicate", "it took the outcome of the job that holds its key"
    SENT = "sent", "its message was published, and no worker took it as a job"


class StepKind(models.TextChoices):
    STEP = "step", "step"
    LOOP = "loop", "loop"
    CHECKPOINT = "checkpoint", "checkpoint"
    SLEEP = "sleep", "sleep"
    WAIT = "wait", "wait"


class Hook(models.TextChoices):
    NONE = "", "none"
    OWED = "owed", "still to run"
    DONE = "done", "done"
    FAILED = "failed", "failed every time"


class Outcome(models.TextChoices):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CRASHED = "crashed"
    SNOOZED = "snoozed"
    SUSPENDED = "suspended"  # it sleeps, or waits for an event
    HANDED_BACK = "handed_back"
    CANCELLED = "cancelled"


class Change(models.TextChoices):
    """Of an `Intervention`."""

    RETRIED = "retried", "retried"
    RETRIED_AFRESH = "retried_afresh", "retried afresh"
    MADE_DUE = "made_due", "made due"
    CANCELLED = "cancelled", "cancelled"
    STOPPED = "stopped", "stopped"
