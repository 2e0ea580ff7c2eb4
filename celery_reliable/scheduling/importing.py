"""Moving django-celery-beat's rows over."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery.schedules import crontab
from django.apps import apps
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured, ValidationError
from kombu.utils.json import loads

from ..db.clock import database_now, to_utc
from ..models import Schedule
from ..models.schedule import blame
from .declared import declaration, fields_of, read_entries, timing_of
from .fires import check_call, explain, load_tasks


class Imported(NamedTuple):
    name: str
    #: "imported", "exists" or "not carried".
    outcome: str
    detail: str


def import_beat(app: Any, *, dry_run: bool) -> Iterator[Imported]:
    if not apps.is_installed("django_celery_beat"):
        raise ImproperlyConfigured(
            'Keep "django_celery_beat" in INSTALLED_APPS until the import is done'
        )
    load_tasks(app)
    from_code = read_entries(app)
    rows = apps.get_model("django_celery_beat", "PeriodicTask")._default_manager.order_by("pk")
    carried: set[str] = set()
    for old in rows.select_related("crontab", "interval", "clocked").iterator():
        name = old.name.strip()
        task = Schedule.objects.filter(name=name).values_list("task", flat=True).first()
        if name in carried or (task not in (None, old.task.strip()) and name not in from_code):
            yield Imported(old.name, "not carried", "another schedule has this name")
            continue
        carried.add(name)
        if task is not None:
            yield Imported(name, "exists", "left as it is")
            continue
        try:
            schedule = _convert(old, database_now(), from_code.get(name))
            check_call(app, schedule)
            if not dry_run:
                schedule.save()
        except (ValidationError, ValueError, TypeError) as error:
            yield Imported(name, "not carried", explain(error).removeprefix("ValueError: "))
        else:
            yield Imported(
                name, "imported", schedule.describe() + ("" if schedule.enabled else " (disabled)")
            )


def _convert(old: Any, now: datetime, in_code: str | None) -> Schedule:
    if in_code:  # the old beat, too, would put the code's word first as it started
        fields = fields_of(in_code) | declaration(old.name.strip(), in_code)
        headers = fields["options"].setdefault("headers", {})
        headers["periodic_task_name"] = old.name
    else:
        fields = _call(old) | _rule(old)
    schedule = Schedule(
        name=old.name,
        enabled=old.enabled and not (old.one_off and old.total_run_count),
        ends_at=old.expires,
        created_at=now,
        **fields,
    )
    start = old.start_time and to_utc(old.start_time)
    if start and start > now:
        schedule.starts_at = start
    elif schedule.every:  # an interval counts from its last run
        schedule.created_at = to_utc(old.last_run_at or start or old.date_changed)
    schedule.clean()
    if old.one_off and not schedule.at:
        upcoming = schedule.upcoming(1, now)
        if not upcoming:
            raise ValueError("it is a one-off with no time left to fire")
        schedule.cron, schedule.every, schedule.at = "", None, upcoming[0]
    if schedule.at and schedule.enabled and schedule.at < now:
        raise ValueError("its single time has passed; run the task yourself if it is still wanted")
    schedule.require_a_fire(now)
    schedule.planned_for = "imported"  # so that it is planned from now, and not from its last run
    return schedule


def _call(old: Any) -> dict[str, Any]:
    with blame("args"):
        args = loads(old.args or "[]")
    with blame("kwargs"):
        kwargs = loads(old.kwargs or "{}")
    with blame("headers"):
        headers = {**json.loads(old.headers or "{}"), "periodic_task_name": old.name}
    options = {
        "exchange": old.exchange,
        "routing_key": old.routing_key,
        "headers": headers,
        # `expires` ends the schedule and its messages, and `expire_seconds` only its messages.
        "expires": to_utc(old.expires) if old.expires else old.expire_seconds,
    }
    return {
        "task": old.task,
        "args": args,
        "kwargs": kwargs,
        "queue": old.queue or "",
        "priority": old.priority,
        "options": {name: value for name, value in options.items() if value},
    }


def _rule(old: Any) -> dict[str, Any]:
    if old.interval:
        return {"every": timedelta(**{old.interval.period: old.interval.every})}
    if old.clocked:
        return {"at": old.clocked.clocked_time}
    if not old.crontab:
        raise ValueError("a solar schedule has no cron form")
    names = ("minute", "hour", "day_of_week", "day_of_month", "month_of_year")
    try:
        fields = timing_of(crontab(**{name: getattr(old.crontab, name) for name in names}))
    except Exception as error:
        raise ValueError(
            f"Celery cannot read its crontab, so it never fires today: {error}"
        ) from None
    if getattr(django_settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True):
        fields["timezone"] = str(old.crontab.timezone)
    return fields
