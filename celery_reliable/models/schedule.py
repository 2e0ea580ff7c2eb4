"""A schedule's row: its definition, and what the scheduler keeps beside it."""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

from django.core.exceptions import ValidationError
from django.db import models

from ..db.clock import InstantField, Now, database_now
from ..db.columns import AnyTextField, ComputedField, ExactCharField, Snapshot, SparseIndex
from ..db.transactions import transaction
from ..policy.keys import digest
from ..policy.times import EARLIEST, find_zone, refuse_misleading_zone
from ..policy.timing import INSTANT, MISFIRE_AFTER, Timing
from .base import LedgerModel
from .schedule_definition import DEFINITION, ScheduleDefinition, blame
from .schedule_fields import TimeField, from_json, to_json
from .schedule_options import check_options, refuse_passed_expiry

#: What `Schedule.plan` sets.
PLAN = ("next_fire_at", "last_occurrence", "planned_for", "planned_zone")
#: What ties a row to an entry in code.
ORIGIN = ("declared", "declared_digest", "retired", "custom")
#: All that a plan depends on, and the plan itself. So whatever changes either, by any means and
#: even back and forth, leaves a row that a beat has yet to check, or one that it found sound.
SNAPSHOT = Snapshot(
    *("name", *DEFINITION, "retired", "custom", "planned_for"),
    models.ExpressionWrapper(models.Q(next_fire_at__isnull=True), models.BooleanField()),
)
OFF = "off"


#: Worked out from the other columns, and so left out of forms and fixtures.
_DERIVED: dict[str, Any] = {"editable": False, "serialize": False}


class Schedule(ScheduleDefinition):
    """A task to run at times. `name`, `task` and `cron` are enough, in SQL too."""

    last_fired_at = TimeField(null=True, editable=False)
    total_run_count = models.BigIntegerField(default=0, db_default=0, editable=False)
    #: The latest that was fired or skipped. For a custom schedule, its ``last_run_at``.
    last_occurrence = TimeField(null=True, editable=False)

    #: For a row from `beat_schedule`: what the code said when it was last applied.
    declared = AnyTextField(null=True, editable=False)
    declared_digest = models.CharField(max_length=32, null=True, editable=False, db_column="digest")
    #: It came from code that no living beat runs.
    retired = models.BooleanField(default=False, db_default=False, editable=False)

    #: For a custom schedule, when it is next asked.
    next_fire_at = TimeField(null=True, db_index=True, **_DERIVED)
    last_error = AnyTextField(default="", db_default="", **_DERIVED)
    #: The digest of the timing that `next_fire_at` was worked out for.
    planned_for = models.CharField(max_length=32, default="", db_default="", **_DERIVED)
    #: For a row with no zone of its own, the app's zone that the plan is in.
    planned_zone = ExactCharField(max_length=64, default="", db_default="", **_DERIVED)
    #: One beat is running the entry's code, such as its ``is_due``.
    leased_until = InstantField(null=True, **_DERIVED)
    #: The `SNAPSHOT` that a beat last checked. The database itself compares it with the row,
    #: so that an edit made by any means is found by index.
    checked = AnyTextField(default="", db_default="", **_DERIVED)
    edited = ComputedField(
        expression=models.Case(models.When(checked=SNAPSHOT, then=0), default=1),
        output_field=models.SmallIntegerField(),
        db_persist=True,
        serialize=False,
    )

    now: datetime
    _was_stored = False
    _loaded_next_fire_at: datetime | None = None

    class Meta(LedgerModel.Meta):
        default_permissions = ("add", "change", "delete", "view")
        permissions = (
            ("enable_schedule", "Can enable schedule"),
            ("disable_schedule", "Can disable schedule"),
            ("run_schedule", "Can run schedule now"),
        )
        indexes = (
            models.Index(fields=["edited"], name="reliable_schedule_edited"),
            SparseIndex(fields=["declared_digest"], name="reliable_schedule_declared"),
            models.Index(fields=["planned_zone"], name="reliable_schedule_zone"),
        )

    def __str__(self) -> str:
        """Never with arguments, though Celery names an entry that has no name after its call."""
        task, _, call = self.name.partition("(")
        unnamed = call.strip(")") and f'"task": {to_json(task)}' in (self.declared or "")
        return f"{task}(...)" if unnamed else self.name

    def save(self, **kwargs: Any) -> None:
        """Refuse a wrong row, and never write back a stale copy of the scheduler's columns."""
        self.clean()
        chosen = kwargs.get("update_fields")
        if chosen is not None and not (chosen := set(chosen)):
            return
        with transaction():
            stored = Schedule.objects.select_for_update().filter(pk=self.pk).first()
            now = database_now()
            self.take_over(stored, now)
            row = self
            if stored and chosen:  # what is checked and planned is the row as it will be stored
                row = self._with_other_fields_of(stored, chosen)
                kwargs["update_fields"] = chosen | {*PLAN, *ORIGIN}
            row.check_change(stored, now)
            row.drop_foreign_origin()
            row.plan(now)
            for name in (*PLAN, *ORIGIN):
                setattr(self, name, getattr(row, name))
            super().save(**kwargs)
        self._was_stored, self._loaded_next_fire_at = True, self.next_fire_at

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        row = super().from_db(*args, **kwargs)
        row._was_stored, row._loaded_next_fire_at = True, row.__dict__.get("next_fire_at")
        return row

    def refresh_from_db(self, *args: Any, **kwargs: Any) -> None:
        before = self.__dict__.get("next_fire_at")
        super().refresh_from_db(*args, **kwargs)
        if self.__dict__.get("next_fire_at") != before:
            self._loaded_next_fire_at = self.next_fire_at

    def take_over(self, stored: "Schedule | None", now: datetime) -> None:
        """Take the scheduler's columns from the stored row. A copy of another row starts afresh."""
        if source := stored or (Schedule() if self._was_stored else None):
            if self.next_fire_at == self._loaded_next_fire_at:
                self.next_fire_at = self._loaded_next_fire_at = source.next_fire_at
            for field in self._meta.concrete_fields:
                if not field.editable and field.name not in ("next_fire_at", "edited"):
                    setattr(self, field.name, getattr(source, field.name))
        if not isinstance(self.created_at, datetime):
            self.created_at = now

    def _with_other_fields_of(self, stored: "Schedule", chosen: set[str]) -> "Schedule":
        row = copy(self)
        for name in {"name", *DEFINITION} - chosen:
            setattr(row, name, getattr(stored, name))
        return row

    def drop_foreign_origin(self) -> bool:
        """A row from code that was copied or renamed is a hand-made row."""
        is_own = self.declared and self.declared_digest == digest(self.name, self.declared)
        if is_own or not any(getattr(self, name) for name in ORIGIN):
            return False
        self.declared, self.declared_digest, self.retired, self.custom = None, None, False, ""
        return True

    def check_change(self, stored: "Schedule | None", now: datetime) -> None:
        """Refuse what is wrong and new. What the stored row has already may stay."""
        if stored is None or stored.timezone != self.timezone:
            with blame("timezone"):
                refuse_misleading_zone(self.timezone)
        if stored is None or stored.options != self.options:
            self.check_options()
            with blame("options"):
                refuse_passed_expiry(self.options, now)
        # Moving `ends_at` back is a fair way to stop an old row.
        if self.enabled and (stored is None or stored.at != self.at):
            self.require_a_fire(now)

    def check_options(self) -> None:
        """Celery's beat takes any option, so those that the code gave are left alone."""
        given = from_json(self.declared)["options"] if self.declared else {}
        own = self.options if isinstance(self.options, dict) else {}
        with blame("options"):
            check_options(self.options, [name for name in given if own.get(name) == given[name]])

    def require_a_fire(self, now: datetime) -> None:
        since = max(now - MISFIRE_AFTER, self.handled_until or EARLIEST)
        if self.timing().after(since):
            return
        if self.at and self.at <= since:
            raise ValidationError({"at": "this time has passed, so it never fires"})
        if self.at and self.starts_at and self.at < self.starts_at:
            raise ValidationError({"at": "this is before starts_at, so it never fires"})
        raise ValidationError({"ends_at": "it ends before its next time, so it never fires"})

    @property
    def handled_until(self) -> datetime | None:
        """No occurrence up to this time fires."""
        return max(filter(None, (self.last_occurrence, self.last_fired_at)), default=None)

    def planned_timing(self) -> Timing:
        """`timing`, in the zone of the plan, on which processes agree even during a deploy."""
        timing = self.timing()
        if not self.timezone and self.planned_zone not in ("", str(timing.zone)):
            with suppress(ValueError):
                return replace(timing, zone=find_zone(self.planned_zone))
        return timing

    def plan(self, now: datetime) -> None:
        """Bring the `PLAN` in line with the definition. It changes nothing the second time."""
        timing, before, due = self.planned_timing(), self.planned_for, self.next_fire_at
        if not self.enabled or self.retired:
            self.next_fire_at, self.planned_for, self.planned_zone = None, OFF, ""
            return
        self._note_plan(timing)
        if due and before in ("", self.planned_for):
            self.next_fire_at = None if timing.ends_at and due > timing.ends_at else due
            return
        # A row that was written in SQL counts from then, and not from when a beat saw it.
        # A single time that is found late is left to the misfire policy.
        since = EARLIEST if self.at else now if before else self.created_at
        since = max(since, self.handled_until or EARLIEST)
        self.next_fire_at = timing.after(since - INSTANT if self.is_custom else since)
        if self.is_custom and before != self.planned_for:
            self.last_occurrence = since

    def plan_in_app_zone(self, now: datetime) -> None:
        """`plan`, after the app's zone has changed."""
        self.plan(now)
        if self.planned_zone:
            old, timing = self.planned_timing().zone, self.timing()
            self._note_plan(timing)
            if due := self.next_fire_at:
                has_fired = self.handled_until is not None
                self.next_fire_at = timing.moved_from(old, due, now, has_fired=has_fired)

    def _note_plan(self, timing: Timing) -> None:
        # ends_at is left out, so that moving it loses no occurrence that is already due.
        self.planned_for = digest(repr(timing.rule), str(timing.zone), str(timing.starts_at))
        self.planned_zone = "" if self.timezone else str(timing.zone)[:64]


class Skip(LedgerModel):
    """Occurrences in a row that gave no job, and why."""

    id = models.BigAutoField(primary_key=True)
    schedule = models.ForeignKey(Schedule, models.CASCADE, "skips", db_constraint=False)
    first = InstantField()
    last = InstantField()
    #: None when there were too many to count.
    count = models.IntegerField(null=True)
    #: "misfire", "overlap" or "broken".
    reason = models.CharField(max_length=7)
    recorded_at = InstantField(db_default=Now(), db_index=True)

    def __str__(self) -> str:
        return f"{self.reason}: {self.first} to {self.last}"
