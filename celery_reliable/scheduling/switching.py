"""Switching schedules on and off."""

from django.db.models import QuerySet

from ..models import Schedule
from ..models.schedule import OFF


def set_enabled(schedules: QuerySet[Schedule], enabled: bool) -> int:
    pause = {} if enabled else {"next_fire_at": None, "planned_for": OFF}
    return schedules.exclude(enabled=enabled).update(enabled=enabled, **pause)
