from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField, ExactCharField, SparseIndex
from .base import MAX_NAME, LedgerModel, digest_field


class Pause(LedgerModel):
    """While it exists, no job of one task, one queue or one key starts."""

    #: The `Key.gate` of the jobs that it holds.
    id = models.CharField(primary_key=True, max_length=32)
    #: One of these three is set.
    task = ExactCharField(max_length=MAX_NAME, null=True)
    queue = ExactCharField(max_length=MAX_NAME, null=True)
    key = AnyTextField(null=True)
    #: Of the whole key, as `Key.digest`.
    digest = digest_field()
    reason = AnyTextField(db_default="")
    paused_by = AnyTextField(db_default="")
    paused_at = InstantField(db_default=Now())

    class Meta(LedgerModel.Meta):
        permissions = (("pause_jobs", "Can pause and resume jobs"),)
        indexes = (
            SparseIndex(fields=["task"], name="reliable_pause_task", unique=True),
            SparseIndex(fields=["queue"], name="reliable_pause_queue", unique=True),
            SparseIndex(fields=["digest"], name="reliable_pause_key", unique=True),
        )

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def kind(self) -> str:
        return "task" if self.task else "queue" if self.queue else "key"

    @property
    def name(self) -> str:
        return str(getattr(self, self.kind))
