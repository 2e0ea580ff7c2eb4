"""One beat's pass over the rows. The claim, the advance and the job are one transaction."""

import logging
import time
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any

from ..broker.recording import settled_config
from ..db.connections import UNAVAILABLE, after_commit
from ..db.transactions import transaction
from ..ledger import events, schedules
from ..models import Schedule, Skip
from ..policy.ids import fire_id
from ..policy.text import MAX_ERROR, printable, storable
from ..policy.timing import due_occurrences, jitter_offset
from ..task import enqueuing
from ..task.calls import Call
from .fires import build_fire, check_call, explain

logger = logging.getLogger("celery_reliable")

#: A batch ends early past these, to stay well inside the server's idle timeout.
_MOST_FIRES, _MOST_SECONDS = 1000, 1.0


def review_edited(app: Any) -> int:
    """Check and plan a batch of new or edited rows. Returns how many."""
    with transaction():
        rows = _Batch(app).within_time(schedules.lock_edited())
        reviewed = [_review(app, row) for row in rows]
        schedules.store(reviewed)
    return len(reviewed)


def fire_due(app: Any, declared: Collection[str], at: datetime | None = None) -> int:
    """Claim and fire a batch of due rows. Returns how many rows. Tests pretend that it is `at`."""
    with transaction(), settled_config(app):
        rows = schedules.lock_due(declared, at)
        batch = _Batch(app)
        batch.busy = schedules.with_unfinished_jobs([r.pk for r in rows if r.overlap == "skip"])
        handled = [batch.handle(row) for row in batch.within_time(rows)]
        schedules.store(handled)
        Skip.objects.bulk_create(batch.skips)
        if batch.calls:
            enqueuing.store_all(app, batch.calls)
    return len(handled)


class _Batch:
    def __init__(self, app: Any) -> None:
        self.app = app
        self.calls: list[Call] = []
        self.skips: list[Skip] = []
        self.busy: set[int] = set()

    def within_time(self, rows: list[Schedule]) -> Any:
        deadline = time.monotonic() + _MOST_SECONDS
        for row in rows:
            yield row
            if len(self.calls) >= _MOST_FIRES or time.monotonic() > deadline:
                return

    def handle(self, row: Schedule) -> Schedule:
        if row.edited:
            _review(self.app, row)
        if row.next_fire_at is None or row.next_fire_at > row.now:
            return row
        try:
            timing = row.timing()
            occurrences, missed = due_occurrences(timing, row.next_fire_at, row.now, row.misfire)
            row.next_fire_at = timing.after(row.now)
        except Exception as error:
            _shelve(row, error)
            return row
        if missed:
            self._skip(row, missed.first, missed.last, missed.count, "misfire")
        for occurrence in occurrences:
            if row.last_fired_at is None or occurrence > row.last_fired_at:
                self._fire(row, occurrence)
        return row

    def _fire(self, row: Schedule, occurrence: datetime) -> None:
        if row.pk in self.busy:
            self._skip(row, occurrence, occurrence, 1, "overlap")
            return
        try:
            if row.last_error:  # a deploy may have mended it
                check_call(self.app, row)
            delay = jitter_offset(row.name, occurrence, row.jitter) if row.jitter else timedelta()
            job_id = fire_id(row.pk, row.created_at, occurrence)
            self.calls.append(build_fire(self.app, row, occurrence, row.now, job_id, delay))
        except UNAVAILABLE:
            raise
        except Exception as error:
            _blame(row, error)
            self._skip(row, occurrence, occurrence, 1, "broken")
            return
        row.last_fired_at, row.last_error = occurrence, ""
        if row.overlap == "skip":
            self.busy.add(row.pk)
        events.fired(row.name, job_id, row.task, occurrence)

    def _skip(
        self, row: Schedule, first: datetime, last: datetime, count: int | None, reason: str
    ) -> None:
        self.skips.append(
            Skip(schedule_id=row.pk, first=first, last=last, count=count, reason=reason)
        )


def _review(app: Any, row: Schedule) -> Schedule:
    try:
        row.plan(row.now)
    except Exception as error:
        _shelve(row, error)
        return row
    try:
        check_call(app, row)
        row.last_error = ""
    except Exception as error:
        _blame(row, error)
    return row


def _shelve(row: Schedule, error: Exception) -> None:
    """A row with no valid timing has no occurrences until it is edited."""
    row.next_fire_at, row.planned_for = None, schedules.BROKEN
    _blame(row, error)


def _blame(row: Schedule, error: Exception) -> None:
    text = storable(explain(error), MAX_ERROR)
    if text != row.last_error:
        row.last_error = text
        after_commit(
            lambda: logger.error("Schedule %s is broken: %s", printable(row.name), printable(text))
        )
