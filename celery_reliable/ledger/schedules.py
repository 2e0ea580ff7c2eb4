"""Claiming schedule rows, and writing the scheduler's columns."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from ..db.clock import Now, select, to_database
from ..db.connections import UNAVAILABLE, connection
from ..db.transactions import transaction
from ..models import Job, Phase, Schedule, State
from ..models.schedule import SNAPSHOT
from .agenda import earliest

BATCH = 500
BROKEN = "broken"

_KEPT = ("next_fire_at", "last_fired_at", "last_error", "planned_for")


class Outlook(NamedTuple):
    now: datetime
    next_fire_at: datetime | None
    any_edited: int | None


def _ours(declared: Collection[str]) -> QuerySet[Schedule]:
    """A row from code is fired only by a beat whose own code declares it."""
    return Schedule.objects.filter(Q(declared_digest=None) | Q(name__in=declared))


def outlook(declared: Collection[str]) -> Outlook:
    upcoming = _ours(declared).filter(next_fire_at__isnull=False)
    edited = Schedule.objects.filter(edited__gte=1)
    return Outlook(
        **select(
            now=Now(),
            next_fire_at=earliest(upcoming, "next_fire_at"),
            any_edited=earliest(edited, "edited"),
        )
    )


def lock_due(declared: Collection[str], at: datetime | None) -> list[Schedule]:
    rows = _lock(_ours(declared).filter(next_fire_at__lte=at or Now()).order_by("next_fire_at"))
    for row in rows:
        row.now = at or row.now
    return rows


def lock_edited() -> list[Schedule]:
    return _lock(Schedule.objects.filter(edited__gte=1).order_by("edited"))


def _lock(rows: QuerySet[Schedule]) -> list[Schedule]:
    rows = rows.select_for_update(skip_locked=True)
    try:
        return list(_loaded(rows)[:BATCH])
    except UNAVAILABLE:
        raise
    except Exception:  # a value that Python cannot hold, such as the year 20000
        return [row for pk in rows.values_list("pk", flat=True)[:BATCH] for row in _load_one(pk)]


def _loaded(rows: QuerySet[Schedule]) -> QuerySet[Schedule]:
    return rows.defer("checked", "declared").annotate(now=Now())


def _load_one(pk: int) -> list[Schedule]:
    row = Schedule.objects.filter(pk=pk)
    try:
        with transaction(savepoint=True):
            return list(_loaded(row))
    except UNAVAILABLE:
        raise
    except Exception as error:
        fault = f"the row is unreadable: {error}"
        row.update(last_error=fault, next_fire_at=None, planned_for=BROKEN, checked=SNAPSHOT)
        return []


def store(rows: Sequence[Schedule]) -> None:
    """Write the scheduler's columns of locked rows, and mark their definitions as checked."""
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for row in rows:
        groups[tuple(getattr(row, name) for name in _KEPT)].append(row.pk)
    vendor, singles = connection().vendor, []
    for values, ids in groups.items():
        if len(ids) > 4:
            Schedule.objects.filter(pk__in=ids).update(**dict(zip(_KEPT, values, strict=True)))
        else:
            times = [to_database(time, vendor) for time in values[:2]]
            singles += [(*times, *values[2:], pk) for pk in ids]
    if singles:
        columns = ", ".join(f"{name} = %s" for name in _KEPT)
        with connection().cursor() as cursor:
            cursor.executemany(
                f"UPDATE celery_reliable_schedule SET {columns} WHERE id = %s", singles
            )
    if edited := [row.pk for row in rows if row.edited]:
        Schedule.objects.filter(pk__in=edited).update(checked=SNAPSHOT)


def with_unfinished_jobs(ids: Collection[int]) -> set[int]:
    unclosed = Job.objects.filter(schedule_id__in=ids, phase__lt=Phase.SUCCEEDED)  # by index
    jobs = unclosed.filter(Q(state=State.PENDING) | Q(phase=Phase.RUNNING))
    return set(jobs.values_list("schedule_id", flat=True)) if ids else set()
