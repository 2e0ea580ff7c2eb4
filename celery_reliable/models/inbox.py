from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField, ExactCharField, SparseIndex
from .base import MAX_NAME, LedgerModel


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

    #: Until then, one sweeper is building its call. That only saves the others the work.
    taken_until = InstantField(null=True)
    #: When a sweeper that does not know its task first left it for one that does.
    passed_at = InstantField(null=True)
    #: How often the project's code has met a database error while building its task's calls.
    failures = models.SmallIntegerField(db_default=0)
    #: Its task, once no sweeper has known that. The row then has a `placeholder`.
    waits_for = ExactCharField(max_length=MAX_NAME, db_default="")
    #: The number of the job that people see meanwhile, and can cancel.
    placeholder = models.BigIntegerField(null=True)

    class Meta(LedgerModel.Meta):
        verbose_name = "inbox row"
        indexes = (
            models.Index(fields=["waits_for", "id"], name="reliable_inbox_in_order"),
            SparseIndex(fields=["placeholder"], name="reliable_inbox_by_placeholder"),
        )

    def __str__(self) -> str:
        return f"inbox row {self.pk}"
