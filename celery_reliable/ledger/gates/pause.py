"""Pauses. Any job may meet one, so a job gets its key of this kind when it is first held."""

from collections.abc import Sequence

from ...db.base import Statement
from ...db.clock import Now
from ...db.statements import execute, marks, one_of
from ...models import Job, Key, Kind, Phase
from ...models import Pause as PauseRow
from ..new_job import NewKey
from ..new_rows import add_keys
from ..rows import of_job
from .base import BATCH, SOON, Gate, Look, Wait, Why, Words, queue, turn_of

#: Seconds between looks while the batch before is being sent.
_NEXT_BATCH = 0.05
_BY_NAME = """
    (SELECT p.id FROM celery_reliable_pause p WHERE p.task = celery_reliable_job.task),
    (SELECT p.id FROM celery_reliable_pause p WHERE p.queue = celery_reliable_job.queue)"""
_BY_KEY = """
    (SELECT MIN((SELECT p.id FROM celery_reliable_pause p WHERE p.digest = o.digest))
     FROM celery_reliable_key o WHERE o.job = celery_reliable_job.number)"""


def pause_of_job(*, has_keys: bool = True) -> str:
    """SQL for the id of a pause that covers a job, or NULL."""
    return f"COALESCE({_BY_NAME}{f', {_BY_KEY}' * has_keys})"


def pauses_of(numbers: Sequence[int]) -> dict[int, str]:
    """By number, of those of these jobs that are paused."""
    jobs = f"celery_reliable_job WHERE number IN ({marks(numbers)})"
    sql = f"SELECT number, {pause_of_job()} FROM {jobs}"
    return {number: pause for number, pause in execute(sql, numbers).fetchall() if pause}


class Pause(Gate):
    kind = Kind.PAUSE
    maybe_closed = "k.position IS NOT NULL"
    is_of_all_jobs = True

    @classmethod
    def maybe_closed_to_job(cls, kinds: int) -> str:
        return f"{pause_of_job(has_keys=bool(kinds))} IS NOT NULL"

    def __init__(self, jobs: Sequence[Job], keys: Sequence[Key]) -> None:
        self.pauses = pauses_of([job.number for job in jobs])
        self.new: list[tuple[int, NewKey]] = []
        self.turns: dict[int, int | None] = {}
        self.moved: dict[str, list[int]] = {}
        self.sent: list[int] = []

    def wait(self, job: Job, key: Key) -> Wait | None:
        return Wait() if job.number in self.pauses else None

    def decided(self, job: Job, key: Key, *, admitted: bool, held_here: bool) -> None:
        if not held_here:
            self.turns |= {} if key.position is None else {key.pk: None}
            return
        key.gate = self.pauses[job.number]
        if job.phase == Phase.SENT:
            self.sent.append(job.number)
        if key.pk:
            self.turns[key.pk] = turn_of(job)
            self.moved.setdefault(key.gate, []).append(key.pk)
        else:
            job.kinds |= self.kind.value
            self.new.append(
                (job.number, NewKey(self.kind.value, "", None, key.gate, None, turn_of(job)))
            )

    def save(self) -> None:
        add_keys(self.new)
        self.set_positions(self.turns)
        for gate, ids in self.moved.items():
            Key.objects.filter(pk__in=ids).update(gate=gate)
        for numbers, change in (
            ([number for number, _ in self.new], f"kinds = kinds + {self.kind.value}"),
            # Its old message must not start it ahead of the jobs that are sent again before it.
            (self.sent, "revision = revision + 1"),
        ):
            if numbers:
                sql, params = one_of("number", numbers)
                execute(f"UPDATE celery_reliable_job SET {change} WHERE {sql}", params)

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        sql, params = cls.update("position = NULL, look_at = {now}")
        return [] if key_ttl is not None else [Statement(f"{sql} AND position IS NOT NULL", params)]

    @classmethod
    def stand_aside(cls, job: Job) -> None:
        waiting = Key.objects.filter(job=job.number, kind=cls.kind, position__isnull=False)
        waiting.update(position=None, look_at=Now())

    @classmethod
    def look(cls, gate: str) -> Look:
        if PauseRow.objects.filter(pk=gate).exists():
            return Look()
        first = dict(queue(gate).values_list("job_id", of_job("phase"))[:BATCH])
        again = _NEXT_BATCH if Phase.HELD in first.values() else SOON
        # These stay in the queue until they are sent, so that the next batch cannot overtake them.
        return Look(list(first), again if len(first) == BATCH else None)

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        covering = PauseRow.objects.filter(pk__in=pauses_of([job.number]).values())
        if (pause := covering.first()) is None:
            return None
        named = f"The {pause}" if words.show_data or pause.kind != "key" else "One of its keys"
        return Why(f"{named} was paused {words.history(pause)}.")
