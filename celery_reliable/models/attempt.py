from django.db import models

from ..db.clock import InstantField
from ..db.columns import AnyTextField, ExactCharField, SparseIndex
from ..policy.errors import MAX_CLASS, MAX_PLACE
from .base import MAX_NAME, LedgerModel
from .choices import Outcome


class Attempt(LedgerModel):
    """An attempt that did not end its job in success. That one is on the job's own row."""

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey("Job", models.CASCADE, "+", db_constraint=False, db_column="job")
    job_id: int
    task = ExactCharField(max_length=MAX_NAME)
    number = models.IntegerField()
    worker = ExactCharField(max_length=MAX_NAME)
    started_at = InstantField(null=True)
    finished_at = InstantField(null=True)
    outcome = models.CharField(max_length=11, choices=Outcome)
    error = AnyTextField(default="")
    traceback = AnyTextField(default="")
    #: Set if it failed. With `task`, these two make its group of errors.
    error_class = ExactCharField(max_length=MAX_CLASS, null=True)
    place = ExactCharField(max_length=MAX_PLACE, null=True)

    class Meta(LedgerModel.Meta):
        indexes = (
            models.Index(fields=["finished_at"], name="reliable_attempt_by_end"),
            # So that errors are grouped without reading rows, which have tracebacks.
            SparseIndex(
                fields=["finished_at", "task", "error_class", "place", "job", "id"],
                name="reliable_attempt_failures",
                where=models.Q(error_class__isnull=False),
            ),
        )

    def __str__(self) -> str:
        return f"attempt {self.number}: {self.outcome}"

    @property
    def duration(self) -> float | None:
        if self.started_at and self.finished_at:
            return float((self.finished_at - self.started_at).total_seconds())
        return None
