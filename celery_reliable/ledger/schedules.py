"""Claiming schedule rows, and writing the scheduler's columns."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import F, Q, QuerySet

from ..db.clock import Now, select, to_database
from ..db.connections import UNAVAILABLE, connection
from ..db.transactions import transaction
from ..models import Job, Phase, Schedule
from ..models.schedule import ORIGIN, SNAPSHOT
from .rows import earliest

BATCH = 500
BROKEN = "broken"

_TIMES = ("next_fire_at", "last_fired_at", "last_occurrence", "leased_until")
_KEPT = (*_TIMES, "last_error", "planned_for", "planned_zone")


class Outlook(NamedTuple):
    now: datetime
    next_fire_at: datetime | None
    any_edited: int | None


def ours(declared: Collection[str]) -> QuerySet[Schedule]:
    """A row from code is fired only by a beat whose own code declares it."""
    return Schedule.objects.filter(Q(declared_digest=None) | Q(name__in=declared))


def _free(declared: Collection[str]) -> QuerySet[Schedule]:
    return ours(declared).filter(Q(leased_until=None) | Q(leased_until__lte=Now()))


def outlook(declared: Collection[str]) -> Outlook:
    upcoming = _free(declared).filter(next_fire_at__isnull=False)
    edited = Schedule.objects.filter(edited__gte=1)
    return Outlook(
        **select(
            now=Now(),
            next_fire_at=earliest(upcoming, "next_fire_at"),
            any_edited=earliest(edited, "edited"),
        )
    )


def due(declared: Collection[str], at: datetime | None) -> QuerySet[Schedule]:
    """The rows that a beat may fire now, or when tests pretend that it is `at`."""
    return _free(declared).filter(next_fire_at__lte=at or Now()).order_by("next_fire_at")


def lock_due(rows: QuerySet[Schedule], at: datetime | None) -> list[Schedule]:
    locked = lock(rows)
    for row in locked:
        row.now = at or row.now
    return locked


def lock_edited() -> list[Schedule]:
    return lock(Schedule.objects.filter(edited__gte=1).order_by("edited"))


def planned_zones() -> Iterator[str]:
    """By hopping along the index."""
    zones = Schedule.objects.order_by("planned_zone").values_list("planned_zone", flat=True)
    zone: str | None = ""
    while zone := zones.filter(planned_zone__gt=zone).first():
        yield zone


def lock(rows: QuerySet[Schedule]) -> list[Schedule]:
    """A batch of those that nobody else has locked."""
    rows = rows.select_for_update(skip_locked=True)
    try:
        return list(_loaded(rows)[:BATCH])
    except UNAVAILABLE:
        raise
    except Exception:  # a value that Python cannot hold, such as the 45th of a month in SQLite
        return [row for pk in rows.values_list("pk", flat=True)[:BATCH] for row in _load_one(pk)]


def _loaded(rows: QuerySet[Schedule]) -> QuerySet[Schedule]:
    return rows.defer("checked", "description").annotate(now=Now())


def _load_one(pk: int) -> list[Schedule]:
    row = Schedule.objects.filter(pk=pk)
    try:
        with transaction(savepoint=True):
            return list(_loaded(row))
    except UNAVAILABLE:
        raise
    except Exception as error:
        fault = f"the row is unreadable: {error}"
        row.update(last_error=fault, next_fire_at=None, planned_for=BROKEN, planned_zone="")
        row.update(checked=SNAPSHOT)
        return []


def store(rows: Sequence[Schedule], fires: Mapping[int, int] | None = None) -> None:
    """Write the scheduler's columns of locked rows, and add to their counts of `fires`, by id."""
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for row in rows:
        count = fires.get(row.pk, 0) if fires else 0
        groups[*(getattr(row, name) for name in _KEPT), count].append(row.pk)
    singles = []
    for (*values, count), ids in groups.items():
        if len(ids) > 4:
            Schedule.objects.filter(pk__in=ids).update(
                **dict(zip(_KEPT, values, strict=True)),
                total_run_count=F("total_run_count") + count,
            )
        else:
            times = [to_database(time) for time in values[: len(_TIMES)]]
            singles += [(*times, *values[len(_TIMES) :], count, pk) for pk in ids]
    if singles:
        columns = ", ".join(f"{name} = %s" for name in _KEPT)
        with connection().cursor() as cursor:
            cursor.executemany(
                f"UPDATE celery_reliable_schedule SET {columns}, "
                "total_run_count = total_run_count + %s WHERE id = %s",
                singles,
            )


def mark_checked(rows: Sequence[Schedule]) -> None:
    """For locked rows that a beat has reviewed or advanced, and stored."""
    if ids := [row.pk for row in rows if row.edited or row.next_fire_at is None]:
        Schedule.objects.filter(pk__in=ids).update(checked=SNAPSHOT)


def store_origin(row: Schedule) -> None:
    Schedule.objects.filter(pk=row.pk).update(**{name: getattr(row, name) for name in ORIGIN})


def with_unfinished_jobs(ids: Collection[int]) -> set[int]:
    jobs = Job.objects.filter(schedule_id__in=ids, phase__lt=Phase.SUCCEEDED)
    return set(jobs.values_list("schedule_id", flat=True)) if ids else set()
