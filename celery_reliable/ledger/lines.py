"""Ordering keys. The jobs of one key form a line, in which one job has the turn.

No lock is held on a line, so a caller's open transaction never delays it. The unique index on
`turn` keeps two jobs from having it. No job is stranded, because a job is put behind only after
its commit and while the turn's holder is unfinished, and the turn is passed only after that
holder's end has committed: whoever passes it sees everyone who waits.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from django.db import IntegrityError
from django.db.models import F, QuerySet

from ..db.transactions import transaction
from ..models import Job, Phase, State

_PLACE = ("enqueued_at", "position")


class Head(NamedTuple):
    id: str
    turn_over: str | None
    started_at: datetime | None
    enqueued_at: datetime
    position: int


def waiting(line: str) -> QuerySet[Job]:
    return Job.objects.filter(line=line, state=State.PENDING, turn=None).order_by(*_PLACE)


def holder(line: str) -> QuerySet[Job]:
    # Or `first` would order by id, and a planner may then walk the table in that order.
    return Job.objects.filter(turn=line).order_by("turn")


def advance(line: str, arrivals: Collection[str] = ()) -> str | None:
    """Give the turn to whoever is next, and put `arrivals` behind. Returns who got the turn."""
    promoted = None
    for _ in range(10):  # each round lost is another process's progress; the sweeper comes back
        row = holder(line).values_list(*Head._fields).first()
        head = Head(*row) if row else None
        busy = head is not None and head.turn_over is None
        first = None
        if not (busy and head and head.started_at):
            first = waiting(line).values_list("pk", *_PLACE).first()
        # An earlier job that commits late goes ahead of one that has not started.
        if busy and head and (first is None or first[1:] > (head.enqueued_at, head.position)):
            _put_behind(arrivals)
            break
        if _pass_turn(line, head, first and first[0]):
            promoted = first[0] if first else None
            if first is None or not set(arrivals) - {promoted}:
                break
    return promoted


def _put_behind(arrivals: Collection[str]) -> None:
    if arrivals:
        with transaction():
            rows = Job.objects.filter(pk__in=arrivals).select_for_update(skip_locked=True)
            ids = [
                pk
                for pk, *place in rows.values_list("pk", "state", "phase", "turn")
                if place == [State.PENDING, Phase.WAITING, None]
            ]
            Job.objects.filter(pk__in=ids).update(phase=Phase.BEHIND)


def _pass_turn(line: str, head: Head | None, successor: str | None) -> bool:
    try:
        with transaction(savepoint=True):
            ids = [pk for pk in (head and head.id, successor) if pk]
            rows = Job.objects.filter(pk__in=ids).select_for_update(skip_locked=True)
            found = {
                row[0]: row[1:]
                for row in rows.values_list("pk", "state", "turn", *Head._fields[1:3])
            }
            if head and found.get(head.id, ())[1:] != (line, head.turn_over, head.started_at):
                return False
            if successor and found.get(successor, ())[:2] != (State.PENDING, None):
                return False
            if head:
                stepping_back = {} if head.turn_over else {"phase": Phase.BEHIND}
                Job.objects.filter(pk=head.id).update(turn=None, turn_over=None, **stepping_back)
            if successor:
                next_up = Job.objects.filter(pk=successor)
                next_up.update(turn=line, phase=Phase.WAITING, wake_at=F("due_at"))
    except IntegrityError:
        return False
    return True


def unpassed() -> QuerySet[Job, Any]:
    """Lines whose turn is over and was not passed on."""
    return Job.objects.filter(turn_over__isnull=False).values_list("turn_over", flat=True)
