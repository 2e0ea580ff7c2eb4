"""What became of schedules' fires."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime, timedelta, tzinfo
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet

from ..db.clock import database_now
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..ledger.rows import without_payload
from ..models import Job, Schedule
from ..policy.durations import format_duration
from ..policy.ids import fire_id
from ..policy.timing import INSTANT, MISFIRE_AFTER
from ..scheduling.checking import explain, masked_name
from .words import clock

#: The most broken or late ones that are read.
MOST_READ = 1000


def last_jobs(rows: Sequence[Schedule]) -> dict[int, Job]:
    """The job of each row's last fire, unless it has been purged."""
    ids = {fire_id(r.pk, r.created_at, r.last_fired_at): r.pk for r in rows if r.last_fired_at}
    return {ids[job.id]: job for job in without_payload().in_bulk(ids, field_name="id").values()}


def zone_of(row: Schedule) -> tzinfo | None:
    with suppress(ValidationError):
        return row.zone
    return None


def bring_up_to_date(rows: Sequence[Schedule]) -> None:
    """Plan, in memory, those that no beat has seen since they were edited."""
    now = database_now()
    for row in (row for row in rows if row.edited):
        row.drop_foreign_origin()
        try:
            row.plan(now)
        except ValidationError as error:
            row.next_fire_at, row.last_error = None, explain(error)


def standing(row: Schedule) -> str:
    if row.retired:
        return "no longer in code"
    if not row.enabled:
        return "disabled"
    if row.last_error:
        return "broken"
    return "enabled" if row.next_fire_at else "finished"


def has_unknown_task(row: Schedule) -> bool:
    return row.task.strip() not in load_tasks(get_current_app())


def after_enabling(row: Schedule, now: datetime) -> str:
    """What a person who has just enabled this row would not expect, if anything."""
    if row.next_fire_at is None and not row.retired:
        return f"{row} has no fires left. Give it a new time, or run it now."
    if row.at and row.next_fire_at and row.at < now:
        late = (
            "is skipped" if row.misfire == "skip" and row.at < now - MISFIRE_AFTER else "fires late"
        )
        return f"The time of {row} has passed, so it {late}."
    return ""


def after_deleting(row: Schedule) -> str:
    if row.declared and not row.retired:
        return f"{row} is in code, so it returns when a beat starts. Disable it to stop it."
    return ""


def preview(row: Schedule, count: int, now: datetime) -> list[datetime]:
    """The next fires of a row, planned as if it were enabled."""
    if row.is_custom:
        return []
    row = copy(row)
    row.enabled, row.retired = True, False
    row.plan(now)
    if row.next_fire_at is None:
        return []
    late = [row.next_fire_at] if row.at and row.next_fire_at <= now else []
    later = row.planned_timing().following(max(now, row.next_fire_at - INSTANT))
    return [*late, *islice(later, count)]


def preview_lines(row: Schedule, times: Sequence[datetime]) -> Iterator[str]:
    if row.is_custom:
        yield f"{row.describe()}. Its fires are not known ahead."
        return
    yield f"{row.describe()} ({row.zone})"
    yield from (f"{time.astimezone(row.zone):%a} {clock(time, row.zone)}" for time in times)
    if not times:
        yield "It has no fires left."
    elif row.retired or not row.enabled:
        yield f"None of these fires while it is {standing(row)}."
    elif row.jitter:
        yield f"Each job is delayed by up to {format_duration(row.jitter.total_seconds())}."


def summary(row: Schedule, last_job: Job | None) -> dict[str, Any]:
    names = ("task", "enabled", "cron", "at", "next_fire_at", "last_fired_at", "last_error")
    return {
        "name": masked_name(get_current_app(), row),
        **{name: getattr(row, name) for name in names},
        "every": row.every and format_duration(row.every.total_seconds()),
        "timezone": str(zone_of(row) or row.timezone),
        "description": row.describe(),
        "total_run_count": row.total_run_count,
        "note": row.description,
        "unknown_task": has_unknown_task(row),
        "standing": standing(row),
        "last_outcome": last_job and last_job.status,
    }


def _live_schedules() -> QuerySet[Schedule]:
    return Schedule.objects.filter(enabled=True, retired=False)


def broken_schedules() -> list[dict[str, Any]]:
    rows = _live_schedules().exclude(last_error="").only("name", "declared", "last_error")
    return [{"id": r.pk, "name": str(r), "last_error": r.last_error} for r in rows[:MOST_READ]]


def late_schedules(now: datetime, seconds: float) -> list[dict[str, Any]]:
    limit = now - timedelta(seconds=seconds)
    due = _live_schedules().filter(next_fire_at__lt=limit).order_by("next_fire_at")
    # No beat has planned these since they were written in SQL.
    edited = list(_live_schedules().filter(edited__gte=1, next_fire_at=None)[:MOST_READ])
    bring_up_to_date(edited)
    return [
        {"id": row.pk, "name": str(row), "seconds": (now - row.next_fire_at).total_seconds()}
        for row in (*due.only("name", "declared", "next_fire_at")[:MOST_READ], *edited)
        if row.next_fire_at and row.next_fire_at < limit
    ]
