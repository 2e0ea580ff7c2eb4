"""Ordering keys. A job is in its key's queue from its call to its end.

The front of the queue takes the key's lock as it starts, so that a job which commits late, or is
retried, never goes ahead of one that has started.
"""

from collections.abc import Sequence

from django.db.models import F

from ...db.base import Statement
from ...db.clock import Now
from ...db.statements import execute, marks
from ...models import Job, Key, Kind, Phase
from .base import Gate, Look, Wait, Why, Words, id_of

_FRONT = """COALESCE(
    (SELECT o.job FROM celery_reliable_key o WHERE o.held = {0}),
    (SELECT o.job FROM celery_reliable_key o WHERE o.queued_gate = {0}
     ORDER BY o.position, o.job LIMIT 1))"""


def front(gate: str) -> int | None:
    rows = execute(f"SELECT {_FRONT.format('%s')}", [gate, gate], hot=True).fetchall()
    number: int | None = rows[0][0]
    return number


def has_anothers_place(number: int) -> bool:
    """As each step of a replacement has."""
    return Key.objects.filter(job=number, kind=Kind.ORDERING).exclude(position=number).exists()


def leave_place(job: Job) -> None:
    """For a locked job that may have kept its place past its success."""
    if job.phase == Phase.SUCCEEDED and job.kinds & Kind.ORDERING:
        key = Key.objects.filter(job=job.number, kind=Kind.ORDERING, position__isnull=False)
        key.update(position=None, held=None, look_at=Now())


class Ordering(Gate):
    kind = Kind.ORDERING
    maybe_closed = f"k.job <> {_FRONT.format('k.gate')}"
    marks_each_end = is_exclusive = True

    def __init__(self, jobs: Sequence[Job], keys: Sequence[Key]) -> None:
        ids = list({key.gate: key.id for key in keys if key.kind == self.kind}.values())
        fronts = f"SELECT k.gate, {_FRONT.format('k.gate')} FROM celery_reliable_key k"
        rows = execute(f"{fronts} WHERE k.id IN ({marks(ids)})", ids, hot=True).fetchall()
        self.fronts = dict(rows)

    def wait(self, job: Job, key: Key) -> Wait | None:
        return None if self.fronts[key.gate] == job.number else Wait()

    @classmethod
    def on_start(cls, lease: float) -> list[Statement]:
        # Its end will mark it again. A look that cleared the mark while an `AtomicTask` ran
        # would fail that under REPEATABLE READ.
        return [cls.update("held = gate, look_at = NULL")]

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        return [cls.update("position = NULL, held = NULL, look_at = {now}")]

    @classmethod
    def rejoin(cls, numbers: Sequence[int]) -> bool:
        Key.objects.filter(job__in=numbers, kind=cls.kind).update(position=F("job"))
        return True

    @classmethod
    def look(cls, gate: str) -> Look:
        return Look([number] if (number := front(gate)) else [])

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        if (number := front(key.gate)) in (None, job.number):
            return None
        named = f"the ordering key {key.text}" if words.show_data else "the same ordering key"
        other = id_of(number)
        return Why(f"Behind job {other}, which has {named}.", other)
