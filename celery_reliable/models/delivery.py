from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import ExactCharField, SparseIndex
from .base import MAX_NAME, LedgerModel, digest_field
from .choices import Phase


class Delivery(LedgerModel):
    """Work that a message brings to a worker, which claims it under a lease."""

    queue = ExactCharField(max_length=MAX_NAME, db_default="")
    priority = models.SmallIntegerField(db_default=0)
    phase = models.SmallIntegerField(choices=Phase, db_default=Phase.WAITING.value)
    wake_at = InstantField(null=True, db_default=Now())
    #: Messages published since a worker or a gate last took it.
    sends = models.IntegerField(db_default=0)
    #: Of the latest claim.
    token = digest_field()
    started_at = InstantField(null=True)

    class Meta(LedgerModel.Meta):
        abstract = True

    @property
    def lease(self) -> float:
        """Of the claim that it is under."""
        return round(float((self.wake_at - self.started_at).total_seconds()), 3)


def in_phase(*phases: Phase) -> models.Q:
    """For a constraint. Django cannot read a SQLite table back that has ``IN (1, 2)`` in one."""
    return models.Q(*(("phase", phase.value) for phase in phases), _connector=models.Q.OR)


def delivery_indexes(prefix: str) -> tuple[models.Index, ...]:
    return (
        # What is due, expired leases, purging, and counts by state.
        models.Index(fields=["phase", "wake_at"], name=f"{prefix}_by_wake"),
        # The search for lost messages.
        SparseIndex(
            fields=["phase", "queue", "priority", "wake_at"],
            name=f"{prefix}_by_route",
            where=models.Q(phase=Phase.SENT.value),
        ),
    )
