"""Pending jobs that have begun, and now sleep, await an event, or back off after a failure."""

from collections.abc import Sequence

from django.db.models import F, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import GreaterThan, In, IsNull

from ..db.clock import Now
from ..models import Attempt, Job, Key, Kind, Outcome, Phase, State


def _is_put_off_after(*outcomes: Outcome) -> Q:
    # Subqueries for one row, because a planner may answer EXISTS for the whole table at once.
    last = Attempt.objects.filter(job=OuterRef("number")).order_by("-id").values("outcome")[:1]
    later = Q(phase=Phase.WAITING, wake_at__gt=Now(), due_at__gt=Now(), started_at__isnull=False)
    return later & Q(In(Subquery(last), [outcome.value for outcome in outcomes]))


def at_event_gate(*conditions: Q) -> Q:
    """Of a job: it is in an event's queue, with a key that meets these conditions."""
    keys = Key.objects.filter(
        *conditions, job=OuterRef("number"), kind=Kind.EVENT, position__isnull=False
    )
    has_key = GreaterThan(F("kinds").bitand(Kind.EVENT.value), 0)
    return Q(has_key, IsNull(Subquery(keys.values("id")[:1]), False))


#: By the name that filters take: as people are shown it, and which jobs those are.
WAITS = {
    "sleeping": ("sleeping", _is_put_off_after(Outcome.SUSPENDED)),
    "awaiting_event": (
        "awaiting an event",
        Q(phase__in=(Phase.WAITING, Phase.HELD)) & at_event_gate(),
    ),
    "retrying": ("retrying", _is_put_off_after(Outcome.FAILED, Outcome.CRASHED)),
}
#: Those that a body has asked for.
SUSPENDED = ("sleeping", "awaiting_event")


def label(name: str) -> str:
    return WAITS[name][0]


def in_wait(jobs: QuerySet[Job], name: str) -> QuerySet[Job]:
    return jobs.filter(WAITS[name][1])


def of_jobs(jobs: Sequence[Job]) -> dict[int, str]:
    """By number, of those that are in one of `WAITS`."""
    begun = [job.number for job in jobs if job.state == State.PENDING and job.started_at]
    return {
        number: name
        for start in range(0, len(begun), 500)
        for name in WAITS
        for number in in_wait(
            Job.objects.filter(number__in=begun[start : start + 500]), name
        ).values_list("number", flat=True)
    }


def suspended(cap: int | None) -> dict[str, int]:
    """How many jobs are in each of `SUSPENDED`, up to `cap`."""
    jobs = Job.objects.all()
    return {name: in_wait(jobs, name).values("number")[:cap].count() for name in SUSPENDED}
