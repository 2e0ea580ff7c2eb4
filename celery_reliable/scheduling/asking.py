"""Firing rows that need their entry's code: a schedule's own ``is_due``, or lazy arguments.

That code may be slow, or use the database, so it runs in no transaction of ours. One beat leases
the row, runs the code, and then claims the fire if nobody has moved the row on meanwhile.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import QuerySet

from ..conf import settings
from ..db.clock import database_now
from ..db.connections import UNAVAILABLE, close_stale
from ..db.transactions import transaction
from ..integrations.protocols import App
from ..ledger import schedules
from ..models import Schedule, Skip
from ..models.schedule_definition import MIN_INTERVAL
from ..policy.timing import INSTANT, due_occurrences
from . import code_values
from .celery_rules import is_due_since
from .entries import Entry
from .fires import Fire
from .ticking import Apply, Batch, may_fire

#: Seconds until a schedule is asked again, if it raised or named no time.
_USUAL_WAIT = 5
#: As in Celery's beat. The answer may have come from code that a deploy has since replaced.
_LONGEST_WAIT = 300
#: An answer holds for as long as these are what they were when the question was asked.
_ASKED_OF = ("planned_for", "last_occurrence", "next_fire_at", "misfire", "created_at", "ends_at")
#: "It is due" outlasts another beat's "it is not", which may have been made true by our asking.
_DUE_ASKED_OF = ("planned_for", "last_occurrence")


@dataclass
class _Answer:
    row: Schedule
    values: dict[datetime, Mapping[str, Any] | Exception] = field(default_factory=dict)
    #: Seconds until a custom schedule is asked again.
    wait: float = _USUAL_WAIT
    error: Exception | None = None


class Asker:
    def __init__(self, app: App, entries: Mapping[str, Entry], apply: Apply = Fire.build) -> None:
        self.app, self.apply = app, apply
        self.entries = {name: entry for name, entry in entries.items() if entry.runs_code}
        #: Not yet stored, because the row is locked or the database is away. To ask again could
        #: lose a fire, as an ``is_due`` may use up what made it true.
        self.answers: dict[int, _Answer] = {}

    def fire_due(self, at: datetime | None = None) -> int:
        """Returns how many rows it moved on. Tests pretend that it is `at`."""
        count = sum(map(self._store, list(self.answers.values())))
        names = list(self.entries)
        due = schedules.due(names, at).filter(name__in=names).exclude(pk__in=list(self.answers))
        for pk in list(due.values_list("pk", flat=True)) if names else ():
            if row := self._lease(due.filter(pk=pk), at):
                self.answers[pk] = answer = self._ask(row, self.entries[row.name])
                count += self._store(answer)
        return count

    def _lease(self, due: QuerySet[Schedule], at: datetime | None) -> Schedule | None:
        with transaction():
            batch, leased = Batch(self.app), None
            for row in schedules.lock_due(due, at):
                if batch.take(row) and may_fire(row, self.entries):
                    row.leased_until = database_now() + timedelta(seconds=settings().lease)
                    leased = row
            batch.store()
        return leased

    def _ask(self, row: Schedule, entry: Entry) -> _Answer:
        answer = _Answer(row)
        try:
            close_stale()
            for occurrence in self._occurrences(answer, entry):
                try:
                    wanted = entry.values if row.declared else {}
                    answer.values[occurrence] = code_values.evaluate(row, wanted)
                except UNAVAILABLE:
                    raise
                except Exception as error:
                    answer.values[occurrence] = error
        except Exception as error:
            answer.error, answer.wait = error, _USUAL_WAIT
        return answer

    def _occurrences(self, answer: _Answer, entry: Entry) -> list[datetime]:
        row = answer.row
        assert row.next_fire_at is not None
        if not row.is_custom:
            return due_occurrences(row.planned_timing(), row.next_fire_at, row.now, row.misfire)[0]
        if (entry.one_off and row.last_fired_at) or (row.ends_at and row.ends_at < row.now):
            answer.wait = math.inf
            return []
        last = row.handled_until or row.created_at
        is_due, wait = is_due_since(entry.rule, last)
        if isinstance(wait, int | float) and not math.isnan(wait):
            answer.wait = min(max(wait, MIN_INTERVAL.total_seconds()), _LONGEST_WAIT)
        if is_due and entry.one_off:
            answer.wait = 0
        # By this host's clock, which is what the schedule went by: were it ahead of the database's,
        # another beat would find the same sunset still to come.
        return [max(datetime.now(UTC), last + INSTANT)] if is_due else []

    def _store(self, answer: _Answer) -> bool:
        """False if the row is locked."""
        try:
            if not self._try_to_store(answer):
                return False
        except UNAVAILABLE:
            raise
        except Exception:  # it would come again, and stop the other rows for good
            del self.answers[answer.row.pk]
            raise
        del self.answers[answer.row.pk]
        return True

    def _try_to_store(self, answer: _Answer) -> bool:
        asked, rows = answer.row, Schedule.objects.filter(pk=answer.row.pk)
        with transaction():
            batch, locked = Batch(self.app, self.apply), schedules.lock(rows)
            if not locked and rows.exclude(planned_for=schedules.BROKEN).exists():
                return False
            batch.look_for_overlaps(locked)
            for row in locked:
                batch.take(row)
                if row.leased_until == asked.leased_until:
                    row.leased_until = None
                names = _DUE_ASKED_OF if asked.is_custom and answer.values else _ASKED_OF
                same = all(getattr(row, name) == getattr(asked, name) for name in names)
                if same and code_values.places(row) <= code_values.places(asked):
                    self._move_on(batch, row, answer)
            batch.store()
        return True

    def _move_on(self, batch: Batch, row: Schedule, answer: _Answer) -> None:
        if answer.error is not None:  # it stays due, and rests for a while
            batch.note_error(row, answer.error)
            row.leased_until = row.now + timedelta(seconds=answer.wait)
        elif row.is_custom:
            wait, row.now = answer.wait, max([row.now, *answer.values])
            for occurrence, values in answer.values.items():
                batch.fire(row, occurrence, values, self.entries[row.name].rule)
            failed_fire = Skip.objects.filter(
                schedule=row, reason="broken", last=row.last_occurrence
            )
            if not answer.values and row.last_error and not failed_fire.exists():
                batch.check(row)
            again = None if wait == math.inf else row.now + timedelta(seconds=wait)
            row.next_fire_at = again and row.planned_timing().after(again - INSTANT)
        else:
            row.now = answer.row.now
            batch.advance(row, answer.values)
