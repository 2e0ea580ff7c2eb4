"""Reading ``beat_schedule`` and ``add_periodic_task``, in Celery's spelling or
django-celery-beat's.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from celery import schedules as celery_schedules
from django.core.exceptions import ImproperlyConfigured

from ..db.clock import to_utc
from ..integrations.protocols import App
from ..models import Schedule
from ..models.base import MAX_ID
from ..models.schedule_fields import from_json, to_json
from ..policy.durations import to_seconds
from ..policy.text import storable
from . import code_values
from .celery_rules import custom_fields, fields_of_rule
from .checking import explain

_CELERYS = {"task", "schedule", "args", "kwargs", "options", "relative", "name", "app"}
_HISTORY = {"last_run_at", "total_run_count"}
#: django-celery-beat takes the fields of its own rows. These are options of the message.
_ROUTING = {"queue", "exchange", "routing_key", "priority", "headers", "expire_seconds"}
_KNOWN = {*_CELERYS, *_HISTORY, *_ROUTING}
_KNOWN |= {"description", "enabled", "one_off", "start_time", "expires"}


@dataclass(frozen=True)
class Entry:
    #: The fields of its row, as JSON.
    text: str
    #: The schedule object, if its own ``is_due`` decides.
    rule: Any
    #: What the placeholders in its row stand for.
    values: dict[str, Any]
    #: It fires only once.
    one_off: bool
    #: The columns that its row begins with.
    history: dict[str, Any]

    @property
    def runs_code(self) -> bool:
        return self.rule is not None or bool(self.values)

    def serves(self, row: Schedule) -> bool:
        """False for a row that a newer version of the entry has changed beyond this one."""
        has_rule = self.rule is not None or not row.is_custom
        return has_rule and code_values.places(row) <= self.values.keys()


def read_entries(app: App) -> dict[str, Entry]:
    """By name. Raises for one that could never run."""
    entries = {}
    for name, entry in each_entry(app):
        if isinstance(entry, str):
            raise ImproperlyConfigured(f"The beat_schedule entry {name!r} is wrong: {entry}")
        entries[name] = entry
    return entries


def each_entry(app: App) -> Iterator[tuple[str, Entry | str]]:
    """Each entry's name, with the entry or with what is wrong with it."""
    app.finalize()
    written = dict(app.conf.beat_schedule or {})
    if app.conf.result_expires and not app.backend.supports_autoexpire and _keeps_results(app):
        cleanup = {
            "schedule": celery_schedules.crontab("0", "4"),
            "options": {"expires": 12 * 3600},
        }
        written.setdefault("celery.backend_cleanup", {"task": "celery.backend_cleanup", **cleanup})
    taken: set[str] = set()
    for key, fields in written.items():
        name = _row_name(key, taken)
        taken.add(name)
        try:
            entry = _read(app, dict(fields))
            row = Schedule(name=name, **from_json(entry.text))
            row.clean()
            row.clean_fields(exclude=["edited", "created_at"])
        except Exception as error:
            yield name, explain(error).removeprefix("ValueError: ")
        else:
            yield name, entry


def _keeps_results(app: App) -> bool:
    return type(app.backend).__name__ != "DisabledBackend"


def _row_name(key: object, taken: set[str]) -> str:
    # An entry with no name is known by the repr of its call, and an address differs in each beat.
    plain = storable(re.sub(r" at 0x[0-9a-f]+>", ">", str(key).strip()), MAX_ID) or "unnamed"
    name, number = plain, 1
    while name in taken:
        number += 1
        name = f"{plain[: MAX_ID - 10]} #{number}"
    return name


def _read(app: App, entry: dict[str, Any]) -> Entry:
    entry = {name: value for name, value in entry.items() if value is not None}
    if unknown := entry.keys() - _KNOWN:
        raise ValueError(f"unknown field {min(map(str, unknown))!r}")
    if missing := {"task", "schedule"} - entry.keys():
        raise ValueError(f"it has no {min(missing)!r}")
    if not isinstance(entry["task"], str):
        raise ValueError("task is the task's name, as text")
    if isinstance(entry["schedule"], str):
        raise ValueError(
            f"a schedule is seconds, a timedelta or a crontab, not {entry['schedule']!r}"
        )
    if isinstance(entry.get("expires"), int | float):
        raise ValueError("expires is the time when it ends: for its jobs, write expire_seconds")
    rule = celery_schedules.maybe_schedule(entry["schedule"], entry.get("relative", False), app)
    timing = fields_of_rule(rule)
    if entry.get("one_off") and "at" not in timing:
        timing = custom_fields(rule)
    call, values = _call(app, entry)
    fields = timing | call
    for theirs, ours, read in (
        ("description", "description", str),
        ("enabled", "enabled", bool),
        ("start_time", "starts_at", to_utc),
        ("expires", "ends_at", to_utc),
    ):
        if theirs in entry:
            fields[ours] = read(entry[theirs])
    history = {"total_run_count": entry.get("total_run_count", 0)}
    if "last_run_at" in entry:
        history["created_at"] = to_utc(entry["last_run_at"])
    own_rule = rule if "custom" in timing else None
    return Entry(to_json(fields), own_rule, values, bool(entry.get("one_off")), history)


def _call(app: App, entry: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the call, and the values that stay in code."""
    args = entry.get("args") or ()
    if not hasattr(args, "__iter__") or (isinstance(args, str) and len(args) > 1):
        raise ValueError(f"args is a tuple or a list: write ({args!r},)")
    options = {name: entry[name] for name in sorted(_ROUTING & entry.keys())}
    options |= {k: v for k, v in (entry.get("options") or {}).items() if v is not None}
    if "expire_seconds" in options:
        options.setdefault("expires", options.pop("expire_seconds"))
    queue, jitter = options.pop("queue", ""), options.pop("jitter", None)
    if not isinstance(queue, str):
        if queue.name not in app.amqp.queues:  # then only the object says how to declare it
            options["queue"] = queue
        queue = "" if "queue" in options else queue.name
    fields = {
        "task": entry["task"],
        "queue": queue,
        "priority": options.pop("priority", None),
        "misfire": options.pop("misfire", "latest"),
        "overlap": options.pop("overlap", "allow"),
        "jitter": None if jitter is None else to_seconds(jitter),
    }
    serializer = options.get("serializer") or getattr(
        app.tasks.get(entry["task"]), "serializer", app.conf.task_serializer
    )
    values: dict[str, Any] = {}
    given = (list(args), dict(entry.get("kwargs") or {}), options)
    for name, items in zip(code_values.FIELDS, given, strict=True):
        fields[name], aside = code_values.set_aside(name, items, exact=serializer != "json")
        values |= aside
    return fields, values
