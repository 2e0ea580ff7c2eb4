from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField
from .base import LedgerModel


class BreakerState(LedgerModel):
    """One breaker key. A key that has never failed has no row."""

    id = models.CharField(primary_key=True, max_length=32)
    key = AnyTextField()
    failures = models.IntegerField(default=0)
    #: Set while it is open: when its cool-off ends.
    open_until = InstantField(null=True, db_index=True)
    #: The number of the one job that may run once it has cooled off.
    probe_job = models.BigIntegerField(null=True)
    changed_at = InstantField(db_default=Now(), db_index=True)

    class Meta(LedgerModel.Meta):
        verbose_name = "breaker"
        permissions = (("reset_breaker", "Can reset breaker"),)

    def __str__(self) -> str:
        return self.key
