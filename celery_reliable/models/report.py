from typing import NamedTuple

from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField
from .base import LedgerModel


class Progress(NamedTuple):
    done: float
    total: float | None
    note: str


class Report(LedgerModel):
    """What a body has last said of itself.

    Not on the job's row, where a change would fail an `AtomicTask` under REPEATABLE READ.
    """

    job = models.OneToOneField(
        "Job",
        models.CASCADE,
        primary_key=True,
        related_name="report",
        db_constraint=False,
        db_column="job",
    )
    job_id: int
    done = models.FloatField(null=True)
    total = models.FloatField(null=True)
    note = AnyTextField(db_default="")
    #: These two are from ``update_state``, where there is no result backend.
    state = AnyTextField(db_default="")
    stored_meta = models.BinaryField(null=True)
    #: The token of a claim that has said its last, which no write that comes late may undo.
    closed_by = models.CharField(max_length=32, db_default="")
    reported_at = InstantField(db_default=Now())

    def __str__(self) -> str:
        return f"report of job {self.job_id}"

    @property
    def progress(self) -> Progress | None:
        if self.done is None:
            return None
        return Progress(
            _plain(self.done), None if self.total is None else _plain(self.total), self.note
        )


def _plain(number: float) -> float:
    return int(number) if float(number).is_integer() else number
