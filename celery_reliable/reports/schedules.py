"""What became of schedules' fires."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet

from ..ledger.rows import light
from ..models import Job, Schedule
from ..policy.durations import format_duration
from ..policy.ids import fire_id

_LISTED = 20


def last_jobs(rows: Sequence[Schedule]) -> dict[int, Job]:
    """The job of each row's last fire, unless it has been purged."""
    ids = {fire_id(r.pk, r.created_at, r.last_fired_at): r.pk for r in rows if r.last_fired_at}
    return {ids[job_id]: job for job_id, job in light().in_bulk(ids).items()}


def zone_of(row: Schedule) -> tzinfo | None:
    with suppress(ValidationError):
        return row.zone
    return None


def standing(row: Schedule) -> str:
    if row.retired:
        return "no longer in code"
    if not row.enabled:
        return "disabled"
    if row.last_error:
        return "broken"
    if row.next_fire_at is None:
        return "not yet seen by a beat" if row.edited and not row.planned_for else "finished"
    return "enabled"


def summary(row: Schedule, last_job: Job | None) -> dict[str, Any]:
    names = ("name", "task", "enabled", "cron", "at", "next_fire_at", "last_fired_at", "last_error")
    return {
        **{name: getattr(row, name) for name in names},
        "every": row.every and format_duration(row.every.total_seconds()),
        "timezone": str(zone_of(row) or row.timezone),
        "description": row.describe(),
        "standing": standing(row),
        "last_outcome": last_job and last_job.status,
    }


def _live_schedules() -> QuerySet[Schedule]:
    return Schedule.objects.filter(enabled=True, retired=False)


def broken_schedules() -> list[dict[str, Any]]:
    rows = _live_schedules().exclude(last_error="").values("id", "name", "last_error")
    return [dict(row) for row in rows[:_LISTED]]


def late_schedules(now: datetime, seconds: float) -> list[dict[str, Any]]:
    limit = now - timedelta(seconds=seconds)
    due = _live_schedules().filter(next_fire_at__lt=limit).order_by("next_fire_at")
    rows = list(due.values_list("id", "name", "next_fire_at")[:_LISTED])
    unplanned = _live_schedules().filter(edited__gte=1, planned_for="", created_at__lt=limit)
    rows += unplanned.values_list("id", "name", "created_at")[:_LISTED]
    return [
        {"id": pk, "name": name, "seconds": (now - at).total_seconds()} for pk, name, at in rows
    ]
