"""The limits that one transaction has locked, and the places that it gives."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from django.db.models import Min
from django.db.models.functions import Least

from ...db.base import Statement
from ...db.clock import Now
from ...db.statements import by_row, dialect, execute, marks, one_of
from ...models import Key, Kind, Limit, Phase, Place
from ...policy import quotas
from ...policy.limits import Quota
from ...policy.quotas import Given
from .. import states
from ..rows import upsert
from ..states import NOW, Event

#: A full rate that is larger is not counted again before its time.
_CHEAP_TO_COUNT = 1000
_ROWS_PER_INSERT = 500
_LOCK = """
    SELECT id, given, room, CASE WHEN has_queue THEN 1 END,
        CASE WHEN look_at > {now} THEN 2 WHEN look_at IS NOT NULL THEN 1 END
    FROM celery_reliable_limit"""


@dataclass
class LockedLimit:
    id: str
    stored: str
    room: int
    has_queue: bool
    has_timer: bool
    is_before_timer: bool
    is_counted: bool = False
    #: Seconds within which it must be looked at again, whatever else happens.
    again: float | None = None

    def __post_init__(self) -> None:
        self.as_read = (self.stored, self.room, self.has_queue)

    @cached_property
    def quotas(self) -> tuple[Quota, ...]:
        return quotas.in_force(quotas.load_given(self.stored))

    @property
    def longest_period(self) -> float:
        return float(max(quota.period for quota in self.quotas))


class LockedLimits:
    def __init__(self) -> None:
        self.by_id: dict[str, LockedLimit] = {}
        self.places: list[tuple[str, int, float]] = []
        #: Of each limit that was counted: how many places are free under each of its quotas.
        self.free: dict[str, dict[Quota, int]] = {}
        self.changed: list[LockedLimit] = []

    def __getitem__(self, limit: str) -> LockedLimit:
        return self.by_id[limit]

    def lock(self, ids: Iterable[str], *, skip_locked: bool = False) -> None:
        """In one order, so that two transactions do not deadlock."""
        if wanted := sorted(set(ids) - self.by_id.keys()):
            how = dialect().skip_locked if skip_locked else dialect().for_update
            sql = f"{_LOCK} WHERE id IN ({marks(wanted)}) ORDER BY id {how}"
            for id, given, room, has_queue, timer in execute(sql, wanted, hot=True).fetchall():
                flags = (bool(has_queue), bool(timer), timer == 2)
                self.by_id[id] = LockedLimit(id, given, room, *flags)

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
        before, every = (
            limit.quotas,
            quotas.with_given(quotas.load_given(limit.stored), source, given),
        )
        limit.stored, limit.quotas = quotas.dump(every), quotas.in_force(every)
        if limit.quotas == before:
            return
        if before:
            limit.room, limit.is_counted, limit.is_before_timer, limit.again = 0, False, False, 0
            self.changed.append(limit)
        else:  # it is new, so no job has a place in it
            self._note_free(limit, {quota: quota.size for quota in limit.quotas})

    def count(self, limits: Iterable[LockedLimit]) -> None:
        """Make their `room` exact. Comes before any place in them is taken."""
        wanted = [each for each in limits if not (each.is_counted or _is_known_full(each))]
        # In this order, so that a job which starts meanwhile is counted twice, and not missed.
        unstarted = _count([each.id for each in wanted], Statement("started_by IS NULL"))
        started = {
            period: _count(ids, Statement("started_by > {later}", [-period]))
            for period, ids in _by_period((each.id, each.quotas) for each in wanted).items()
        }
        for limit in wanted:
            used = {q: started[q.period].get(limit.id, 0) if q.period else 0 for q in limit.quotas}
            sent = unstarted.get(limit.id, 0)
            self._note_free(limit, {quota: quota.size - sent - n for quota, n in used.items()})

    def _note_free(self, limit: LockedLimit, free: dict[Quota, int]) -> None:
        self.free[limit.id], limit.is_counted = free, True
        limit.room = max(min(free.values()), 0)

    def take(self, number: int, ids: Iterable[str]) -> None:
        for limit in map(self.__getitem__, ids):
            limit.room -= 1
            self.places.append((limit.id, number, limit.longest_period))

    def put_back(self, numbers: Collection[int]) -> None:
        """Undo `take`, for jobs that cannot be had just now."""
        for id, number, _ in self.places:
            if number in numbers:
                self[id].room += 1
        self.places = [place for place in self.places if place[1] not in numbers]

    def take_back_excess(self) -> None:
        """Of limits that were lowered, from the newest jobs that have a place and no claim."""
        self.count(self.changed)
        for limit in self.changed:
            if (excess := -min(self.free[limit.id].values())) > 0:
                _take_back(limit.id, excess)
        self.changed = []

    def save(self) -> None:
        for start in range(0, len(self.places), _ROWS_PER_INSERT):
            rows = self.places[start : start + _ROWS_PER_INSERT]
            values = ", ".join(["(%s, %s, %s)"] * len(rows))
            sql = f"INSERT INTO celery_reliable_place (gate, job, period) VALUES {values}"
            execute(sql, [value for row in rows for value in row], hot=True)
        self._save_limits(self._timers())

    def _timers(self) -> dict[str, Statement]:
        """The new `look_at` of each limit for which that changes."""
        timers, full = {}, []
        for limit in self.by_id.values():
            if limit.has_queue and limit.again is not None:
                timers[limit.id] = states.later(limit.again)
            elif limit.has_queue and limit.is_counted and limit.room:
                timers[limit.id] = NOW
            elif limit.has_timer and (limit.is_counted or not limit.has_queue):
                timers[limit.id] = Statement("NULL")
            if limit.has_queue and limit.is_counted and not limit.room and limit.again is None:
                free = self.free[limit.id]
                least = max(min(free.values()), 0)
                full.append((limit.id, [quota for quota in free if free[quota] <= least]))
        return timers | {
            id: Statement("%s", [states.stored(at)]) for id, at in _next_free(full).items()
        }

    def _save_limits(self, timers: Mapping[str, Statement]) -> None:
        rows = {
            id: limit
            for id, limit in self.by_id.items()
            if id in timers or (limit.stored, limit.room, limit.has_queue) != limit.as_read
        }
        if not rows:
            return
        columns = {
            column: by_row(column, "id", {id: getattr(row, name) for id, row in rows.items()})
            for column, name in (("given", "stored"), ("room", "room"), ("has_queue", "has_queue"))
        }
        if timers:
            cases = "".join(f" WHEN %s THEN {timer.sql}" for timer in timers.values())
            values = [value for id, timer in timers.items() for value in (id, *timer.params)]
            columns["look_at"] = Statement(f"CASE id{cases} ELSE look_at END", values)
        assignments = ", ".join(f"{name} = {value.sql}" for name, value in columns.items())
        where = one_of("id", rows)
        execute(
            f"UPDATE celery_reliable_limit SET used_at = {{now}}, {assignments} WHERE {where.sql}",
            [value for each in (*columns.values(), where) for value in each.params],
            hot=True,
        )


def _is_known_full(limit: LockedLimit) -> bool:
    is_large = min(quota.size for quota in limit.quotas) > _CHEAP_TO_COUNT
    return bool(is_large and limit.longest_period and limit.is_before_timer and not limit.room)


def _by_period(limits: Iterable[tuple[str, Iterable[Quota]]]) -> dict[float, list[str]]:
    found = defaultdict(list)
    for id, its in limits:
        for quota in its:
            if quota.period:
                found[float(quota.period)].append(id)
    return found


def _count(ids: Collection[str], which: Statement) -> dict[str, int]:
    if not ids:
        return {}
    places = f"celery_reliable_place WHERE gate IN ({marks(ids)}) AND {which.sql}"
    sql = f"SELECT gate, COUNT(*) FROM {places} GROUP BY gate"
    return dict(execute(sql, [*ids, *which.params], hot=True).fetchall())


def _next_free(full: Iterable[tuple[str, Iterable[Quota]]]) -> dict[str, datetime]:
    """When a start leaves each of these quotas' windows. Nothing for one that has had no start."""
    found: dict[str, datetime] = {}
    for period, ids in _by_period(full).items():
        # With a margin, so that a start which has left its window since the count is seen too.
        recent = Place.objects.filter(gate__in=ids, started_by__gt=Now(-period - 0.05))
        # A start that its worker has yet to tell of may turn out to be as early as now.
        for id, first in recent.values_list("gate").annotate(at=Least(Min("started_by"), Now())):
            at = first + timedelta(seconds=period)
            found[id] = max(at, found.get(id, at))
    return found


def _take_back(limit: str, count: int) -> None:
    unstarted = "celery_reliable_place WHERE gate = %s AND started_by IS NULL"
    numbers = [number for (number,) in execute(f"SELECT job FROM {unstarted}", [limit]).fetchall()]
    numbers.sort(reverse=True)
    pending = ", ".join(str(phase.value) for phase in states.PENDING)
    for start in range(0, len(numbers), _ROWS_PER_INSERT):
        some = numbers[start : start + _ROWS_PER_INSERT]
        found = lock_waiting(some, f"j.has_places AND j.phase + 0 IN ({pending})")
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
    sql = f"""
        SELECT j.number FROM celery_reliable_job j JOIN celery_reliable_key k ON k.job = j.number
        WHERE j.number IN ({marks(numbers)}) AND k.kind = {Kind.LIMITS.value} AND {where}
        {dialect().skip_locked}"""
    return {number for (number,) in execute(sql, list(numbers), hot=True).fetchall()}
