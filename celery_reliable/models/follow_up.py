from django.db import models

from ..db.columns import AnyTextField
from .choices import Hook, Phase
from .delivery import Delivery, delivery_indexes, in_phase

#: The phases of a follow-up that is not done.
OWED = (Phase.WAITING, Phase.SENT, Phase.RUNNING)


class FollowUp(Delivery):
    """What a job that has ended still has to do outside the database.

    The row goes when that is done, unless it has a hook's outcome to show.
    """

    job = models.OneToOneField(
        "Job",
        models.CASCADE,
        primary_key=True,
        related_name="follow_up",
        db_constraint=False,
        db_column="job",
    )
    job_id: int
    #: Its links and next step, or its replacement, did not commit with its end.
    next_owed = models.BooleanField(db_default=False)
    #: The signature that replaces the job, until that is sent.
    replacement = models.BinaryField(null=True)
    #: The result backend, its errbacks and its chord have yet to hear how it ended.
    outcome_owed = models.BooleanField(db_default=False)
    hook = models.CharField(max_length=6, choices=Hook, db_default="")
    #: Running the hook has raised an error. `failures` also counts crashes and earlier steps.
    hook_was_tried = models.BooleanField(db_default=False)
    failures = models.IntegerField(db_default=0)
    error = AnyTextField(db_default="")
    #: The broker would not take its message on the job's own queue.
    refused = models.BooleanField(db_default=False)

    class Meta(Delivery.Meta):
        indexes = delivery_indexes("reliable_follow_up")
        constraints = (
            models.CheckConstraint(
                name="reliable_follow_up_phase",
                condition=in_phase(*OWED, Phase.SUCCEEDED),
            ),
        )

    def __str__(self) -> str:
        return f"follow-up of job {self.job_id}"

    @property
    def is_owed(self) -> bool:
        return self.phase in OWED
