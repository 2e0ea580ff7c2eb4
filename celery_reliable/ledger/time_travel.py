"""For tests: let time pass by moving every deadline closer."""

from datetime import timedelta

from django.db.models import F

from ..db.clock import Now
from ..db.statements import in_batches
from ..models import BreakerState, FollowUp, Job, Key, Kind, Limit, Phase, Place, Step
from ..models.follow_up import OWED
from . import states


def let_pass(seconds: float) -> None:
    delta = timedelta(seconds=seconds)

    def earlier(*columns: str) -> dict[str, object]:
        return {column: F(column) - delta for column in columns}

    open_jobs = Job.objects.filter(phase__lt=Phase.SUCCEEDED)
    open_jobs.update(**earlier("due_at", "wake_at", "expires_at"))
    open_jobs.filter(keys__kind=Kind.DEBOUNCE).update(**earlier("enqueued_at"))  # for `max_wait`
    FollowUp.objects.filter(phase__in=OWED).update(**earlier("wake_at"))
    Key.objects.update(**earlier("held_until", "waiting_since", "look_at"))
    Step.objects.filter(job__in=open_jobs).update(**earlier("until"))
    BreakerState.objects.update(**earlier("open_until"))
    Limit.objects.update(**earlier("look_at", "used_at", "count_after"))
    Place.objects.update(**earlier("started_by"))


def bring_forward() -> None:
    """A job with no delay is due, even if the clock has been set back since it was enqueued."""
    undelayed = Job.objects.filter(phase__lt=Phase.SUCCEEDED, due_at=F("enqueued_at"))
    undelayed.filter(due_at__gt=Now()).update(due_at=Now(), wake_at=Now())


def recall_sent() -> None:
    """There is no broker, so whatever is marked as sent is simply due."""
    for model in (Job, FollowUp):
        sent = list(model.objects.filter(phase=Phase.SENT).values_list("pk", flat=True))
        for some in in_batches(sent):
            states.move_all(states.Event.WAKE, some, model)
