"""The queues of limits, and giving free places to the jobs in them.

A job waits in its lane, and the lane at one full limit. So jobs that wait for their tenant's limit
are in nobody's way at their vendor's, and moving them from one to the other takes one write.
"""

import heapq
import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from django.db.models import QuerySet

from ...db.base import Statement
from ...db.clock import Now
from ...db.statements import execute, marks, one_of, write
from ...db.transactions import transaction
from ...models import Kind, Lane, Limit
from .. import states
from ..states import NOW, Event
from .locked import LockedLimit, LockedLimits, lock_waiting

#: Jobs that one release lets go, and limits that one step of the sweeper looks at.
BATCH, LIMITS_PER_STEP = 500, 100
#: Read beyond what there is room for: a lane may wait for another limit, and a job may be locked.
_SPARE_LANES, _SPARE_JOBS = 10, 50
#: Seconds until a release is repeated that found a row locked.
_SOON = 0.05
_LEAVE = f"""
    UPDATE celery_reliable_key SET position = NULL
    WHERE job IN ({{numbers}}) AND kind = {Kind.LIMITS.value}"""

#: A job's `Key.position`, and its number.
Turn = tuple[int, int]


@dataclass(order=True)
class _Lane:
    first: Turn
    id: str
    limits: list[str]
    waits_at: str
    #: Its first jobs, once they are read: one more than it could let go, if it has so many.
    read: list[Turn] | None = None
    #: Those of them that we have locked, and that have no places yet.
    ready: deque[Turn] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.as_read = (self.waits_at, self.first)


def join(waiting: Mapping[str, tuple[Turn, Sequence[str], str]], limits: LockedLimits) -> None:
    """By lane: the first job that has joined it, its limits, and the one that was closed."""
    known = Lane.objects.in_bulk(waiting) if waiting else {}
    new = []
    for id, (first, its_limits, closed) in waiting.items():
        if (lane := known.get(id)) is None:
            limits[closed].has_queue = True
            place = {"waits_at": closed, "position": first[0], "job": first[1]}
            new.append(Lane(id=id, limits=" ".join(its_limits), **place))
        elif first < (lane.position, lane.job):
            _move(id, lane.waits_at, first)
    Lane.objects.bulk_create(new)


def timed() -> QuerySet[Limit]:
    return Limit.objects.filter(look_at__isnull=False)


def release_due() -> tuple[int, list[int]]:
    """One batch. Returns how many limits it looked at, and the jobs that it woke."""
    due = Limit.objects.filter(look_at__lte=Now()).order_by("look_at")
    ids = list(due.values_list("id", flat=True)[:LIMITS_PER_STEP])
    with transaction(at_gates=True):
        limits = LockedLimits()
        limits.lock(ids, skip_locked=True)
        return len(limits.by_id), release_locked(limits)


def release(ids: Iterable[str]) -> list[int]:
    """In a transaction. Give these limits' free places to waiting jobs, and wake those."""
    limits = LockedLimits()
    limits.lock(ids)
    return release_locked(limits)


def release_locked(limits: LockedLimits) -> list[int]:
    awaited = [limit for limit in limits.by_id.values() if limit.has_queue]
    limits.count(dict.fromkeys(awaited, BATCH))
    lanes: list[_Lane] = []
    unread = {}
    for limit in awaited:
        if limit.room and len(lanes) < BATCH:
            found, unread[limit] = _first_lanes(limit)
            lanes += found
    others = {id for lane in lanes for id in lane.limits}
    limits.lock(others, skip_locked=True)  # or it would go against the order
    limits.count({limits[id]: BATCH for id in others & limits.by_id.keys()})
    if woken := _allot(lanes, limits, min(unread.values(), default=(0, 0))):
        columns = {"wake_at": NOW, "has_places": True}
        waking = states.statement(Event.WAKE, columns, one_of("number", woken))
        write(waking, "number", [Statement(_LEAVE)], lambda _: [(n,) for n in woken])
    for limit, turn in unread.items():
        limit.has_queue = turn[0] < math.inf
    _save(lanes, set(woken), limits)
    limits.save()
    return woken


def _first_lanes(limit: LockedLimit) -> tuple[list[_Lane], tuple[float, float]]:
    """And a turn that comes before those of all its other lanes."""
    most = min(limit.room, BATCH) + _SPARE_LANES
    sql = """
        SELECT position, job, id, limits FROM celery_reliable_lane WHERE waits_at = %s
        ORDER BY position, job LIMIT %s"""
    rows = execute(sql, [limit.id, most], hot=True).fetchall()
    lanes = [_Lane((position, job), id, ids.split(), limit.id) for position, job, id, ids in rows]
    return lanes, lanes[-1].first if len(lanes) == most else (math.inf, math.inf)


def _allot(lanes: list[_Lane], limits: LockedLimits, unread: tuple[float, float]) -> list[int]:
    """Give places in the order in which the jobs fell due, whatever their lanes."""
    heap, given = [(lane.first, lane) for lane in lanes], list[int]()
    heapq.heapify(heap)
    while heap and heap[0][0] <= unread and len(given) < BATCH:
        _, lane = heapq.heappop(heap)
        if not limits.by_id.keys() >= set(lane.limits):  # it is locked, or purged if no job is left
            if _first_jobs(lane.id, 1):
                limits[lane.waits_at].again = _SOON
            else:
                lane.read = []
        elif full := next((id for id in (lane.waits_at, *lane.limits) if not limits[id].room), ""):
            lane.waits_at = full
        else:
            if lane.read is None:
                _read(lane, limits)
            else:
                given.append(lane.ready.popleft()[1])
                limits.take(given[-1], lane.limits)
            if lane.ready:
                heapq.heappush(heap, (lane.ready[0], lane))
    return given


def _read(lane: _Lane, limits: LockedLimits) -> None:
    """Lock as many of its jobs as there is room for. A caller may have one locked for long."""
    room = min(BATCH, *(limits[id].room for id in lane.limits))
    for spare in (0, _SPARE_JOBS):
        lane.read = _first_jobs(lane.id, room + spare + 1)
        wanted = lane.read[: room + spare]
        free = lock_waiting([number for _, number in wanted])
        lane.ready = deque(turn for turn in wanted if turn[1] in free)
        if len(lane.ready) == len(wanted):
            return
    if len(lane.ready) < room:
        limits[lane.waits_at].again = _SOON


def _first_jobs(lane: str, most: int) -> list[Turn]:
    sql = """
        SELECT position, job FROM celery_reliable_key WHERE queued_gate = %s
        ORDER BY position, job LIMIT %s"""
    return [(position, job) for position, job in execute(sql, [lane, most], hot=True).fetchall()]


def _save(lanes: list[_Lane], woken: Collection[int], limits: LockedLimits) -> None:
    empty = []
    for lane in lanes:
        rest = [lane.first] if lane.read is None else [t for t in lane.read if t[1] not in woken]
        if not rest:
            empty.append(lane.id)
            continue
        limits[lane.waits_at].has_queue = True
        if (lane.waits_at, rest[0]) != lane.as_read:
            _move(lane.id, lane.waits_at, rest[0])
    if empty:
        execute(f"DELETE FROM celery_reliable_lane WHERE id IN ({marks(empty)})", empty, hot=True)


def _move(lane: str, waits_at: str, first: Turn) -> None:
    sql = "UPDATE celery_reliable_lane SET waits_at = %s, position = %s, job = %s WHERE id = %s"
    execute(sql, [waits_at, *first, lane], hot=True)


def ask_again(lane: str) -> None:
    """Have the first jobs of a lane ask their gates, so that those leave which wait elsewhere."""
    numbers = [number for _, number in _first_jobs(lane, BATCH)]
    states.move_all(Event.HOLD, lock_waiting(numbers), wake_at=NOW)
