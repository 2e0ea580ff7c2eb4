from django.db import models

from ..db.clock import InstantField
from ..db.columns import AnyTextField, ComputedField, ExactCharField, SparseIndex
from .base import MAX_ID, LedgerModel, digest_field
from .choices import Kind

#: As `Key.job`: the row is there only for its mark.
NO_JOB = -1


class Key(LedgerModel):
    """One key of one job, and the job's place at that key's gate."""

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey("Job", models.CASCADE, "keys", db_constraint=False, db_column="job")
    job_id: int
    kind = models.SmallIntegerField(choices=Kind)
    #: As people are shown it: shortened, and without secrets.
    text = AnyTextField(db_default="")
    #: Of the whole text, for searches.
    digest = digest_field()
    #: The same for all jobs that meet at one gate.
    gate = models.CharField(max_length=32)
    #: Its place in the gate's queue, while it is in that.
    position = models.BigIntegerField(null=True)
    #: `gate` while it has a position. MySQL would read a gate's whole history to find its queue.
    queued_gate = ComputedField(
        expression=models.Case(models.When(position__isnull=False, then="gate")),
        output_field=models.CharField(max_length=32),
        db_persist=True,
    )
    #: What it has to itself. The unique index settles every race.
    held = digest_field()
    #: When its hold lapses, once its job has succeeded, or its job's wait for an event does.
    held_until = InstantField(null=True)
    #: When this gate began to hold the job. One from before the job was last due is stale.
    waiting_since = InstantField(null=True)
    #: When to look at its gate for jobs that may go on.
    look_at = InstantField(null=True)
    #: Of `Kind.LIMITS`, as JSON: each `Term` of the call.
    terms = AnyTextField(db_default="")

    class Meta(LedgerModel.Meta):
        indexes = (
            SparseIndex(fields=["held"], name="reliable_key_held", unique=True),
            SparseIndex(fields=["queued_gate", "position", "job"], name="reliable_key_queue"),
            SparseIndex(fields=["look_at"], name="reliable_key_look"),
            SparseIndex(fields=["digest"], name="reliable_key_digest"),
        )
        constraints = (
            models.CheckConstraint(
                name="reliable_key_position",
                condition=models.Q(position__isnull=True) | models.Q(position__gte=0),
            ),
        )

    def __str__(self) -> str:
        return self.text

    @property
    def original(self) -> int:
        """Of `Kind.ORIGINAL`, whose gate is a job: the number of that job."""
        return int(self.gate)


class FormerId(LedgerModel):
    """The id that a job had, until its replacement or a later call took it."""

    job = models.OneToOneField(
        "Job",
        models.CASCADE,
        primary_key=True,
        related_name="former",
        db_constraint=False,
        db_column="job",
    )
    job_id: int
    task_id = ExactCharField(max_length=MAX_ID, db_index=True)
    #: The number of the job that replaced it.
    replacement = models.BigIntegerField(null=True)

    def __str__(self) -> str:
        return self.task_id
