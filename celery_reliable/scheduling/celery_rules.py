"""Celery's schedule objects as the fields of a row, and the other way round."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from celery import schedules as celery_schedules
from celery.utils.time import delta_resolution

from ..integrations.beat import crontab_text, set_crontab_text
from ..integrations.protocols import App
from ..models import Schedule
from ..models.base import MAX_NAME
from ..policy.cron import split_cron
from ..policy.text import storable
from ..policy.times import find_zone

_NO_TIMING = {"cron": "", "both_days": False, "every": None, "timezone": ""}


def fields_of_rule(rule: Any) -> dict[str, Any]:
    """A rule that no cron, every or at says exactly is left to its own ``is_due``."""
    with suppress(Exception):  # a `nowfun` is user code
        fields = timing_of(rule)
        Schedule(**fields).clean()
        return fields
    return custom_fields(rule)


def custom_fields(rule: Any) -> dict[str, Any]:
    kind = type(rule)
    # The repr of another class may change from one process to the next, or hold a secret.
    name = repr(rule).strip("<>") if kind.__module__ == "celery.schedules" else kind.__qualname__
    return _NO_TIMING | {"custom": storable(name, MAX_NAME)}


def timing_of(rule: Any) -> dict[str, Any]:
    """Raises ``ValueError`` for a rule with a mind of its own, such as any subclass."""
    kind = f"{type(rule).__module__}.{type(rule).__name__}"
    if kind == "celery.schedules.schedule":
        return _NO_TIMING | _interval(rule)
    if kind in ("celery.schedules.crontab", "django_celery_beat.tzcrontab.TzAwareCrontab"):
        return _NO_TIMING | _crontab(rule)
    if kind == "django_celery_beat.clockedschedule.clocked":
        return _NO_TIMING | {"at": rule.clocked_time.astimezone(UTC)}
    raise ValueError(f"{kind} is neither a crontab nor an interval")


def _interval(rule: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {"every": rule.run_every.total_seconds()}
    if rule.relative:  # Celery rounds such fires to the whole minute, hour or day
        origin = delta_resolution(datetime(2001, 1, 1, tzinfo=rule.tz), rule.run_every)
        fields["starts_at"] = origin.astimezone(UTC)
    return fields


def _crontab(rule: Any) -> dict[str, Any]:
    # Celery's expanded sets, because its text means other things in cron.
    days, weekdays = _listed(rule.day_of_month, 31), _listed(rule.day_of_week, 7)
    minutes = _clock(rule.minute, crontab_text(rule, "minute"), 60)
    hours = _clock(rule.hour, crontab_text(rule, "hour"), 24)
    return {
        "cron": f"{minutes} {hours} {days} {_listed(rule.month_of_year, 12)} {weekdays}",
        "both_days": "*" not in (days, weekdays),
        "timezone": _zone_of_clock(rule.now()) if rule.nowfun else "",
    }


def _zone_of_clock(now: datetime) -> str:
    if now.tzinfo is None or abs(now - datetime.now(UTC)) > timedelta(seconds=30):
        raise ValueError("its nowfun does not give the present time in a zone")
    return str(find_zone(str(now.tzinfo)))


def _listed(values: set[int], size: int) -> str:
    return "*" if len(values) == size else ",".join(map(str, sorted(values)))


def _clock(values: set[int], written: object, size: int) -> str:
    """Keeps a leading ``*``, which decides what happens at a daylight-saving change."""
    if not str(written).strip().startswith("*"):
        return f"0-{size - 1}" if len(values) == size else _listed(values, size)
    for step in range(1, size + 1):
        if values == set(range(0, size, step)):
            return "*" if step == 1 else f"*/{step}"
    return f"*/{size},{_listed(values - {0}, size)}"


def is_due_since(rule: Any, last: datetime) -> Any:
    """Ask a rule, with `last` as its ``now()`` gave it then, which is what Celery would pass."""
    now: datetime = rule.now()
    ahead = (now if now.tzinfo else now.replace(tzinfo=UTC)) - datetime.now(UTC)
    # Whole seconds, or the time between the two readings would count.
    then = last + timedelta(seconds=round(ahead.total_seconds()))
    if now.tzinfo and type(rule) is celery_schedules.crontab:
        rule.tz = now.tzinfo  # or the newest Celery would ignore the zone of a nowfun
    return rule.is_due(then.astimezone(now.tzinfo) if now.tzinfo else then.replace(tzinfo=None))


def as_celery_rule(app: App, row: Schedule) -> Any:
    """For monitors such as Sentry's to read. It describes the timing, and is never asked."""
    if row.every:
        return celery_schedules.schedule(row.every, app=app)
    second, *fields = split_cron(row.cron) if row.cron else ("",)
    if not second.isdecimal():
        return celery_schedules.BaseSchedule(app=app)
    rule = celery_schedules.crontab(app=app)
    rule.tz = row.planned_timing().zone
    names = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
    for name, text in zip(names, fields, strict=True):
        set_crontab_text(rule, name, text.replace("?", "*"))
    return rule
