from django.db import models

from ..db.clock import InstantField
from ..db.columns import AnyTextField
from .base import LedgerModel
from .choices import Change


class Intervention(LedgerModel):
    """What an operator did to a job."""

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey("Job", models.CASCADE, "+", db_constraint=False, db_column="job")
    job_id: int
    change = models.CharField(max_length=14, choices=Change)
    #: A user's name in the admin or on the machine, if that is known.
    made_by = AnyTextField()
    made_at = InstantField()

    def __str__(self) -> str:
        return f"job {self.job_id} {Change(self.change).label}"
