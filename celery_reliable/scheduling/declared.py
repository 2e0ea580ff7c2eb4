"""Keeping rows in step with the code and the settings of the living beats."""

import logging
from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet

from ..db.clock import Now, database_now
from ..db.transactions import transaction
from ..integrations.protocols import App
from ..ledger import processes, schedules
from ..models import Process, Schedule
from ..models.schedule_fields import from_json
from ..policy.keys import digest
from ..policy.text import printable
from . import ticking
from .entries import Entry

logger = logging.getLogger("celery_reliable")

Definition = dict[str, Any]
_RULE = ("cron", "both_days", "every", "at", "custom")
#: A beat that starts asks custom schedules afresh, as their code may have changed. But many
#: beats that start together must not fire one that is always due many times.
_ASK_AGAIN_AFTER = timedelta(minutes=1)


def declaration(name: str, text: str) -> Definition:
    """The columns that mark a row as coming from this code."""
    return {"declared": text, "declared_digest": digest(name, text), "retired": False}


class Declared:
    """What a beat declares is applied when it starts. Another beat's version of an entry, or of
    the app's zone, then stands for as long as a beat of that version lives.
    """

    def __init__(self, app: App, entries: dict[str, Entry]) -> None:
        self.app, self.entries = app, entries
        self.digests = {name: digest(name, entry.text) for name, entry in entries.items()}
        #: Not yet applied since this beat started.
        self.fresh, self.zone_is_fresh, self.is_new = set(entries), True, True

    @property
    def holding(self) -> list[str]:
        return [*map(digest, self.entries), *self.digests.values(), _held(app_zone(self.app))]

    def reconcile(self, *, may_retire: bool) -> None:
        if self.is_new:  # what broke them may have been the last deploy
            Schedule.objects.filter(next_fire_at=None, planned_for=schedules.BROKEN).update(
                checked=""
            )
            self.is_new = False
        # Rows first: a beat reports what it declares before it applies that.
        zones = set(schedules.planned_zones()) - {app_zone(self.app)}
        rows = Schedule.objects.filter(declared_digest__isnull=False)
        versions = list(rows.values_list("name", "declared_digest", "retired"))
        holdings = processes.living(Process.BEAT).values_list("holding", flat=True)
        living = {held for holding in holdings for held in holding}
        left = [z for z in zones if self.zone_is_fresh or _held(z) not in living]
        moved = [ticking.move_to_app_zone(self.app, list(self.entries), zone) for zone in left]
        self.zone_is_fresh &= not all(moved)
        stale, orphans = set(), []
        for name, applied, retired in versions:
            if name in self.entries:
                if retired or (applied != self.digests[name] and applied not in living):
                    stale.add(name)
            elif may_retire and not retired and digest(name) not in living:
                orphans.append(name)
        for name in sorted(self.fresh | stale):
            if self._apply(name):
                self.fresh.discard(name)
        if orphans:
            with transaction():
                free = rows.filter(name__in=orphans).select_for_update(skip_locked=True)
                Schedule.objects.filter(pk__in=list(free.values_list("pk", flat=True))).update(
                    retired=True
                )

    def _apply(self, name: str) -> bool:
        """False if the row is locked just now."""
        entry, named = self.entries[name], Schedule.objects.filter(name=name)
        fields, mark = from_json(entry.text), declaration(name, entry.text)
        if not named.exists():
            row = Schedule(name=name, **{"created_at": Now()} | entry.history, **fields, **mark)
            Schedule.objects.bulk_create([row], ignore_conflicts=True)
        with transaction():
            locked = named.select_for_update(skip_locked=True)
            found = list(locked.values_list("declared", "retired", "last_fired_at"))
            if not found:
                return False
            applied, retired, last_fired_at = found[0]
            if applied is None:
                logger.warning(
                    "The beat_schedule entry %s is ignored: a row of that name was made by hand",
                    printable(name),
                )
                return True
            if applied != entry.text or retired:
                named.update(**_changes(from_json(applied), fields), **mark)
            if entry.rule is not None:
                _ask_soon(named, last_fired_at)
        return True


def app_zone(app: App) -> str:
    """As `Schedule.planned_zone` names it."""
    return str(app.timezone)[:64]


def _held(zone: str) -> str:
    return digest("zone", zone, "")


def _ask_soon(row: QuerySet[Schedule], last_fired_at: datetime | None) -> None:
    now = database_now()
    soon = max(now, last_fired_at + _ASK_AGAIN_AFTER) if last_fired_at else now
    asked = row.filter(cron="", every=None, at=None).exclude(starts_at__gt=soon)
    asked.filter(next_fire_at__gt=soon).update(next_fire_at=soon)


def _changes(old: Definition, new: Definition) -> Definition:
    """Only what the code itself changed, so that a person's edits of other fields survive."""
    blank = Schedule()
    old, new = (
        {k: side.get(k, getattr(blank, k)) for k in {*old, *new, *_RULE}} for side in (old, new)
    )
    changed = {key: value for key, value in new.items() if value != old[key]}
    if changed.keys() & set(_RULE):
        changed |= {key: new[key] for key in _RULE}
    return changed
