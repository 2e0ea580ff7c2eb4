"""When a schedule occurs, and which of its overdue occurrences fire."""

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from .cron import Cron, readings

MISFIRE_AFTER = timedelta(seconds=60)
#: The most missed occurrences that ``misfire="all"`` makes up for.
MISFIRE_CAP = 1000

_INSTANT = timedelta(microseconds=1)


@cache
def zone_names() -> dict[str, str]:
    """By lower-case name. Cached, because listing them reads the whole zone database."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def find_zone(name: str) -> ZoneInfo:
    """An IANA zone, in any case and with spaces for underscores."""
    found = zone_names().get("_".join(name.lower().split()))
    if not found:
        raise ValueError(f"{name!r} is not an IANA time zone such as 'Europe/Paris'")
    return ZoneInfo(found)


def in_range(time: datetime) -> datetime:
    """Refuse the ends of the calendar, which some zones cannot express."""
    if not MINYEAR < time.year < MAXYEAR:
        raise ValueError(f"a year is from {MINYEAR + 1} to {MAXYEAR - 1}, not {time.year}")
    return time


def place(wall: datetime, zone: tzinfo) -> datetime:
    """A wall-clock time in UTC. Raises ``ValueError`` if the zone has it twice, or not at all."""
    first, second = readings(in_range(wall), zone)
    if first != second:
        raise ValueError(f"The clocks change at {wall} in {zone}, so give that time in UTC.")
    return first


@dataclass(frozen=True)
class Timing:
    #: A cron expression, an interval, or a single time.
    rule: Cron | timedelta | datetime
    zone: tzinfo
    #: Where an interval counts from, so that it cannot drift.
    anchor: datetime
    starts_at: datetime | None = None
    ends_at: datetime | None = None

    def after(self, moment: datetime) -> datetime | None:
        """The first occurrence later than `moment`, in UTC."""
        moment = moment.astimezone(UTC)
        if self.starts_at:
            moment = max(moment, self.starts_at - _INSTANT)
        if isinstance(self.rule, Cron):
            found = self.rule.after(moment, self.zone)
        elif isinstance(self.rule, timedelta):
            found = self.anchor + self.rule * ((moment - self.anchor) // self.rule + 1)
        else:
            found = self.rule if self.rule > moment else None
        return None if found and self.ends_at and found > self.ends_at else found

    def following(self, moment: datetime, until: datetime | None = None) -> Iterator[datetime]:
        found = self.after(moment)
        while found and (until is None or found <= until):
            yield found
            found = self.after(found)


@dataclass(frozen=True)
class Missed:
    """A run of occurrences that the misfire policy skips."""

    first: datetime
    last: datetime
    #: None when there are too many to count.
    count: int | None


def due_occurrences(
    timing: Timing, first: datetime, now: datetime, misfire: str
) -> tuple[list[datetime], Missed | None]:
    """Split the occurrences from `first` to `now` into those that fire and those that do not."""
    late_before = now - MISFIRE_AFTER
    if first >= late_before:
        return [first, *timing.following(first, now)], None
    on_time = list(timing.following(late_before - _INSTANT, now))
    late, complete = _newest(timing, first, late_before - _INSTANT, MISFIRE_CAP + 1)
    # Under "latest", an occurrence that is on time is itself the latest.
    keep = {"all": MISFIRE_CAP, "latest": 0 if on_time else 1, "skip": 0}[misfire]
    skipped = late[: max(len(late) - keep, 0)]
    missed = Missed(first, skipped[-1], len(skipped) if complete else None) if skipped else None
    return late[len(skipped) :] + on_time, missed


def _newest(
    timing: Timing, first: datetime, last: datetime, count: int
) -> tuple[list[datetime], bool]:
    """The newest `count` occurrences, and whether that is all. Never walks a whole long outage."""
    found: list[datetime] = []
    window = MISFIRE_AFTER
    while last > first and len(found) < count:
        start = max(first, last - window)
        found[:0] = deque(timing.following(start, last), maxlen=count)
        last, window = start, window * 2
    if len(found) < count:
        return [first, *found], True
    return found[-count:], False


def jitter_offset(name: str, occurrence: datetime, jitter: timedelta) -> timedelta:
    """A delay from 0 to `jitter` that every beat agrees on."""
    seed = f"{name}@{occurrence.astimezone(UTC).isoformat()}".encode()
    return jitter * (int.from_bytes(hashlib.sha256(seed).digest()[:6]) / 2**48)
