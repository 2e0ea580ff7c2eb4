from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField
from .base import LedgerModel


class Inbox(LedgerModel):
    """A call that was written in SQL, until a sweeper has made a job of it.

    Every column takes anything, so that a bad call cannot fail the transaction that writes it.
    """

    id = models.BigAutoField(primary_key=True)
    task = AnyTextField(null=True)
    #: A JSON array.
    args = AnyTextField(null=True)
    #: A JSON object.
    kwargs = AnyTextField(null=True)
    #: The scope of the call's keys and tags.
    tenant = AnyTextField(null=True)
    inserted_at = InstantField(db_default=Now())

    class Meta(LedgerModel.Meta):
        verbose_name = "inbox row"

    def __str__(self) -> str:
        return f"inbox row {self.pk}"
