"""Counts and durations by task and by queue.

No job writes them. Sweepers add up what has ended into `Summary` rows, and a mark says how far
they have got. So reading a day costs the same however many jobs it had.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Count, F, FloatField, QuerySet, Value
from django.db.models.functions import Floor, Greatest, Ln

from ..db.clock import Now, SecondsBetween, select
from ..db.statements import in_batches
from ..db.transactions import transaction
from ..models import Attempt, Job, Phase, Summary, Tally
from ..policy import histograms
from ..policy.keys import digest
from .rows import earliest, nth, of_job, upsert

#: Seconds between a sweeper's turns.
EVERY = 30
#: Rows of each kind that a sweeper's step reads, and that a reader does past the mark.
STEP, MOST_UNSUMMED = 10_000, 50_000
#: What ended this long ago has committed.
_SETTLED = timedelta(seconds=10)
_MARK, _EPOCH, _TICK = "summed_until", datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


class Window(NamedTuple):
    """It begins with a whole period, so it is up to one period longer."""

    length: timedelta
    period: timedelta

    def period_of(self, moment: datetime) -> datetime:
        return moment - (moment - _EPOCH) % self.period

    def start(self, now: datetime) -> datetime:
        return self.period_of(now - self.length)


HOUR = Window(timedelta(hours=1), timedelta(minutes=5))
DAY = Window(timedelta(days=1), timedelta(hours=1))
WINDOWS = {"hour": HOUR, "day": DAY}


@dataclass
class Figures:
    #: Of jobs that "succeeded" and "gave_up", and of attempts that "failed".
    counts: Counter[str] = field(default_factory=Counter)
    #: Of the attempts that succeeded, by `histograms`' bins.
    waits: Counter[int] = field(default_factory=Counter)
    runs: Counter[int] = field(default_factory=Counter)

    def add(self, stored: str) -> "Figures":
        for counter, pairs in zip(vars(self).values(), json.loads(stored), strict=True):
            for key, count in pairs:
                counter[key] += count
        return self

    @property
    def stored(self) -> str:
        return json.dumps([[*it.items()] for it in vars(self).values()], separators=(",", ":"))


#: By "task" or "queue", and its name.
Table = defaultdict[tuple[str, str], Figures]


def _sources() -> dict[str, QuerySet[Any]]:
    """By what they count as. Each has an index on its time, `at`."""
    jobs = Job.objects.annotate(at=F("wake_at"), on=F("queue"))
    failed = Attempt.objects.filter(error_class__isnull=False)
    return {
        "succeeded": jobs.filter(phase=Phase.SUCCEEDED),
        "gave_up": jobs.filter(phase=Phase.GAVE_UP),
        "failed": failed.annotate(at=F("finished_at"), on=of_job("queue")),
    }


def _bin(start: str, end: str) -> Floor:
    seconds = Greatest(SecondsBetween(start, end), Value(histograms.SHORTEST))
    return Floor(Ln(seconds) * histograms.SCALE, output_field=FloatField())


def _count(start: datetime, end: datetime, most: int) -> tuple[Table, datetime]:
    """From `start` to before `end`, or an earlier time if over `most` rows ended. Returns that."""
    for rows in _sources().values():
        if last := nth(rows.filter(at__gte=start, at__lt=end), "at", most):
            end = last + _TICK
    table: Table = defaultdict(Figures)

    def add(part: str, rows: QuerySet[Any], key: Any) -> None:
        rows = rows.filter(at__gte=start, at__lt=end).annotate(key=key)
        for task, queue, found, count in rows.values_list("task", "on", "key").annotate(
            Count("pk")
        ):
            # A failure has no queue once its job is deleted.
            for group in [("task", task), ("queue", queue)][: 1 + (queue is not None)]:
                getattr(table[group], part)[found if part == "counts" else int(found)] += count

    for name, rows in _sources().items():
        add("counts", rows, Value(name))
    started = _sources()["succeeded"].filter(started_at__isnull=False)
    add("waits", started, _bin("due_at", "started_at"))
    add("runs", started, _bin("started_at", "finished_at"))
    return table, end


def _read_mark() -> tuple[datetime, datetime]:
    """The time, and the mark: all that ended before it is in the summaries."""
    found = select(now=Now(), mark=earliest(Tally.objects.filter(name=_MARK), "count"))
    return found["now"], _EPOCH + _TICK * (found["mark"] or 0)


def sum_up() -> Iterator[None]:
    """Yields after each step. Of sweepers that take the same step, all but one stop."""
    now, mark = _read_mark()
    while True:
        since = max(mark, DAY.start(now))
        firsts = {n: earliest(it.filter(at__gte=since), "at") for n, it in _sources().items()}
        start = min(filter(None, select(**firsts).values()), default=now)
        if start >= now - _SETTLED:
            return
        table, end = _count(start, min(HOUR.period_of(start) + HOUR.period, now - _SETTLED), STEP)
        if not _store(table, start, mark, end):
            return
        mark = end
        yield


def _store(table: Table, start: datetime, mark: datetime, new_mark: datetime) -> bool:
    rows = {}
    for window in WINDOWS.values():
        period = {"starts_at": window.period_of(start), "seconds": window.period.seconds}
        for (kind, name), figures in table.items():
            its_id = digest(kind, name, *map(str, period.values()))
            rows[its_id] = Summary(its_id, kind, name, **period, figures=figures.stored)
    if mark == _EPOCH:
        Tally.objects.bulk_create([Tally(name=_MARK)], ignore_conflicts=True)
    with transaction():
        unmoved = Tally.objects.filter(name=_MARK, count=(mark - _EPOCH) // _TICK)
        if not unmoved.update(count=(new_mark - _EPOCH) // _TICK):
            return False
        for ids in in_batches(list(rows)):
            for its_id, stored in Summary.objects.filter(pk__in=ids).values_list("id", "figures"):
                rows[its_id].figures = Figures().add(stored).add(rows[its_id].figures).stored
        upsert(Summary, list(rows.values()), ["figures"])
    return True


def outdated() -> list[QuerySet[Summary]]:
    return [
        Summary.objects.filter(
            seconds=period.seconds, starts_at__lt=Now(-(length + 2 * period).total_seconds())
        )
        for length, period in WINDOWS.values()
    ]


class Reading(NamedTuple):
    table: Table
    since: datetime
    until: datetime
    #: No sweeper has summed up lately, and `until` is where reading the jobs stopped.
    is_behind: bool


def read(window: Window) -> Reading:
    """The summaries, and the jobs that ended after them."""
    while True:
        now, mark = _read_mark()
        since = window.start(now)
        rows = Summary.objects.filter(seconds=window.period.seconds, starts_at__gte=since)
        summaries = list(rows.values_list("kind", "name", "figures"))
        if _read_mark()[1] == mark:  # or a step would be counted twice
            break
    table, until = _count(max(mark, since), now + _TICK, MOST_UNSUMMED)
    for kind, name, stored in summaries:
        table[kind, name].add(stored)
    return Reading(table, since, min(until, now), until < now)
