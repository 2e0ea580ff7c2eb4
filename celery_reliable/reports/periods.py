"""Picking jobs by when they were enqueued or ended, in the admin and the commands alike."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta

from django.db.models import Q
from django.utils import timezone

from ..db.clock import database_now
from ..models import Phase, State
from ..policy.durations import to_long_seconds
from ..policy.times import parse_time

_DAYS_AGO = {"today": 0, "yesterday": 1}
_CLOSED = [phase for phase in Phase if phase >= Phase.SUCCEEDED]
_UNFINISHED = Q(phase__lt=Phase.SUCCEEDED, state__in=(State.PENDING, State.RUNNING))


def age(text: str) -> float:
    """A duration that picks the jobs to act on, so that a guess at its unit could delete them."""
    seconds = to_long_seconds(text)
    if seconds and not any(map(str.isalpha, text)):
        raise ValueError(f"{text!r} needs a unit, as in 30d or 12h")
    return seconds


def past(text: str) -> Callable[[], datetime]:
    """A time, or a duration that means so long ago. Only the result asks the database."""
    if (days := _DAYS_AGO.get(text.strip().lower())) is not None:
        return lambda: _midnight(days)
    if re.match(r"\s*\d{4}[-/.]\d+[-/.]", text):
        moment = parse_time(text)
        return lambda: timezone.make_aware(moment) if timezone.is_naive(moment) else moment
    try:
        ago = timedelta(seconds=age(re.sub(r"(?i)ago\s*$", "", text)))
    except ValueError as error:
        times = "a time such as '2027-01-31 09:30', today or yesterday"
        raise ValueError(f"{error}; or give {times}") from None
    return lambda: database_now() - ago


def _midnight(days_ago: int) -> datetime:
    day = timezone.localdate(database_now()) - timedelta(days=days_ago)
    return timezone.make_aware(datetime.combine(day, time.min)).astimezone(UTC)


def enqueued(since: datetime | None = None, before: datetime | None = None) -> Q:
    return _between("enqueued_at", since, before)


def ended(since: datetime | None = None, before: datetime | None = None) -> Q:
    """By `wake_at`, which has an index, except while a cancelled job's body is still running."""
    closed = Q(phase__in=_CLOSED) & _between("wake_at", since, before)
    stopping = Q(phase=Phase.STOPPING) & _between("finished_at", since, before)
    # The last is implied, and lets a list by that time skip the newer jobs.
    return (closed | stopping) & enqueued(before=before)


def _between(column: str, since: datetime | None, before: datetime | None) -> Q:
    bounds = {f"{column}__gte": since, f"{column}__lt": before}
    return Q(**{lookup: moment for lookup, moment in bounds.items() if moment})


def ended_or_enqueued(since: datetime | None = None, before: datetime | None = None) -> Q:
    """By its end if a job has one, and else by when it was enqueued."""
    return ended(since, before) | (_UNFINISHED & enqueued(since, before))
