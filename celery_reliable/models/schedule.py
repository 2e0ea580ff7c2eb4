from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice
from typing import Any, Self
from zoneinfo import ZoneInfoNotFoundError

from celery import current_app
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from ..db.clock import InstantField, Now, database_now, to_utc
from ..db.columns import AnyTextField, ComputedField, ExactCharField, Snapshot, SparseIndex
from ..db.transactions import transaction
from ..policy.cron import MAX_LENGTH, Cron, parse_cron
from ..policy.cron_words import describe_cron
from ..policy.durations import format_duration, to_seconds
from ..policy.keys import digest
from ..policy.timing import MISFIRE_AFTER, Timing, find_zone, in_range
from .base import LedgerModel
from .job import MAX_ID, MAX_NAME
from .schedule_fields import ArgumentsDecoder, ArgumentsEncoder, DurationField, require_storable

MIN_INTERVAL = timedelta(milliseconds=100)
TIMING_FIELDS = ("cron", "both_days", "every", "at", "timezone", "starts_at", "ends_at")
CALL_FIELDS = ("task", "args", "kwargs", "queue", "priority", "options")
#: What people and code define. The other columns are the scheduler's.
DEFINITION = (*CALL_FIELDS, *TIMING_FIELDS, "enabled", "jitter", "misfire", "overlap")
SNAPSHOT = Snapshot(*DEFINITION, "retired")
OFF = "off"


class Misfire(models.TextChoices):
    LATEST = "latest", "fire the latest"
    ALL = "all", "fire each"
    SKIP = "skip", "skip them"


class Overlap(models.TextChoices):
    ALLOW = "allow", "allow"
    SKIP = "skip", "skip the fire"


_MISFIRES, _OVERLAPS = Misfire.values, Overlap.values


def _json(**options: Any) -> "models.JSONField[Any, Any]":
    return models.JSONField(
        encoder=ArgumentsEncoder, decoder=ArgumentsDecoder, null=True, blank=True, **options
    )


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Report an error in this block as the fault of one field."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValidationError({field: str(error)}) from None


class Schedule(LedgerModel):
    """A task to run at times. `name`, `task` and `cron` are enough, in SQL too."""

    id = models.BigAutoField(primary_key=True)
    name = ExactCharField(max_length=MAX_ID, unique=True)
    task = ExactCharField(max_length=MAX_NAME)
    args = _json(default=list, help_text='A JSON list, such as [7, "eu"].')
    kwargs = _json(default=dict, help_text='A JSON object, such as {"dry_run": true}.')
    enabled = models.BooleanField(default=True, db_default=True)

    cron = models.CharField(
        max_length=MAX_LENGTH,
        blank=True,
        default="",
        db_default="",
        help_text="Minute, hour, day of month, month, day of week: 30 2 * * mon-fri.",
    )
    both_days = models.BooleanField(
        "both day fields must match",
        default=False,
        db_default=False,
        help_text="As in Celery's crontab. In cron, a match of either one is enough.",
    )
    every = DurationField(null=True, blank=True, help_text="An interval, such as 90s or 1h30m.")
    at = InstantField(null=True, blank=True, help_text="A single time.")
    timezone = models.CharField(
        "time zone",
        max_length=64,
        blank=True,
        default="",
        db_default="",
        help_text="Empty means the Celery app's.",
    )
    starts_at = InstantField(null=True, blank=True)
    ends_at = InstantField(null=True, blank=True)
    jitter = DurationField(null=True, blank=True, help_text="Delay each job by up to this much.")
    misfire = models.CharField(
        max_length=16,
        choices=Misfire,
        default="latest",
        db_default="latest",
        help_text="For occurrences that are found over a minute late.",
    )
    overlap = models.CharField(
        max_length=16,
        choices=Overlap,
        default="allow",
        db_default="allow",
        help_text="When an earlier job of this schedule has not ended.",
    )

    queue = ExactCharField(max_length=MAX_NAME, blank=True, default="", db_default="")
    priority = models.PositiveSmallIntegerField(null=True, blank=True)
    options = _json(default=dict, help_text='For apply_async, such as {"expires": 3600}.')

    created_at = InstantField(db_default=Now(), editable=False)
    next_fire_at = InstantField(null=True, editable=False, db_index=True)
    last_fired_at = InstantField(null=True, editable=False)
    last_error = AnyTextField(default="", db_default="", editable=False)
    #: The digest of the timing that `next_fire_at` was worked out for.
    planned_for = models.CharField(max_length=32, default="", db_default="", editable=False)
    #: The definition that a beat last checked. The database itself compares it with the row,
    #: so that an edit made by any means is found by index.
    checked = AnyTextField(default="", db_default="", editable=False)
    edited = ComputedField(
        expression=models.Case(models.When(checked=SNAPSHOT, then=0), default=1),
        output_field=models.SmallIntegerField(),
        db_persist=True,
    )
    #: For a row from `beat_schedule`: what the code said when it was last applied.
    declared = AnyTextField(null=True, editable=False)
    declared_digest = models.CharField(max_length=32, null=True, editable=False)
    #: It came from code that no living beat runs.
    retired = models.BooleanField(default=False, db_default=False, editable=False)

    now: datetime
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
        )

    def __str__(self) -> str:
        return self.name

    def save(self, **kwargs: Any) -> None:
        """Refuse a wrong timing, and never write back a stale copy of the scheduler's columns."""
        self.clean()
        if kwargs.get("update_fields") is not None:
            super().save(**kwargs)
            return
        with transaction():
            stored = Schedule.objects.select_for_update().filter(pk=self.pk).first()
            now = database_now()
            if stored:
                self._keep_scheduler_columns(stored)
            elif not isinstance(self.created_at, datetime):
                self.created_at = now
            if stored is None or stored.at != self.at:
                self.require_a_fire(now)
            self.plan(now)
            super().save(**kwargs)
        self._loaded_next_fire_at = self.next_fire_at

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        row = super().from_db(*args, **kwargs)
        row._loaded_next_fire_at = row.__dict__.get("next_fire_at")
        return row

    def refresh_from_db(self, *args: Any, **kwargs: Any) -> None:
        before = self.__dict__.get("next_fire_at")
        super().refresh_from_db(*args, **kwargs)
        if self.__dict__.get("next_fire_at") != before:
            self._loaded_next_fire_at = self.next_fire_at

    def _keep_scheduler_columns(self, stored: "Schedule") -> None:
        if self.next_fire_at == self._loaded_next_fire_at:
            self.next_fire_at = stored.next_fire_at
        for field in self._meta.concrete_fields:
            if not field.editable and field.name not in ("next_fire_at", "edited"):
                setattr(self, field.name, getattr(stored, field.name))

    def require_a_fire(self, now: datetime) -> None:
        """For a new row or a new `at`. Moving `ends_at` back is a fair way to stop an old one."""
        since = now - MISFIRE_AFTER
        if not self.enabled or self.timing().after(since):
            return
        if self.at and self.at <= since:
            raise ValidationError({"at": "this time has passed, so it never fires"})
        if self.at and self.starts_at and self.at < self.starts_at:
            raise ValidationError({"at": "this is before starts_at, so it never fires"})
        raise ValidationError({"ends_at": "it ends before its next time, so it never fires"})

    def clean(self) -> None:
        for name in ("name", "task", "queue", "cron", "timezone", "misfire", "overlap"):
            setattr(self, name, str(getattr(self, name) or "").strip())
        self.misfire, self.overlap = self.misfire.lower(), self.overlap.lower()
        for name in ("every", "jitter", "at", "starts_at", "ends_at"):
            field: Any = self._meta.get_field(name)
            try:
                value = field.to_python(getattr(self, name))
            except ValidationError as error:
                raise ValidationError({name: error.messages}) from None
            with blame(name):
                setattr(self, name, self._in_utc(value) if isinstance(value, datetime) else value)
        for name in ("args", "kwargs", "options"):
            with blame(name):
                require_storable(getattr(self, name))
        self.timing()
        if self.timezone:
            self.timezone = str(self.zone)

    def _in_utc(self, time: datetime) -> datetime:
        moment = to_utc(in_range(time))
        # With USE_TZ off, every naive time is in TIME_ZONE.
        unsure = settings.USE_TZ and self.timezone and not time.tzinfo
        if unsure and time.replace(tzinfo=self.zone).astimezone(UTC) != moment:
            raise ValueError(f"{time} may be in {self.zone} or in TIME_ZONE: give it a tzinfo")
        return moment

    @property
    def zone(self) -> tzinfo:
        with blame("timezone"):
            try:
                zone: tzinfo = find_zone(self.timezone) if self.timezone else current_app.timezone
            except ZoneInfoNotFoundError:
                raise ValueError(
                    f"the app's zone {current_app.conf.timezone!r} is unknown"
                ) from None
        return zone

    def timing(self) -> Timing:
        """Raises ``ValidationError`` naming the field at fault."""
        rule: Cron | timedelta | datetime
        if bool(self.cron) + (self.every is not None) + (self.at is not None) != 1:
            raise ValidationError({"cron": "give exactly one of cron, every and at"})
        if self.at is not None:
            rule = to_utc(self.at)
        elif self.cron:
            with blame("cron"):
                rule = parse_cron(self.cron, self.both_days)
        else:
            with blame("every"):
                rule = timedelta(seconds=to_seconds(self.every))
                if rule < MIN_INTERVAL:
                    raise ValueError("an interval is at least 100ms")
        if self.misfire not in _MISFIRES:
            raise ValidationError({"misfire": f"{self.misfire!r} is not latest, all or skip"})
        if self.overlap not in _OVERLAPS:
            raise ValidationError({"overlap": f"{self.overlap!r} is not allow or skip"})
        starts_at, ends_at = (time and to_utc(time) for time in (self.starts_at, self.ends_at))
        if starts_at and ends_at and ends_at < starts_at:
            raise ValidationError({"ends_at": "it ends before it starts, so it never fires"})
        created = self.created_at if isinstance(self.created_at, datetime) else datetime.now(UTC)
        return Timing(rule, self.zone, starts_at or created, starts_at, ends_at)

    def plan(self, now: datetime) -> None:
        """Set `next_fire_at` if the timing has changed or the row was switched on or off."""
        timing, before = self.timing(), self.planned_for
        self.planned_for = OFF
        if self.enabled and not self.retired:
            # ends_at is left out, so that moving it loses no occurrence that is already due.
            self.planned_for = digest(repr(timing.rule), str(timing.zone), str(timing.starts_at))
        due = self.next_fire_at
        if self.planned_for == OFF:
            self.next_fire_at = None
        elif due and before in ("", self.planned_for):
            self.next_fire_at = None if timing.ends_at and due > timing.ends_at else due
        else:
            # A row that was written in SQL counts from then, and not from when a beat saw it.
            since = now if before else self.created_at
            if self.at and before not in (OFF, self.planned_for):
                since -= MISFIRE_AFTER
            self.next_fire_at = timing.after(max(since, self.last_fired_at or since))

    def upcoming(self, count: int, after: datetime | None = None) -> list[datetime]:
        """The next `count` occurrences, in UTC. The row need not be saved or enabled."""
        moment = to_utc(after) if after else None
        timing = self.timing()
        return list(islice(timing.following(moment or datetime.now(UTC)), count))

    def describe(self) -> str:
        try:
            rule = self.timing().rule
        except ValidationError:
            return self.cron or "?"
        if isinstance(rule, Cron):
            return describe_cron(rule)
        if isinstance(rule, timedelta):
            return f"Every {format_duration(rule.total_seconds())}"
        return f"Once, at {rule.astimezone(self.zone):%Y-%m-%d %H:%M:%S}"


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
