"""The log line, signal and count that follow a change, once it has committed."""

import logging
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from django.db import Error

from .. import signals
from ..db.connections import after_commit, close_stale, connection, is_private
from ..db.retries import in_caller
from ..db.statements import execute
from ..models import Job, Schedule, Tally
from ..policy.text import printable

logger = logging.getLogger("celery_reliable")

_ONE_MORE = "UPDATE celery_reliable_tally SET count = count + 1 WHERE name = %s"


def retrying(job: Job, wait: float) -> None:
    line = "Job %s failed attempt %d and runs again in %.1f s: %s"
    values = (job, job.attempts, wait, job.error)
    _emit("job_retrying", logging.WARNING, line, values, **_about(job), wait=wait)


def recovered(job: Job, attempt: int) -> None:
    _count("recoveries")
    line = "Job %s was recovered after attempt %d: %s"
    _emit("job_recovered", logging.WARNING, line, (job, attempt, job.error), **_about(job))


def gave_up(job: Job, *, logged_by_celery: bool) -> None:
    _count("give_ups")
    level = logging.WARNING if logged_by_celery else logging.ERROR  # one event per give-up
    line = "Job %s gave up (%s) after %d %s: %s"
    attempts = "attempt" if job.attempts == 1 else "attempts"
    values = (job, job.reason, job.attempts, attempts, job.error)
    _emit("job_gave_up", level, line, values, **_about(job), reason=job.reason)


def breaker_changed(key: str, state: str, job_id: str | None) -> None:
    cause = f"after job {job_id}" if job_id else "after a reset"
    line, values = "Breaker %s is %s %s", (key, state, cause)
    _emit("breaker_changed", logging.WARNING, line, values, key=key, state=state, job_id=job_id)


def fired(row: Schedule, job_id: str, task: str, occurrence: datetime) -> None:
    line, values = "Schedule %s fired for %s: job %s[%s]", (str(row), occurrence, task, job_id)
    named = {"job_id": job_id, "task": task, "schedule": row.name, "scheduled_for": occurrence}
    _emit("schedule_fired", logging.INFO, line, values, **named)


def _about(job: Job) -> dict[str, object]:
    return {"job_id": job.id, "task": job.task, "attempts": job.attempts, "error": job.error}


def _emit(signal: str, level: int, line: str, values: tuple[object, ...], **named: object) -> None:
    shown = [value if isinstance(value, int | float) else printable(value) for value in values]
    announce = partial(_announce, signal, level, line, shown, named, is_private())
    after_commit(partial(in_caller, announce))


def _announce(
    name: str, level: int, line: str, values: list[Any], named: dict[str, object], ours: bool
) -> None:
    logger.log(level, line, *values)
    if (signal := getattr(signals, name)).has_listeners():
        signal.send_robust(Job, **named)
        if ours:  # so no request or task will close what a receiver has opened
            close_stale()


def _count(name: str) -> None:
    def add() -> None:  # after the commit, so that no transaction holds this shared row
        with suppress(Error):
            while not execute(_ONE_MORE, [name], hot=True).rowcount:
                Tally.objects.bulk_create([Tally(name=name)], ignore_conflicts=True)

    connection().on_commit(add)
