from datetime import datetime

from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField, ExactCharField, SparseIndex
from ..policy.keys import held_key
from ..policy.rules import Rules, load_rules
from .base import LedgerModel

MAX_ID = 512
MAX_NAME = 255


class State(models.TextChoices):
    PENDING = "pending", "pending"
    RUNNING = "running", "running"
    SUCCEEDED = "succeeded", "succeeded"
    GAVE_UP = "gave_up", "gave up"
    CANCELLED = "cancelled", "cancelled"


class Phase(models.IntegerChoices):
    """What the ledger does next with a row, and so what its `wake_at` means."""

    WAITING = 1  # publish it at wake_at
    SENT = 2  # its message was published at wake_at
    RUNNING = 3  # the body runs; the first lease ends at wake_at
    FOLLOWING_UP = 4  # the result, continuation or hook runs; likewise
    BEHIND = 5  # another job has its ordering key
    HELD = 6  # its breaker is open; give up at wake_at
    # Nothing is left to do, since wake_at:
    SUCCEEDED = 7
    GAVE_UP = 8
    CANCELLED = 9
    FORWARDED = 10  # a plain task's message was published


class Reason(models.TextChoices):
    """Why a job ended, where its state does not say it all."""

    EXHAUSTED = "exhausted", "its attempts were spent"
    CRASHED = "crashed", "its last attempt crashed"
    NOT_RETRYABLE = "not_retryable", "its error is not one to retry"
    REQUESTED = "requested", "its body gave up"
    BREAKER_OPEN = "breaker_open", "its breaker stayed open"
    UNKNOWN_TASK = "unknown_task", "no worker knew it"
    UNDELIVERABLE = "undeliverable", "the broker refused its message"
    CORRUPT = "corrupt", "its row is corrupt"
    BAD_CALL = "bad_call", "its call could not be made"
    OPERATOR = "operator", "an operator cancelled it"
    REVOKED = "revoked", "it was revoked"
    EXPIRED = "expired", "it expired"
    IGNORED = "ignored", "its body raised Ignore"
    REPLACED = "replaced", "it was replaced by another task"
    DUPLICATE = "duplicate", "it took the outcome of the job that holds its key"
    SENT = "sent", "its message was published, and no worker took it as a job"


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
    HANDED_BACK = "handed_back"
    CANCELLED = "cancelled"


#: Jobs that have ended and still have something to do.
OWING = models.Q(state__in=["succeeded", "gave_up", "cancelled"], phase__lt=Phase.SUCCEEDED.value)


def _digest() -> "models.CharField[str | None, str | None]":
    return models.CharField(max_length=32, null=True)


class Job(LedgerModel):
    """One call of a task. Raw inserts rely on the `db_default` of each column."""

    id = ExactCharField(primary_key=True, max_length=MAX_ID)
    task = ExactCharField(max_length=MAX_NAME)
    queue = ExactCharField(max_length=MAX_NAME, db_default="")
    priority = models.SmallIntegerField(db_default=0)
    message = models.BinaryField()
    #: Goes up when the message changes, so that older copies on the broker claim nothing.
    #: It starts at random if an earlier job may have had this id.
    revision = models.IntegerField(db_default=0)
    #: An operator has retried it, so workers that remember a revoke of its id must ignore that.
    retried = models.BooleanField(db_default=False)
    policy = AnyTextField()

    state = models.CharField(max_length=9, choices=State, db_default=State.PENDING.value)
    phase = models.SmallIntegerField(choices=Phase, db_default=Phase.WAITING.value)
    attempts = models.IntegerField(db_default=0)
    crashes = models.IntegerField(db_default=0)
    #: Messages published since the last claim.
    sends = models.IntegerField(db_default=0)

    enqueued_at = InstantField(db_default=Now())
    due_at = InstantField(db_default=Now())
    wake_at = InstantField(db_default=Now())
    started_at = InstantField(null=True)
    finished_at = InstantField(null=True)
    expires_at = InstantField(null=True)
    #: Since when a breaker has held it, or no worker has known it.
    held_since = InstantField(null=True)

    token = _digest()
    lease = models.FloatField(db_default=0)
    worker = ExactCharField(max_length=MAX_NAME, db_default="")

    reason = models.CharField(max_length=16, choices=Reason, db_default="")
    error = AnyTextField(db_default="")
    #: The return value or exception, kept if anything may need it after a crash.
    result = models.BinaryField(null=True)
    #: The result backend and the canvas have yet to be told.
    continuation_owed = models.BooleanField(db_default=False)
    hook = models.CharField(max_length=6, choices=Hook, db_default="")
    follow_ups = models.IntegerField(db_default=0)
    follow_up_error = AnyTextField(db_default="")

    idempotency_key = AnyTextField(db_default="")
    key_digest = _digest()
    #: Set while this job holds its key; the unique index settles every race.
    held_key = _digest()
    held_until = InstantField(null=True)
    arguments_digest = _digest()
    #: The job that now has this one's id, or the job whose outcome stands for this one's.
    duplicate_of = ExactCharField(max_length=MAX_ID, null=True)

    ordering_key = AnyTextField(db_default="")
    line = _digest()
    #: Orders jobs that were enqueued at the same instant.
    position = models.BigIntegerField(db_default=0)
    #: Equals `line` on the one job of the line that may run.
    turn = _digest()
    #: Equals `line` from that job's end until the turn has been passed on.
    turn_over = _digest()

    breaker_key = AnyTextField(db_default="")
    breaker = _digest()

    schedule = models.ForeignKey(
        "Schedule", models.DO_NOTHING, "jobs", null=True, db_constraint=False, db_index=False
    )
    schedule_id: int | None
    scheduled_for = InstantField(null=True)

    #: The database's time when the ledger read this row.
    now: datetime

    class Meta(LedgerModel.Meta):
        default_permissions = ("view", "delete")
        permissions = (
            ("view_job_data", "Can view arguments, results and errors"),
            ("retry_job", "Can retry job"),
            ("run_job", "Can run job now"),
            ("cancel_job", "Can cancel job"),
        )
        indexes = (
            # What is due, expired leases, purging, and counts by state.
            models.Index(fields=["phase", "wake_at"], name="reliable_job_wake"),
            # The search for lost messages.
            SparseIndex(
                fields=["phase", "queue", "priority", "wake_at"],
                name="reliable_job_sent",
                where=models.Q(phase=Phase.SENT.value),
            ),
            SparseIndex(fields=["expires_at"], name="reliable_job_expires"),
            SparseIndex(fields=["held_key"], name="reliable_job_held_key", unique=True),
            SparseIndex(fields=["duplicate_of"], name="reliable_job_duplicate_of"),
            SparseIndex(fields=["turn"], name="reliable_job_turn", unique=True),
            SparseIndex(fields=["turn_over"], name="reliable_job_turn_over"),
            SparseIndex(
                fields=["line", "state", "enqueued_at", "position"], name="reliable_job_line"
            ),
            SparseIndex(fields=["breaker", "phase", "due_at"], name="reliable_job_breaker"),
            SparseIndex(fields=["schedule", "phase"], name="reliable_job_schedule"),
            # Operators' lists and searches.
            SparseIndex(fields=["key_digest"], name="reliable_job_key"),
            SparseIndex(fields=["held_since"], name="reliable_job_held_since"),
            SparseIndex(fields=["state", "phase"], name="reliable_job_owing", where=OWING),
            models.Index(fields=["queue", "enqueued_at"], name="reliable_job_queue"),
            models.Index(fields=["enqueued_at"], name="reliable_job_enqueued"),
            models.Index(fields=["task", "enqueued_at"], name="reliable_job_task"),
        )

    def __str__(self) -> str:
        return f"{self.task}[{self.id}]"

    @property
    def rules(self) -> Rules:
        return load_rules(self.policy)

    @property
    def scoped_key(self) -> str | None:
        """The value of `held_key` while this job holds its key."""
        return self.key_digest and held_key(self.task, self.key_digest, self.rules.scope)

    @property
    def status(self) -> str:
        """The state as people are shown it: a plain task was only ever sent."""
        return "sent" if self.reason == Reason.SENT else self.state.replace("_", " ")

    @property
    def history(self) -> list["Attempt"]:
        """Every attempt, oldest first."""
        history = list(Attempt.objects.filter(job_id=self.id).order_by("id"))
        running = self.phase == Phase.RUNNING
        if self.started_at and (running or self.state == State.SUCCEEDED):
            history.append(
                Attempt(
                    job_id=self.id,
                    number=self.attempts,
                    worker=self.worker,
                    started_at=self.started_at,
                    finished_at=None if running else self.finished_at,
                    outcome=Outcome.RUNNING if running else Outcome.SUCCEEDED,
                )
            )
        return history


class Overview(Job):
    """Gives the overview page its place in the admin's menu."""

    class Meta(LedgerModel.Meta):
        proxy = True
        verbose_name_plural = "overview"


class Attempt(LedgerModel):
    """An attempt that did not end its job in success. That one is on the job's own row."""

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey(Job, models.CASCADE, "+", db_constraint=False)
    task = ExactCharField(max_length=MAX_NAME)
    number = models.IntegerField()
    worker = ExactCharField(max_length=MAX_NAME)
    started_at = InstantField(null=True)
    finished_at = InstantField(null=True)
    outcome = models.CharField(max_length=11, choices=Outcome)
    error = AnyTextField(default="")
    traceback = AnyTextField(default="")

    class Meta(LedgerModel.Meta):
        indexes = (models.Index(fields=["finished_at"], name="reliable_attempt_finished"),)

    def __str__(self) -> str:
        return f"attempt {self.number}: {self.outcome}"

    @property
    def duration(self) -> float | None:
        if self.started_at and self.finished_at:
            return float((self.finished_at - self.started_at).total_seconds())
        return None
