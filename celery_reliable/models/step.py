from typing import Any

from django.db import models

from ..db.clock import InstantField, Now
from ..db.columns import AnyTextField
from ..integrations.state import get_current_app
from ..integrations.values import load_value
from .base import LedgerModel
from .choices import StepKind


class Step(LedgerModel):
    """What a body has recorded, so that a later attempt passes over it."""

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey(
        "Job", models.CASCADE, "steps", db_constraint=False, db_column="job", db_index=False
    )
    job_id: int
    #: Of its kind and its whole name.
    digest = models.CharField(max_length=32)
    kind = models.CharField(max_length=10, choices=StepKind)
    #: As people are shown it: without secrets.
    name = AnyTextField()
    #: Of the loops' items during which it was made, if any.
    item = models.CharField(max_length=32, db_default="")
    #: A step's value, a loop's place, a checkpoint, or the payload that has ended a wait.
    stored_value = models.BinaryField(null=True)
    #: When a sleep ends, or a wait times out.
    until = InstantField(null=True)
    #: Not yet: a loop that has items left, a checkpoint, a sleep, or a wait that goes on.
    is_done = models.BooleanField(db_default=False)
    #: Of the claim that last wrote it.
    token = models.CharField(max_length=32)
    #: With that write, the job got further than it was when the claim was made.
    is_progress = models.BooleanField(db_default=False)
    recorded_at = InstantField(db_default=Now())

    class Meta(LedgerModel.Meta):
        constraints = (
            models.UniqueConstraint(fields=["job", "digest"], name="reliable_step_once"),
        )

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip()

    @property
    def value(self) -> Any:
        return load_value(get_current_app(), self.stored_value)

    @property
    def has_timed_out(self) -> bool:
        return self.kind == StepKind.WAIT and self.is_done and self.stored_value is None


class SentEvent(LedgerModel):
    """The first event of a name."""

    #: Of its whole name and its tenant. It is also the gate at which jobs wait for it.
    id = models.CharField(max_length=32, primary_key=True)
    name = AnyTextField()
    stored_payload = models.BinaryField()
    sent_at = InstantField(db_default=Now())

    class Meta(LedgerModel.Meta):
        indexes = (models.Index(fields=["sent_at"], name="reliable_event_by_time"),)

    def __str__(self) -> str:
        return self.name
