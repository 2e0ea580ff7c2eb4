"""The log line, signal and count that follow a change, once it has committed."""

import logging
from contextlib import suppress
from datetime import datetime

from django.db import Error
from django.db.models import F
from django.dispatch import Signal

from .. import signals
from ..db.connections import after_commit, close_stale, connection, is_private
from ..models import Job, Schedule, Tally
from ..policy.text import printable

logger = logging.getLogger("celery_reliable")


def retrying(job: Job, wait: float) -> None:
    line = "Job %s failed attempt %d and runs again in %.1f s: %s"
    values = (job, job.attempts, wait, job.error)
    _emit(signals.job_retrying, logging.WARNING, line, values, **_about(job), wait=wait)


def recovered(job: Job) -> None:
    _count("recoveries")
    line = "Job %s was recovered after attempt %d: %s"
    _emit(
        signals.job_recovered, logging.WARNING, line, (job, job.attempts, job.error), **_about(job)
    )


def gave_up(job: Job, *, logged_by_celery: bool) -> None:
    _count("give_ups")
    level = logging.WARNING if logged_by_celery else logging.ERROR  # one event per give-up
    line = "Job %s gave up (%s) after %d attempts: %s"
    values = (job, job.reason, job.attempts, job.error)
    _emit(signals.job_gave_up, level, line, values, **_about(job), reason=job.reason)


def breaker_changed(key: str, state: str, job_id: str | None) -> None:
    cause = f"after job {job_id}" if job_id else "after a reset"
    line, values = "Breaker %s is %s %s", (key, state, cause)
    _emit(
        signals.breaker_changed, logging.WARNING, line, values, key=key, state=state, job_id=job_id
    )


def fired(row: Schedule, job_id: str, task: str, occurrence: datetime) -> None:
    line, values = "Schedule %s fired for %s: job %s[%s]", (str(row), occurrence, task, job_id)
    named = {"job_id": job_id, "task": task, "schedule": row.name, "scheduled_for": occurrence}
    _emit(signals.schedule_fired, logging.INFO, line, values, **named)


def _about(job: Job) -> dict[str, object]:
    return {"job_id": job.id, "task": job.task, "attempts": job.attempts, "error": job.error}


def _emit(
    signal: Signal, level: int, line: str, values: tuple[object, ...], **named: object
) -> None:
    in_background = is_private()

    def emit() -> None:
        if logger.isEnabledFor(level):
            logger.log(
                level, line, *(v if isinstance(v, int | float) else printable(v) for v in values)
            )
        if signal.has_listeners():
            signal.send_robust(Job, **named)
            if in_background:
                close_stale()

    after_commit(emit)


def _count(name: str) -> None:
    def add() -> None:  # after the commit, so that no transaction holds this shared row
        with suppress(Error):
            while not Tally.objects.filter(name=name).update(count=F("count") + 1):
                Tally.objects.bulk_create([Tally(name=name)], ignore_conflicts=True)

    connection().on_commit(add)
