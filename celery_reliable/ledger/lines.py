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
from django.db.models import QuerySet

from ..db.connections import connection
from ..db.statements import execute
from ..db.transactions import transaction
from ..models import Job, Phase, State

# Hand-written, because building these in the ORM was a quarter of the time of a busy line.
_HEAD = """
    SELECT id, turn_over, started_at, enqueued_at, position FROM celery_reliable_job WHERE turn = %s
"""
_FIRST = """
    SELECT id, enqueued_at, position FROM celery_reliable_job
    WHERE line = %s AND state = 'pending' AND turn IS NULL ORDER BY enqueued_at, position LIMIT 1
"""
_BOTH = (
    "SELECT id, state, turn, turn_over, started_at FROM celery_reliable_job WHERE id IN (%s, %s)"
)
_TAKE_TURN = "UPDATE celery_reliable_job SET turn = NULL, turn_over = NULL WHERE id = %s"
_GIVE_TURN = f"""
    UPDATE celery_reliable_job SET turn = %s, phase = {Phase.WAITING.value}, wake_at = due_at
    WHERE id = %s
"""


class Head(NamedTuple):
    id: str
    turn_over: str | None
    started_at: datetime | None
    enqueued_at: datetime
    position: int


def front(line: str) -> str | None:
    """The job that has the turn, or that is about to get it."""
    row = _read(_HEAD, line) or _read(_FIRST, line)
    return row[0] if row else None


def _read(sql: str, line: str) -> Any:
    return next(iter(execute(sql, [line]).fetchall()), None)


def advance(line: str, arrivals: Collection[str] = ()) -> str | None:
    """Give the turn to whoever is next, and put `arrivals` behind. Returns who got the turn."""
    promoted = None
    for _ in range(10):  # each round lost is another process's progress; the sweeper comes back
        row = _read(_HEAD, line)
        head = Head(*row) if row else None
        busy = head if head and head.turn_over is None else None
        first = None if busy and busy.started_at else _read(_FIRST, line)
        # An earlier job that commits late goes ahead of one that has not started.
        if busy and (first is None or first[1:] > (busy.enqueued_at, busy.position)):
            if not arrivals:
                break
            _put_behind(arrivals)
            arrivals = ()  # and look again, in case the line has emptied since we read its head
        elif _pass_turn(line, head, first and first[0]):
            promoted = first[0] if first else None
            if first is None or not set(arrivals) - {promoted}:
                break
    return promoted


def _put_behind(arrivals: Collection[str]) -> None:
    with transaction():
        rows = Job.objects.filter(pk__in=arrivals).select_for_update(skip_locked=True)
        ids = [
            pk
            for pk, *place in rows.values_list("pk", "state", "phase", "turn")
            if place == [State.PENDING, Phase.WAITING, None]
        ]
        Job.objects.filter(pk__in=ids).update(phase=Phase.BEHIND)


def _pass_turn(line: str, head: Head | None, successor: str | None) -> bool:
    lock = "" if connection().vendor == "sqlite" else " FOR UPDATE SKIP LOCKED"
    try:
        with transaction(savepoint=True):
            rows = execute(_BOTH + lock, [head and head.id, successor]).fetchall()
            found = {row[0]: row[1:] for row in rows}
            if head and found.get(head.id, ())[1:] != (line, head.turn_over, head.started_at):
                return False
            if successor and found.get(successor, ())[:2] != (State.PENDING, None):
                return False
            if head and head.turn_over:
                execute(_TAKE_TURN, [head.id])
            elif head:
                Job.objects.filter(pk=head.id).update(turn=None, phase=Phase.BEHIND)
            if successor:
                execute(_GIVE_TURN, [line, successor])
    except IntegrityError:
        return False
    return True


def unpassed() -> QuerySet[Job, Any]:
    """Lines whose turn is over and was not passed on."""
    return Job.objects.filter(turn_over__isnull=False).values_list("turn_over", flat=True)
