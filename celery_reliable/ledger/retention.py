"""Purging, in batches."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet

from ..conf import settings
from ..db.clock import Now
from ..db.transactions import transaction
from ..models import (
    BreakerState,
    Chord,
    FollowUp,
    Job,
    Key,
    Lease,
    Limit,
    Member,
    Phase,
    Place,
    Process,
    SentEvent,
    Skip,
)
from ..models.follow_up import OWED
from ..models.key import NO_JOB
from . import figures
from .gates.original import awaited

BATCH = 500
_DAY = 86400


def purgeable(phase: Phase, age: float) -> QuerySet[Job]:
    """Closed jobs older than `age`, but none that still holds a key or owes a follow-up."""
    in_use = Q(held__isnull=False, held_until__gt=Now()) | Q(look_at__isnull=False)
    keys = Key.objects.filter(in_use, job=OuterRef("number"))
    owed = FollowUp.objects.filter(job=OuterRef("number"), phase__in=OWED)
    free = (Q(kinds=0) | ~Exists(keys)) & ~Exists(owed)
    return Job.objects.filter(free, phase=phase, wake_at__lt=Now(-age))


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
                numbers = {number for number, _ in batch}
                numbers -= awaited(numbers) | _with_locked_keys(numbers)
                Job.objects.filter(number__in=numbers).only("pk").delete()
            if numbers:
                yield len(numbers)
            if len(batch) < BATCH or (not numbers and cursor == batch[-1][1]):
                break
            cursor = batch[-1][1]


def _with_locked_keys(numbers: set[int]) -> set[int]:
    """A caller that frees a lapsed key has it locked for as long as its transaction lasts."""
    keys = Key.objects.filter(job__in=numbers).values_list("pk", "job")
    every = set(keys)
    return {
        job for _, job in every - set(keys.select_for_update(skip_locked=True) if every else ())
    }


def purge_the_rest() -> Iterator[int]:
    """Old leases, processes, skips, starts and summaries, idle gates, and hopeless chords."""
    retention = settings().retention
    idle = Now(-min(_DAY if retention is None else retention, _DAY))
    closed_or_cooled = Q(open_until=None) | Q(open_until__lt=idle)
    waiting = Key.objects.filter(queued_gate=OuterRef("pk"))
    kept = Job.objects.filter(number=OuterRef("failed_job"))
    failed = Member.objects.filter(Exists(kept), chord=OuterRef("pk"), state="gave_up")
    in_use = Key.objects.filter(digest=OuterRef("digest"), job__phase__lt=Phase.SUCCEEDED)
    places = Place.objects.filter(gate=OuterRef("pk"))
    stale: list[QuerySet[Any]] = [
        Lease.objects.filter(until__lt=Now(-60)),
        Process.objects.filter(seen_at__lt=Now(-7 * _DAY)),
        BreakerState.objects.filter(closed_or_cooled, ~Exists(waiting), changed_at__lt=idle),
        Chord.objects.filter(~Exists(failed), failed_at__lt=idle),
        Key.objects.filter(job=NO_JOB, look_at=None),
        *figures.outdated(),
        *(Place.objects.filter(period=each, started_by__lt=Now(-each)) for each in _periods()),
        Limit.objects.filter(~Exists(places), ~Exists(in_use), has_queue=False, used_at__lt=idle),
    ]
    if retention is not None:
        stale.append(Skip.objects.filter(recorded_at__lt=Now(-retention)))
        # Until then, code elsewhere may still report that member's result.
        yield from _purge_ignored_chords(max(retention, _DAY))
    for rows in stale:
        yield from _delete(rows)


def purgeable_events(age: float, job_ages: dict[Phase, float]) -> QuerySet[SentEvent]:
    """Not one that has woken a job which may yet read it, unless `job_ages` would purge the job."""
    readers = Key.objects.filter(digest=OuterRef("pk")).exclude(job__phase=Phase.SUCCEEDED)
    for phase, job_age in job_ages.items():
        readers = readers.exclude(Exists(purgeable(phase, job_age).filter(number=OuterRef("job"))))
    return SentEvent.objects.filter(~Exists(readers), sent_at__lt=Now(-age))


def purge_events(age: float | None) -> Iterator[int]:
    return iter(()) if age is None else _delete(purgeable_events(age, {}))


def _delete(rows: QuerySet[Any]) -> Iterator[int]:
    while True:
        with transaction():
            free = rows.select_for_update(skip_locked=True)
            ids = list(free.values_list("pk", flat=True)[:BATCH])
            rows.model.objects.filter(pk__in=ids).only("pk").delete()
        if not ids:
            return
        yield len(ids)


def _periods() -> Iterator[float]:
    """Of the rates that have starts, by hopping along the index."""
    started = Place.objects.filter(started_by__isnull=False).order_by("period")
    period: float | None = 0
    while period := started.filter(period__gt=period).values_list("period", flat=True).first():
        yield period


def _purge_ignored_chords(age: float) -> Iterator[int]:
    ignored = Member.objects.filter(ignored_at__lt=Now(-age)).order_by("ignored_at")
    for pk in list(ignored.values_list("pk", flat=True)[: 20 * BATCH]):
        for chord, outer in ignored.filter(pk=pk).values_list("chord", "outer_chords"):
            rows = Chord.objects.filter(pk__in=[chord, *json.loads(outer or "[]")])
            with transaction():  # a caller that applies them again has them locked
                free = rows.select_for_update(skip_locked=True).values_list("pk")
                if len(free) == rows.count() and ignored.filter(pk=pk).exists():
                    rows.only("pk").delete()
            yield 1
