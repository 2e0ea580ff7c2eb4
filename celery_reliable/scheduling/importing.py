"""Moving django-celery-beat's rows over."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery.schedules import crontab
from django.apps import apps
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from kombu.utils.json import loads

from ..db.clock import database_now, to_utc
from ..db.connections import UNAVAILABLE
from ..db.transactions import transaction
from ..integrations.protocols import App
from ..integrations.tasks import load_tasks
from ..models import Schedule
from ..models.schedule import OFF
from ..models.schedule_definition import blame
from ..models.schedule_fields import from_json
from .celery_rules import timing_of
from .checking import check_call, explain
from .declared import declaration
from .entries import Entry, each_entry


class Imported(NamedTuple):
    name: str
    #: "imported", "exists" or "not carried".
    outcome: str
    detail: str


def import_beat(app: App, *, dry_run: bool) -> Iterator[Imported]:
    if not apps.is_installed("django_celery_beat"):
        raise ImproperlyConfigured(
            'Keep "django_celery_beat" in INSTALLED_APPS until the import is done'
        )
    load_tasks(app)
    from_code = dict(each_entry(app))
    rows = apps.get_model("django_celery_beat", "PeriodicTask")._default_manager.order_by("pk")
    carried: set[str] = set()
    for pk, written, task in list(rows.values_list("pk", "name", "task")):
        name = written.strip()
        ours = Schedule.objects.filter(name=name).values_list("task", flat=True).first()
        if name in carried or (ours not in (None, task.strip()) and name not in from_code):
            yield Imported(written, "not carried", "another schedule has this name")
            continue
        carried.add(name)
        if ours is not None:
            yield Imported(name, "exists", "left as it is")
            continue
        try:
            # One at a time, because a value such as an unknown zone fails the query that reads it.
            old = rows.select_related("crontab", "interval", "clocked").get(pk=pk)
            schedule = _carry(app, old, from_code.get(name), dry_run=dry_run)
        except UNAVAILABLE:
            raise
        except Exception as error:
            yield Imported(name, "not carried", explain(error).removeprefix("ValueError: "))
        else:
            note = "" if schedule.enabled else " (disabled)"
            yield Imported(name, "imported", schedule.describe() + note)
    for name, entry in from_code.items():
        if isinstance(entry, str) and name not in carried:
            yield Imported(name, "not carried", _wrong_in_code(entry))


def _wrong_in_code(cause: str) -> str:
    return f"its beat_schedule entry is wrong: {cause}"


def _carry(app: App, old: Any, in_code: Entry | str | None, *, dry_run: bool) -> Schedule:
    if isinstance(in_code, str):
        raise ValueError(_wrong_in_code(in_code))
    now = database_now()
    schedule = _convert(old, now, in_code)
    check_call(app, schedule)
    schedule.clean_fields(exclude=["edited"])
    schedule.planned_for = OFF  # so that it is planned from now, and not from its last run
    schedule.plan(now)
    if schedule.is_custom and old.last_run_at:
        schedule.last_occurrence = to_utc(old.last_run_at)
    if not dry_run:
        with transaction():  # not save(), which would refuse a zone such as EST that works today
            Schedule.objects.bulk_create([schedule])
    return schedule


def _convert(old: Any, now: datetime, in_code: Entry | None) -> Schedule:
    fields = {"description": old.description, "ends_at": old.expires, "enabled": True}
    if in_code:  # the old beat, too, would put the code's word first as it started
        fields |= from_json(in_code.text) | declaration(old.name.strip(), in_code.text)
    else:
        fields |= _call(old) | _rule(old)
    fields["enabled"] &= old.enabled and not (old.one_off and old.total_run_count)
    schedule = Schedule(
        name=old.name, created_at=now, total_run_count=old.total_run_count, **fields
    )
    start = old.start_time and to_utc(old.start_time)
    if start and start > now:
        schedule.starts_at = start
    elif schedule.every:  # an interval counts from its last run
        schedule.created_at = to_utc(old.last_run_at or start or old.date_changed)
    schedule.clean()
    if old.one_off and not (schedule.at or schedule.is_custom):
        upcoming = schedule.upcoming(1, now)
        if not upcoming:
            raise ValueError("it is a one-off with no time left to fire")
        schedule.cron, schedule.every, schedule.at = "", None, upcoming[0]
    if schedule.at and schedule.enabled and schedule.at < now:
        raise ValueError("its single time has passed; run the task yourself if it is still wanted")
    if schedule.enabled:
        schedule.require_a_fire(now)
    elif schedule.at and schedule.at < now:  # it has most likely run, so enabling must not run it
        schedule.last_occurrence = schedule.at
    return schedule


def _call(old: Any) -> dict[str, Any]:
    with blame("args"):
        args = loads(old.args or "[]")
    with blame("kwargs"):
        kwargs = loads(old.kwargs or "{}")
    with blame("headers"):
        headers = dict(loads(old.headers or "{}"))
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
        raise ValueError(
            "a solar or custom schedule runs only from beat_schedule: declare it there"
        )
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
