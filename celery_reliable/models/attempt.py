from django.db import models

from ..db.clock import InstantField
from ..db.columns import AnyTextField, ExactCharField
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

    class Meta(LedgerModel.Meta):
        indexes = (models.Index(fields=["finished_at"], name="reliable_attempt_by_end"),)

    def __str__(self) -> str:
        return f"attempt {self.number}: {self.outcome}"

    @property
    def duration(self) -> float | None:
        if self.started_at and self.finished_at:
            return float((self.finished_at - self.started_at).total_seconds())
        return None
