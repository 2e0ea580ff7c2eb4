"""Jobs that are marked as sent and that no worker has taken."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import NamedTuple

from django.db.models import Exists, Max, OuterRef, QuerySet

from ..db.clock import Now
from ..db.transactions import transaction
from ..models import Job, Lease, Phase
from ..policy.backoff import growing

#: Messages that a job may lose in a row before its resends slow down.
_PROMPT_RESENDS = 4
LONGEST_RESEND_WAIT = 600


class Route(NamedTuple):
    """The broker keeps the messages of one route in order."""

    queue: str
    priority: int


def routes() -> Iterator[Route]:
    """Each route with sent jobs, by hopping along the index and not by reading the backlog."""
    sent = Job.objects.filter(phase=Phase.SENT)
    queues = sent.order_by("queue").values_list("queue", flat=True)
    queue = queues.first()
    while queue is not None:
        priorities = (
            sent.filter(queue=queue).order_by("priority").values_list("priority", flat=True)
        )
        priority = priorities.first()
        while priority is not None:
            yield Route(queue, priority)
            priority = priorities.filter(priority__gt=priority).first()
        queue = queues.filter(queue__gt=queue).first()


def _unaccounted() -> QuerySet[Job]:
    prefetched = Lease.objects.filter(job_id=OuterRef("pk"), until__gt=Now())
    return Job.objects.filter(~Exists(prefetched), phase=Phase.SENT)


def sent_before(route: Route, moment: datetime) -> QuerySet[Job]:
    return _unaccounted().filter(queue=route.queue, priority=route.priority, wake_at__lt=moment)


def count_sent(route: Route, *, any_priority: bool, up_to: int) -> int:
    jobs = _unaccounted().filter(queue=route.queue)
    return (jobs if any_priority else jobs.filter(priority=route.priority))[:up_to].count()


def latest_enqueue(ids: Collection[str]) -> datetime | None:
    latest: datetime | None = Job.objects.filter(pk__in=ids).aggregate(at=Max("enqueued_at"))["at"]
    return latest


def resend(route: Route, before: datetime, limit: int, lease: float) -> int:
    """Make lost jobs due again. One that is lost over and over waits longer each time."""
    with transaction():
        rows = sent_before(route, before).order_by("wake_at").select_for_update(skip_locked=True)
        lost = list(rows.values_list("pk", "sends")[:limit])
        for sends in {sends for _, sends in lost}:
            jobs = Job.objects.filter(pk__in=[pk for pk, count in lost if count == sends])
            if sends <= _PROMPT_RESENDS:
                jobs.update(phase=Phase.WAITING)  # wake_at stays, and with it their order
            else:
                wait = growing(sends - _PROMPT_RESENDS, first=lease, cap=LONGEST_RESEND_WAIT)
                jobs.update(phase=Phase.WAITING, wake_at=Now(wait))
    return len(lost)
