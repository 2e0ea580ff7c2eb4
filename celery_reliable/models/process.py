from django.db import models

from ..db.clock import InstantField
from ..db.columns import ExactCharField
from .base import MAX_ID, MAX_NAME, LedgerModel


class Lease(LedgerModel):
    """A worker's word that it still has a message, running or waiting for a free slot.

    It is not a column of the job, because renewing would then wait for the job's lock, and
    would fail every long `AtomicTask` under REPEATABLE READ.
    """

    token = models.CharField(primary_key=True, max_length=32)
    #: Set while the message waits, so that it is not taken for lost.
    job_id = ExactCharField(max_length=MAX_ID, null=True, db_index=True)
    until = InstantField()

    def __str__(self) -> str:
        return self.token


class Opening(LedgerModel):
    """A message that workers have begun to read `count` times, and never come to the end of."""

    #: Of its task id. It may have no job yet.
    digest = models.CharField(primary_key=True, max_length=32)
    count = models.SmallIntegerField(db_default=0)

    def __str__(self) -> str:
        return self.digest


class Process(LedgerModel):
    """A sweeper or a beat, and when it was last seen."""

    SWEEPER = "sweeper"
    BEAT = "beat"

    id = models.CharField(primary_key=True, max_length=32)
    kind = models.CharField(max_length=7)
    name = ExactCharField(max_length=MAX_NAME)
    seen_at = InstantField()
    gone = models.BooleanField(default=False)
    #: A worker's running jobs, or the digests of the schedules that a beat's code declares.
    holding = models.JSONField(default=list)
    #: What it says of itself, for people: see `ledger.processes.About`.
    about = models.JSONField(null=True)
    started_at = InstantField(null=True)
    #: Set if it said that it was leaving.
    stopped_at = InstantField(null=True)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Tally(LedgerModel):
    """A number that outlives purging, for metrics and figures."""

    name = models.CharField(primary_key=True, max_length=32)
    count = models.BigIntegerField(default=0)

    def __str__(self) -> str:
        return self.name
