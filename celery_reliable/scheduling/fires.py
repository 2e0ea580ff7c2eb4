"""The call that a schedule makes."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from celery.beat import ScheduleEntry

from ..broker.message import SCHEDULED_FOR
from ..calls.collector import Collector
from ..calls.kinds import is_reliable
from ..db.clock import database_now
from ..enqueue import calls, enqueuing
from ..integrations.protocols import App
from ..integrations.tasks import load_tasks
from ..models import Schedule
from . import code_values
from .celery_rules import as_celery_rule
from .checking import check_call, masked_name
from .entries import Entry, each_entry

#: The width of django-celery-results' column.
_MOST_NAME = 255


class Fire(ScheduleEntry):  # type: ignore[misc]
    """One occurrence, in the form that Celery's ``Scheduler.apply_entry`` takes.

    Monitors such as Sentry's wrap that method, and add to the entry's headers.
    """

    def __init__(
        self,
        app: App,
        row: Schedule,
        occurrence: datetime,
        job_id: str | None,
        delay: timedelta = timedelta(),
        values: Mapping[str, Any] | None = None,
    ) -> None:
        self.app, self.row, self.occurrence = app, row, occurrence
        self.name, self.task = masked_name(app, row), row.task.strip()
        self.last_run_at, self.total_run_count = row.last_fired_at, row.total_run_count
        self.args = code_values.fill(row.args or (), values or {})
        self.kwargs = code_values.fill(row.kwargs or {}, values or {})
        self.options = options = code_values.fill(row.options or {}, values or {})
        options["task_id"] = job_id and calls.FreshId(job_id)
        options["headers"] = {
            **(options.get("headers") or {}),
            SCHEDULED_FOR: occurrence.isoformat(),
            "celery_beat_task": True,
            "periodic_task_name": self.name[:_MOST_NAME],
        }
        if row.queue:
            options["queue"] = row.queue.strip()
        if row.priority is not None:
            options["priority"] = row.priority
        if isinstance(options.get("expires"), timedelta):
            options["expires"] = options["expires"].total_seconds()
        if isinstance(options.get("expires"), int | float):
            options["expires"] += delay.total_seconds()
        due = occurrence + delay + timedelta(seconds=options.pop("countdown", None) or 0)
        if due > row.now:
            options["eta"] = due
        self._outcome: calls.Call | Exception = ValueError("apply_entry was patched to skip it")

    @cached_property
    def schedule(self) -> Any:
        return as_celery_rule(self.app, self.row)

    def build(self) -> None:
        """Keeps any error for `call`, because ``apply_entry`` would log it and go on."""
        try:
            self._outcome = self._build()
        except Exception as error:
            self._outcome = error

    def call(self) -> calls.Call:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def _build(self) -> calls.Call:
        app, task = self.app, self.app.tasks.get(self.task)
        call: calls.Call | None
        if is_reliable(task):
            with Collector() as collected:
                task.apply_async(self.args, self.kwargs, producer=collected, **self.options)
            call = collected[0] if collected else None
        else:
            send = task.apply_async if task is not None and not app.conf.task_always_eager else None
            call, _ = calls.build(app, self.task, send, self.args, self.kwargs, self.options)
        if call is None:
            raise ValueError(f"{self.task}.apply_async is overridden or patched, and sent nothing")
        job = call.job
        job.schedule_id, job.scheduled_for = self.row.pk, self.occurrence
        if job.idempotency_key is not None:
            job.idempotency_key += f" @ schedule {self.row.pk} {self.occurrence.isoformat()}"
        return call


def run_now(app: App, row: Schedule, job_id: str | None = None) -> Any:
    """Send what a fire would, at once, and leave the next occurrence alone."""
    load_tasks(app)
    check_call(app, row)
    row.now = database_now()
    fire = Fire(app, row, row.now, job_id, values=_values_from_code(app, row))
    fire.build()
    return enqueuing.enqueue(app, fire.call())


def _values_from_code(app: App, row: Schedule) -> dict[str, Any]:
    if not (wanted := code_values.places(row)):
        return {}
    entry = dict(each_entry(app)).get(row.name)
    if not (isinstance(entry, Entry) and wanted <= entry.values.keys()):
        raise ValueError("its arguments come from a beat_schedule entry that is not in this code")
    try:
        return code_values.evaluate(row, entry.values)
    except Exception as error:
        raise ValueError(f"a lazy argument raised {type(error).__name__}") from error
