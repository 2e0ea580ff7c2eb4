"""The limits that one transaction has locked, and the places that it gives."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from django.db.models import Count, Min
from django.db.models.functions import Least

from ...conf import settings
from ...db.base import Statement
from ...db.clock import Now
from ...db.statements import by_row, dialect, execute, in_batches, marks, one_of
from ...models import Key, Kind, Limit, Phase, Place
from ...policy import quotas
from ...policy.limits import Quota
from ...policy.quotas import Given
from .. import states
from ..rows import upsert
from ..states import NOW, Event

#: A larger quota is counted only so often that this many places are read in a second.
_CHEAP_TO_COUNT, _COUNTED_A_SECOND = 1000, 100_000
_LOCK = """
    SELECT id, given, free, CASE WHEN has_queue THEN 1 END,
        CASE WHEN look_at IS NOT NULL THEN 1 END, CASE WHEN count_after > {now} THEN 1 END
    FROM celery_reliable_limit"""
_PENDING = ", ".join(str(phase.value) for phase in states.PENDING)


class LockedLimit:
    #: Its queue has been seen to, so its timer is to be set anew.
    is_looked_at = False
    #: Seconds within which it must be looked at again, whatever else happens.
    again: float | None = None
    #: Seconds until its large quotas may be counted again, if they have just been.
    count_after: float | None = None

    def __init__(self, id: str, given: str, free: str, *flags: int | None) -> None:
        self.id, self.given = id, given
        self.has_queue, self.has_timer, self.was_counted_lately = map(bool, flags)
        self.quotas = quotas.load_in_force(given)
        #: At least so many places are free under each quota.
        self.free = dict(zip(self.quotas, json.loads(free or "[]"), strict=True))
        #: The quotas for which that is exact, each with when its oldest start stops counting.
        self.counted: dict[Quota, datetime | None] = {}
        self.as_read = self.columns()

    def columns(self) -> tuple[str, str, bool]:
        return self.given, str(list(self.free.values())), self.has_queue

    @property
    def room(self) -> int:
        return int(max(min(self.free.values()), 0))

    def to_count(self, wanted: int) -> list[Quota]:
        return [
            quota
            for quota, free in self.free.items()
            if free < min(wanted, quota.size)
            and quota not in self.counted
            and not (self.was_counted_lately and quota.size > _CHEAP_TO_COUNT)
        ]

    def timer(self) -> Statement | None:
        """Its new `look_at`, if that changes."""
        never = Statement("NULL") if self.has_timer else None
        if not self.has_queue:
            return never
        if self.again is not None:
            return states.later(self.again)
        if not self.is_looked_at:
            return None
        if not (full := [quota for quota, free in self.free.items() if free <= 0]):
            return NOW
        if not self.counted.keys() >= set(full):
            return Statement("count_after")
        if times := list(filter(None, map(self.counted.get, full))):
            return Statement("%s", [states.stored(max(times))])
        # None of its jobs has started. The first that does sets the timer, unless its worker fails.
        period = max(quota.period for quota in full)
        return states.later(period + settings().lease) if period else never


class LockedLimits:
    def __init__(self) -> None:
        self.by_id: dict[str, LockedLimit] = {}
        self.places: list[tuple[str, int, float]] = []
        self.changed: set[LockedLimit] = set()

    def __getitem__(self, limit: str) -> LockedLimit:
        return self.by_id[limit]

    def lock(self, ids: Iterable[str], *, skip_locked: bool = False) -> None:
        """In one order, so that two transactions do not deadlock."""
        how = dialect().skip_locked if skip_locked else dialect().for_update
        for some in in_batches(sorted(set(ids) - self.by_id.keys())):
            sql = f"{_LOCK} WHERE id IN ({marks(some)}) ORDER BY id {how}"
            for row in execute(sql, some, hot=True).fetchall():
                self.by_id[row[0]] = LockedLimit(*row)

    def lock_or_add(self, keys: Collection[Key]) -> None:
        """Those of these keys, which are of `Kind.CONCURRENCY` or `Kind.RATE`."""
        self.lock(key.gate for key in keys)
        if new := {key.gate: key for key in keys if key.gate not in self.by_id}:
            rows = [Limit(id=id, text=new[id].text, digest=new[id].digest) for id in sorted(new)]
            # Not ignoring conflicts, for which InnoDB takes a shared lock that we could not raise.
            upsert(Limit, rows, ["digest"])
            self.lock(new)

    def give(self, id: str, source: str, given: Given) -> None:
        """The limit follows these quotas from now on, unless it has newer ones."""
        limit = self[id]
        every = quotas.with_given(quotas.load_given(limit.given), source, given)
        before, limit.given, limit.quotas = limit.quotas, quotas.dump(every), quotas.in_force(every)
        if limit.quotas == before:
            return
        if limit.as_read[0]:
            limit.free, limit.counted = dict.fromkeys(limit.quotas, 0), {}
            limit.was_counted_lately, limit.again = False, 0
            self.changed.add(limit)
        else:  # it is new, so no job has a place in it
            limit.free = {quota: quota.size for quota in limit.quotas}
            limit.counted = dict.fromkeys(limit.quotas)

    def count(self, wanted: Mapping[LockedLimit, int]) -> None:
        """Those that may have more room than is known, if they seem to have less than is wanted.

        It comes before any place in them is taken.
        """
        by_period = defaultdict(list)
        for limit, places in wanted.items():
            limit.is_looked_at = True
            for quota in limit.to_count(places):
                by_period[quota.period].append((limit, quota))
        # In this order, so that a job which starts meanwhile is counted twice, and not missed.
        unstarted = _unstarted({limit.id for each in by_period.values() for limit, _ in each})
        for period, each in by_period.items():
            started = _started([limit.id for limit, _ in each], period) if period else {}
            for limit, quota in each:
                count, limit.counted[quota] = started.get(limit.id, (0, None))
                limit.free[quota] = quota.size - unstarted.get(limit.id, 0) - count
                if quota.size > _CHEAP_TO_COUNT:
                    limit.count_after = min(quota.size / _COUNTED_A_SECOND, period / 50 or 0.25)

    def take(self, number: int, ids: Iterable[str]) -> None:
        for limit in map(self.__getitem__, ids):
            limit.free = {quota: free - 1 for quota, free in limit.free.items()}
            self.places.append((limit.id, number, float(max(q.period for q in limit.quotas))))

    def take_back_excess(self) -> None:
        """Of limits that were lowered, from the newest jobs that have a place and no claim."""
        self.count(dict.fromkeys(self.changed, 1))
        for limit in self.changed:
            if (excess := -min(limit.free.values())) > 0:
                _take_back(limit.id, excess)
        self.changed = set()

    def save(self) -> None:
        for rows in in_batches(self.places):
            values = ", ".join(["(%s, %s, %s)"] * len(rows))
            sql = f"INSERT INTO celery_reliable_place (gate, job, period) VALUES {values}"
            execute(sql, [value for row in rows for value in row], hot=True)
        changed = [
            limit
            for limit in self.by_id.values()
            if limit.columns() != limit.as_read or limit.timer() or limit.count_after
        ]
        for limits in in_batches(changed):
            _save(limits)


def _save(limits: Sequence[LockedLimit]) -> None:
    values = {limit.id: limit.columns() for limit in limits}
    columns = {
        name: by_row(name, "id", {id: row[index] for id, row in values.items()})
        for index, name in enumerate(("given", "free", "has_queue"))
    }
    for name, times in (
        ("look_at", {limit.id: limit.timer() for limit in limits}),
        ("count_after", {e.id: states.later(e.count_after) for e in limits if e.count_after}),
    ):
        if given := {id: time for id, time in times.items() if time}:
            cases = "".join(f" WHEN %s THEN {time.sql}" for time in given.values())
            params = [value for id, time in given.items() for value in (id, *time.params)]
            columns[name] = Statement(f"CASE id{cases} ELSE {name} END", params)
    assignments = ", ".join(f"{name} = {value.sql}" for name, value in columns.items())
    where = one_of("id", values)
    execute(
        f"UPDATE celery_reliable_limit SET used_at = {{now}}, {assignments} WHERE {where.sql}",
        [value for each in (*columns.values(), where) for value in each.params],
        hot=True,
    )


def _unstarted(ids: Collection[str]) -> dict[str, int]:
    if not ids:
        return {}
    places = f"celery_reliable_place WHERE gate IN ({marks(ids)}) AND started_by IS NULL"
    sql = f"SELECT gate, COUNT(*) FROM {places} GROUP BY gate"
    return dict(execute(sql, list(ids), hot=True).fetchall())


def _started(ids: Collection[str], period: float) -> dict[str, tuple[int, datetime]]:
    """By limit: how many starts are within the period, and when the first of those leaves it."""
    recent = Place.objects.filter(gate__in=ids, started_by__gt=Now(-period)).values_list("gate")
    # A start that its worker has yet to tell of may turn out to be as early as now.
    rows = recent.annotate(count=Count("*"), first=Least(Min("started_by"), Now()))
    return {id: (count, first + timedelta(seconds=period)) for id, count, first in rows}


def _take_back(limit: str, count: int) -> None:
    unstarted = Place.objects.filter(gate=limit, started_by=None).values_list("job", flat=True)
    for some in in_batches(sorted(unstarted, reverse=True)):
        found = lock_waiting(some, f"j.has_places AND j.phase + 0 IN ({_PENDING})")
        taken = sorted(found, reverse=True)[:count]
        states.move_all(Event.HOLD, taken, wake_at=NOW, sends=0, has_places=False)
        Place.objects.filter(job__in=taken, started_by=None).delete()
        Key.objects.filter(job__in=taken, kind=Kind.LIMITS).update(look_at=Now())
        if not (count := count - len(taken)):
            return


def lock_waiting(
    numbers: Collection[int],
    where: str = f"k.position IS NOT NULL AND j.phase + 0 < {Phase.SUCCEEDED.value}",
) -> set[int]:
    """Lock those of these jobs, with their keys of `Kind.LIMITS`, that nobody else has locked."""
    if not numbers:
        return set()
    # Both sides have the numbers, so that a planner walks neither.
    sql = f"""
        SELECT j.number FROM celery_reliable_job j JOIN celery_reliable_key k ON k.job = j.number
        WHERE j.number IN ({marks(numbers)}) AND k.job IN ({marks(numbers)})
        AND k.kind = {Kind.LIMITS.value} AND {where} {dialect().skip_locked}"""
    return {number for (number,) in execute(sql, [*numbers] * 2, hot=True).fetchall()}
