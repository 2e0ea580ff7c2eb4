from django.db import models

from ..db.columns import AnyTextField
from .base import LedgerModel


class Tag(LedgerModel):
    """One tag of one job."""

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey("Job", models.CASCADE, "tag_rows", db_constraint=False, db_column="job")
    job_id: int
    #: As people are shown it: without secrets.
    text = AnyTextField()
    #: Of the whole text.
    digest = models.CharField(max_length=32)
    #: Of the tenant in which the call was made, and empty outside any.
    scope = models.CharField(max_length=32)

    class Meta(LedgerModel.Meta):
        constraints = (
            models.UniqueConstraint(fields=["digest", "scope", "job"], name="reliable_tag_once"),
        )

    def __str__(self) -> str:
        return self.text
