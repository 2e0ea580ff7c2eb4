from django.db import models

from ..db.clock import InstantField
from ..db.columns import AnyTextField, SparseIndex
from .base import LedgerModel, digest_field
from .choices import State


class Chord(LedgerModel):
    """A chord of reliable tasks whose callback has not been sent.

    Its members write only their own rows, so none waits for another.
    """

    #: The digest of Celery's id for its header.
    id = models.CharField(primary_key=True, max_length=32)
    #: JSON: its members' digests, in the order and nesting in which the callback gets results.
    shape = AnyTextField()
    #: The member that found none left to wait for, and so sends the callback or fails it.
    closer = digest_field()
    #: When its callback was told that a member had failed.
    failed_at = InstantField(null=True)

    class Meta(LedgerModel.Meta):
        indexes = (SparseIndex(fields=["failed_at"], name="reliable_chord_failed"),)

    def __str__(self) -> str:
        return self.id


class Member(LedgerModel):
    """One result that a chord waits for."""

    id = models.BigAutoField(primary_key=True)
    chord = models.ForeignKey(Chord, models.CASCADE, "+", db_constraint=False, db_index=False)
    chord_id: str
    #: Of its chord's id, and of the task id under which its result comes.
    digest = models.CharField(max_length=32)
    state = models.CharField(max_length=9, choices=State, db_default=State.PENDING.value)
    #: Its return value, or what failed it.
    result = models.BinaryField(null=True)
    #: The number of the job whose failure it has. Retrying that job takes the failure back.
    failed_job = models.BigIntegerField(null=True)
    #: While it is pending: when it, or a step before it, raised ``Ignore``.
    ignored_at = InstantField(null=True)
    #: With `ignored_at`. JSON: the ids of the chords that wait for its chord.
    outer_chords = AnyTextField(null=True)

    class Meta(LedgerModel.Meta):
        indexes = (
            models.Index(fields=["digest"], name="reliable_member_digest"),
            models.Index(fields=["chord", "state"], name="reliable_member_state"),
            SparseIndex(fields=["failed_job"], name="reliable_member_failed"),
            SparseIndex(fields=["ignored_at"], name="reliable_member_ignored"),
        )

    def __str__(self) -> str:
        return self.digest
