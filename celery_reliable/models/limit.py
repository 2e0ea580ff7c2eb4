from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField, SparseIndex
from ..policy import quotas
from ..policy.limits import Quota
from .base import LedgerModel


class Limit(LedgerModel):
    """One key of a `Concurrency`, or of one or more `Rate`. Places are given under its lock."""

    id = models.CharField(primary_key=True, max_length=32)
    #: As `Key.text` and `Key.digest`.
    text = AnyTextField()
    digest = models.CharField(max_length=32)
    #: JSON: the newest quotas from each source, and when they were given.
    given = AnyTextField(db_default="")
    #: JSON: at least so many places are free under each quota. They are counted when that is few.
    free = AnyTextField(db_default="")
    #: Until when its large quotas are not counted again.
    count_after = InstantField(null=True)
    #: False if no lane waits here.
    has_queue = models.BooleanField(db_default=False)
    #: When to look for lanes that may go on, if no end of a job would call for that.
    look_at = InstantField(null=True)
    used_at = InstantField(db_default=Now())

    class Meta(LedgerModel.Meta):
        indexes = (SparseIndex(fields=["look_at"], name="reliable_limit_look"),)

    def __str__(self) -> str:
        return self.text

    @property
    def quotas(self) -> tuple[Quota, ...]:
        return quotas.load_in_force(self.given)


class Place(LedgerModel):
    """A job's share of a limit, from when it is sent.

    It lasts until the attempt ends, or in a rate until one period after the attempt began.
    """

    id = models.BigAutoField(primary_key=True)
    #: The id of its `Limit`.
    gate = models.CharField(max_length=32)
    #: A number, and no foreign key: a start counts even if its job is deleted.
    job = models.BigIntegerField()
    #: The longest of its rate's periods, or 0 in a concurrency limit.
    period = models.FloatField()
    #: In a rate, once it is claimed: a time by which its body has begun.
    started_by = InstantField(null=True)

    class Meta(LedgerModel.Meta):
        indexes = (
            models.Index(fields=["gate", "started_by"], name="reliable_place_gate"),
            models.Index(fields=["job", "period"], name="reliable_place_job"),
            SparseIndex(
                fields=["period", "started_by"],
                name="reliable_place_age",
                where=models.Q(started_by__isnull=False),
            ),
        )

    def __str__(self) -> str:
        return f"job {self.job} in {self.gate}"


class Lane(LedgerModel):
    """The waiting jobs that have the same limits. They wait as one, at a limit that is full."""

    #: The `Key.gate` of its jobs.
    id = models.CharField(primary_key=True, max_length=32)
    #: The ids of its limits, with spaces between them.
    limits = AnyTextField()
    waits_at = models.CharField(max_length=32)
    #: The `Key.position` and the number of its first job, or of one that has left since.
    position = models.BigIntegerField()
    job = models.BigIntegerField()

    class Meta(LedgerModel.Meta):
        indexes = (
            models.Index(fields=["waits_at", "position", "job"], name="reliable_lane_queue"),
        )

    def __str__(self) -> str:
        return self.id


class DeclaredLimit(LedgerModel):
    """The fixed quotas of one source, as the latest deploy that changed them has them."""

    source = models.CharField(primary_key=True, max_length=32)
    #: JSON.
    quotas = AnyTextField()
    given_at = InstantField()
    #: The limits that had quotas from this source have been told.
    is_applied = models.BooleanField(db_default=False)

    def __str__(self) -> str:
        return self.source
