from django.db import models

from ..db.clock import InstantField
from ..db.columns import AnyTextField, ExactCharField
from .base import MAX_NAME, LedgerModel


class Summary(LedgerModel):
    """What ended in one period, of one task or on one queue. It outlives the jobs."""

    #: The digest of the next four.
    id = models.CharField(primary_key=True, max_length=32)
    #: "task" or "queue".
    kind = models.CharField(max_length=5)
    name = ExactCharField(max_length=MAX_NAME)
    starts_at = InstantField()
    seconds = models.IntegerField()
    #: As `ledger.figures.Figures` stores itself.
    figures = AnyTextField()

    class Meta(LedgerModel.Meta):
        indexes = (models.Index(fields=["seconds", "starts_at"], name="reliable_summary_period"),)

    def __str__(self) -> str:
        return f"{self.kind} {self.name} from {self.starts_at}"
