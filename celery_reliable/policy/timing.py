"""When a schedule occurs, and which of its overdue occurrences fire."""

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from .cron import Cron
from .times import LATEST

MISFIRE_AFTER = timedelta(seconds=60)
#: The most missed occurrences that ``misfire="all"`` makes up for.
MISFIRE_CAP = 1000

INSTANT = timedelta(microseconds=1)


@dataclass(frozen=True)
class Timing:
    #: A cron expression, an interval, or a single time. None if a class in the project's code
    #: decides, so that any moment may be an occurrence.
    rule: Cron | timedelta | datetime | None
    zone: tzinfo
    #: Where an interval counts from, so that it cannot drift.
    anchor: datetime
    starts_at: datetime | None = None
    ends_at: datetime | None = None

    def after(self, moment: datetime) -> datetime | None:
        """The first occurrence later than `moment`, in UTC."""
        moment = moment.astimezone(UTC)
        if self.starts_at:
            moment = max(moment, self.starts_at - INSTANT)
        try:
            found = self._after(moment)
        except OverflowError:
            return None
        return found if found and found <= (self.ends_at or LATEST) else None

    def _after(self, moment: datetime) -> datetime | None:
        if self.rule is None:
            return moment + INSTANT
        if isinstance(self.rule, Cron):
            return self.rule.after(moment, self.zone)
        if isinstance(self.rule, timedelta):
            return self.anchor + self.rule * ((moment - self.anchor) // self.rule + 1)
        return self.rule if self.rule > moment else None

    def moved_from(
        self, old: tzinfo, due: datetime, now: datetime, *, has_fired: bool
    ) -> datetime | None:
        """What becomes of the next fire, which was planned in another zone.

        As when the clocks change: a fixed time fires once, and other expressions follow the clock.
        """
        if not isinstance(self.rule, Cron):
            return due
        since = min(due - INSTANT, now)
        if not self.rule.follows_clock:
            same_time = self.rule.fires_at(due.astimezone(old).replace(tzinfo=None), self.zone)[0]
            if (self.starts_at or same_time) <= same_time <= since:  # the clocks jumped over it
                return min(due, now)
            if has_fired:
                since = max(since, same_time - INSTANT)
        return self.after(since)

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
    on_time = list(timing.following(late_before - INSTANT, now))
    late, complete = _newest(timing, first, late_before - INSTANT, MISFIRE_CAP + 1)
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
