"""Purging, in batches."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet

from ..conf import settings
from ..db.clock import Now
from ..db.transactions import transaction
from ..models import BreakerState, Job, Lease, Phase, Process, Skip

BATCH = 500
_DAY = 86400


def purgeable(phase: Phase, age: float) -> QuerySet[Job]:
    """Closed jobs older than `age`, but none that still holds a key or a turn."""
    free = Q(held_key=None) | Q(held_until__lte=Now())
    return Job.objects.filter(free, phase=phase, wake_at__lt=Now(-age), turn=None)


def ages(retention: float | None, gave_up_retention: float | None) -> dict[Phase, float]:
    kept = dict.fromkeys((Phase.SUCCEEDED, Phase.FORWARDED, Phase.CANCELLED), retention)
    every = {**kept, Phase.GAVE_UP: gave_up_retention}
    return {phase: age for phase, age in every.items() if age is not None}


def purge_jobs(ages: dict[Phase, float]) -> Iterator[int]:
    """Yield the size of each batch as it is deleted."""
    for phase, age in ages.items():
        cursor: datetime | None = None  # so that rows which must stay are passed only once
        while True:
            rows = purgeable(phase, age).order_by("wake_at").select_for_update(skip_locked=True)
            with transaction():
                rest = rows.filter(wake_at__gte=cursor) if cursor else rows
                batch = list(rest.values_list("pk", "wake_at")[:BATCH])
                Job.objects.filter(pk__in=[pk for pk, _ in batch]).only("pk").delete()
            if batch:
                yield len(batch)
            if len(batch) < BATCH:
                break
            cursor = batch[-1][1]


def purge_the_rest() -> Iterator[int]:
    """Old leases, processes, skips and idle breakers."""
    retention = settings().retention
    idle = Now(-min(_DAY if retention is None else retention, _DAY))
    closed_or_cooled = Q(open_until=None) | Q(open_until__lt=idle)
    stale: list[QuerySet[Any]] = [
        Lease.objects.filter(until__lt=Now(-60)),
        Process.objects.filter(seen_at__lt=Now(-7 * _DAY)),
        BreakerState.objects.filter(closed_or_cooled, changed_at__lt=idle, check_at=None),
    ]
    if retention is not None:
        stale.append(Skip.objects.filter(recorded_at__lt=Now(-retention)))
    for rows in stale:
        while True:
            with transaction():
                ids = list(
                    rows.select_for_update(skip_locked=True).values_list("pk", flat=True)[:BATCH]
                )
                rows.model.objects.filter(pk__in=ids).delete()
            if not ids:
                break
            yield len(ids)
