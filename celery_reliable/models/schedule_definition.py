"""What people and code say of a schedule, and what that means."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

from celery import current_app
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from ..db.clock import Now, to_utc
from ..db.columns import AnyTextField, ExactCharField
from ..policy.cron import MAX_LENGTH, Cron, parse_cron
from ..policy.cron_words import describe_cron
from ..policy.durations import format_duration, to_seconds
from ..policy.times import find_zone, in_range
from ..policy.timing import Timing
from .base import MAX_ID, MAX_NAME, LedgerModel
from .schedule_fields import ArgumentsField, DurationField, TimeField, to_json

MIN_INTERVAL = timedelta(milliseconds=100)
TIMING_FIELDS = ("cron", "both_days", "every", "at", "timezone", "starts_at", "ends_at")
CALL_FIELDS = ("task", "args", "kwargs", "queue", "priority", "options")
#: What people and code define. The other columns are the scheduler's.
DEFINITION = (*CALL_FIELDS, *TIMING_FIELDS, "enabled", "jitter", "misfire", "overlap")


class Misfire(models.TextChoices):
    LATEST = "latest", "fire the latest"
    ALL = "all", "fire each"
    SKIP = "skip", "skip them"


class Overlap(models.TextChoices):
    ALLOW = "allow", "allow"
    SKIP = "skip", "skip the fire"


_MISFIRES, _OVERLAPS = Misfire.values, Overlap.values


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Report an error in this block as the fault of one field."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValidationError({field: str(error)}) from None


class ScheduleDefinition(LedgerModel):
    id = models.BigAutoField(primary_key=True)
    name = ExactCharField(max_length=MAX_ID, unique=True)
    task = ExactCharField(max_length=MAX_NAME)
    description = AnyTextField(blank=True, default="", db_default="")
    args = ArgumentsField(default=list, help_text='A JSON list, such as [7, "eu"].')
    kwargs = ArgumentsField(default=dict, help_text='A JSON object, such as {"dry_run": true}.')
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
    at = TimeField(null=True, blank=True, help_text="A single time.")
    timezone = models.CharField(
        "time zone",
        max_length=64,
        blank=True,
        default="",
        db_default="",
        help_text="Empty means the Celery app's.",
    )
    starts_at = TimeField(null=True, blank=True)
    ends_at = TimeField(null=True, blank=True)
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
    options = ArgumentsField(default=dict, help_text='For apply_async, such as {"expires": 3600}.')

    created_at = TimeField(db_default=Now(), editable=False)
    #: Names the schedule class whose ``is_due`` decides, if there is no cron, every or at.
    custom = ExactCharField(max_length=MAX_NAME, default="", db_default="", editable=False)

    class Meta(LedgerModel.Meta):
        abstract = True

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
                to_json(getattr(self, name))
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

    @property
    def is_custom(self) -> bool:
        return bool(self.custom) and not self.cron and self.every is None and self.at is None

    def timing(self) -> Timing:
        """Raises ``ValidationError`` naming the field at fault."""
        rule: Cron | timedelta | datetime | None
        if self.is_custom:
            rule = None
        elif bool(self.cron) + (self.every is not None) + (self.at is not None) != 1:
            raise ValidationError({"cron": "give exactly one of cron, every and at"})
        elif self.at is not None:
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

    def upcoming(self, count: int, after: datetime | None = None) -> list[datetime]:
        """The next `count` occurrences, in UTC. The row need not be saved or enabled.

        Those of a custom schedule are not known ahead.
        """
        if self.is_custom:
            return []
        moment = to_utc(after) if after else None
        timing = self.timing()
        return list(islice(timing.following(moment or datetime.now(UTC)), count))

    def describe(self) -> str:
        try:
            rule = self.timing().rule
        except ValidationError:
            return self.cron or "?"
        if rule is None:
            return f"As decided by {self.custom}"
        if isinstance(rule, Cron):
            return describe_cron(rule)
        if isinstance(rule, timedelta):
            return f"Every {format_duration(rule.total_seconds())}"
        return f"Once, at {rule.astimezone(self.zone):%Y-%m-%d %H:%M:%S}"
