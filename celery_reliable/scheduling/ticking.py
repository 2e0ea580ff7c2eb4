"""One beat's pass over the rows. The claim, the advance and the job are one transaction."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError

from ..db.connections import UNAVAILABLE, after_commit
from ..db.transactions import transaction
from ..enqueue import enqueuing
from ..enqueue.calls import Call
from ..integrations.config import settled_config
from ..integrations.protocols import App
from ..ledger import events, schedules
from ..models import Schedule, Skip
from ..policy.ids import fire_id
from ..policy.text import MAX_ERROR, printable, storable
from ..policy.timing import due_occurrences, jitter_offset
from .checking import check_call, explain_call
from .entries import Entry
from .fires import Fire

logger = logging.getLogger("celery_reliable")

#: A batch ends early past these, to stay well inside the server's idle timeout.
_MOST_FIRES, _MOST_SECONDS = 1000, 1.0
#: A time in a fixture may have been cut to this.
_ROUNDING = timedelta(milliseconds=1)

#: Leads to `Fire.build`. In a beat, that is Celery's ``apply_entry``.
Apply = Callable[[Fire], object]
#: By occurrence: the values that an entry's code gave, or the error that it raised.
Values = Mapping[datetime, Mapping[str, Any] | Exception]


def review_edited(app: App) -> int:
    """Check and plan a batch of new or edited rows. Returns how many."""
    with transaction():
        batch = Batch(app)
        for row in batch.within_time(schedules.lock_edited()):
            batch.take(row)
        return batch.store()


def move_to_app_zone(app: App, declared: Collection[str], zone: str) -> bool:
    """Plan the rows that follow the app's zone, which was `zone`. False if some were locked."""
    rows = schedules.ours(declared).filter(planned_zone=zone).order_by("planned_zone")
    while True:
        with transaction():
            batch = Batch(app)
            for row in batch.within_time(schedules.lock(rows)):
                row.edited = 1
                batch.take(row, Schedule.plan_in_app_zone)
            if not batch.store():
                return not rows.exists()


def fire_due(
    app: App, entries: Mapping[str, Entry], at: datetime | None = None, apply: Apply = Fire.build
) -> int:
    """Claim and fire a batch of due rows. Returns how many rows. Tests pretend that it is `at`."""
    with transaction(), settled_config(app):
        due = schedules.due(list(entries), at)
        if with_code := [name for name, entry in entries.items() if entry.runs_code]:
            due = due.exclude(name__in=with_code)
        rows = schedules.lock_due(due, at)
        batch = Batch(app, apply)
        batch.look_for_overlaps(rows)
        for row in batch.within_time(rows):
            if (
                (row.edited or may_fire(row, entries))
                and batch.take(row)
                and may_fire(row, entries)
            ):
                batch.advance(row)
        return batch.store()


def may_fire(row: Schedule, entries: Mapping[str, Entry]) -> bool:
    return not row.declared or row.name not in entries or entries[row.name].serves(row)


class Batch:
    """What one transaction does to the rows that it has locked."""

    def __init__(self, app: App, apply: Apply = Fire.build) -> None:
        self.app, self.apply = app, apply
        self.rows: list[Schedule] = []
        self.calls: list[Call] = []
        self.skips: list[Skip] = []
        self.fires: Counter[int] = Counter()
        self.busy: set[int] = set()

    def look_for_overlaps(self, rows: list[Schedule]) -> None:
        self.busy = schedules.with_unfinished_jobs([r.pk for r in rows if r.overlap == "skip"])

    def within_time(self, rows: list[Schedule]) -> Iterator[Schedule]:
        deadline = time.monotonic() + _MOST_SECONDS
        for row in rows:
            yield row
            if len(self.calls) >= _MOST_FIRES or time.monotonic() > deadline:
                return

    def take(self, row: Schedule, plan: Callable[..., None] = Schedule.plan) -> bool:
        """Review the row if it was edited. Returns whether it is due."""
        self.rows.append(row)
        if row.edited or (row.custom and not row.declared_digest):
            self._review(row, plan)
        return row.next_fire_at is not None and row.next_fire_at <= row.now

    def store(self) -> int:
        schedules.store(self.rows, self.fires)
        schedules.mark_checked(self.rows)
        Skip.objects.bulk_create(self.skips)
        if self.calls:
            enqueuing.store_all(self.app, self.calls)
        return len(self.rows)

    def _review(self, row: Schedule, plan: Callable[..., None]) -> None:
        if row.drop_foreign_origin():
            schedules.store_origin(row)
        try:
            plan(row, row.now)
        except Exception as error:
            self._shelve(row, error)
        else:
            self.check(row)

    def check(self, row: Schedule) -> None:
        try:
            check_call(self.app, row)
            if row.at and row.enabled and row.at + _ROUNDING < (row.handled_until or row.at):
                raise ValidationError({"at": "this is before its last fire, so it never fires"})
            row.last_error = ""
        except Exception as error:
            self.note_error(row, error)

    def advance(self, row: Schedule, values: Values | None = None) -> None:
        """Fire or skip the occurrences of a due row, and move it on to its next one."""
        assert row.next_fire_at is not None
        try:
            timing = row.planned_timing()
            occurrences, missed = due_occurrences(timing, row.next_fire_at, row.now, row.misfire)
            row.next_fire_at = timing.after(row.now)
        except Exception as error:
            self._shelve(row, error)
            return
        if missed:
            self._skip(row, missed.first, missed.last, missed.count, "misfire")
        for occurrence in occurrences:
            if row.last_fired_at is None or occurrence > row.last_fired_at:
                self.fire(row, occurrence, values[occurrence] if values else {})

    def fire(
        self,
        row: Schedule,
        occurrence: datetime,
        values: Mapping[str, Any] | Exception,
        rule: Any = None,
    ) -> None:
        if row.pk in self.busy:
            self._skip(row, occurrence, occurrence, 1, "overlap")
            return
        fire = None
        try:
            if row.last_error:  # a deploy may have fixed it
                check_call(self.app, row)
            if isinstance(values, Exception):
                raise values
            delay = jitter_offset(row.name, occurrence, row.jitter) if row.jitter else timedelta()
            job_id = fire_id(row.pk, row.created_at, occurrence)
            fire = Fire(self.app, row, occurrence, job_id, delay, values)
            if rule is not None:
                fire.schedule = rule
            self.apply(fire)
            self.calls.append(fire.call())
        except Exception as error:
            if isinstance(error, UNAVAILABLE) and error is not values:
                raise
            self.note_error(row, error, fire)
            self._skip(row, occurrence, occurrence, 1, "broken")
            return
        row.last_fired_at, row.last_occurrence, row.last_error = occurrence, occurrence, ""
        self.fires[row.pk] += 1
        if row.overlap == "skip":
            self.busy.add(row.pk)
        events.fired(row, job_id, row.task, occurrence)

    def _skip(
        self, row: Schedule, first: datetime, last: datetime, count: int | None, reason: str
    ) -> None:
        row.last_occurrence = max(last, row.last_occurrence or last)
        self.skips.append(
            Skip(schedule_id=row.pk, first=first, last=last, count=count, reason=reason)
        )

    def _shelve(self, row: Schedule, error: Exception) -> None:
        """A row with no valid timing has no occurrences until it is edited, or a beat starts."""
        row.next_fire_at, row.planned_for, row.planned_zone = None, schedules.BROKEN, ""
        self.note_error(row, error)

    def note_error(self, row: Schedule, error: Exception, fire: Fire | None = None) -> None:
        text = storable(explain_call(self.app, fire or row, error), MAX_ERROR)
        if text != row.last_error:
            row.last_error, shown = text, (printable(str(row)), printable(text))
            after_commit(lambda: logger.error("Schedule %s is broken: %s", *shown))
