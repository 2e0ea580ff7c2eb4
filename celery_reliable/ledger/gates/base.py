"""The questions that every gate answers.

No job is stranded at a gate, because of one rule: a change that may let a job go on leaves a mark,
`Key.look_at`, and so does holding a job. The gate is looked at after that has committed. So of a
job that starts to wait and a job that gets out of its way, the later look sees both.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from django.db.models import QuerySet

from ...db.base import Statement
from ...db.clock import Now
from ...db.statements import by_row, execute, one_of
from ...models import Job, Key, Kind, Phase, Reason
from ...models import Pause as PauseRow
from ..rows import of_job

#: Jobs that one look lets go.
BATCH = 500
#: Seconds until a look is repeated that found a row locked.
SOON = 0.25


class Wait(NamedTuple):
    """Why a job may not start."""

    #: When to ask again, even if the gate has not let it go.
    until: datetime | None = None
    #: It will never start, and gives up for this reason, with this error.
    gives_up: tuple[Reason, str] | None = None
    #: The number of a job in its way, which is to take its outcome and run no more.
    supersedes: int | None = None
    #: False if the gate has a lock that does the work of a mark.
    needs_look: bool = True


class Mark(NamedTuple):
    key: int
    job: int
    kind: int
    gate: str
    terms: str


class Look(NamedTuple):
    #: The numbers of the jobs that may go on, if they are held.
    wake: Sequence[int] = ()
    #: Seconds until the next look, if nothing else would call for one.
    again: float | None = None
    #: The jobs that the gate has woken itself.
    woken: Sequence[int] = ()


class Verdict(Enum):
    """What an attempt says of the thing that its task calls."""

    WORKS = auto()
    FAILS = auto()
    NONE = auto()


class Words(NamedTuple):
    """How a reader is to be told."""

    #: False if a key's text must not be shown.
    show_data: bool
    when: Callable[[datetime], str]
    relative: Callable[[datetime], str]
    #: Who made a pause, when and why.
    history: Callable[[PauseRow], str]


class Why(NamedTuple):
    text: str
    #: The id of the job that it waits for, if any.
    other: str | None = None


class Gate:
    """An instance admits one batch of locked jobs, and is made with them and all their keys."""

    kind: ClassVar[Kind]
    #: SQL that is false of a key `k` if its job may start without `wait` being asked.
    maybe_closed: ClassVar[str] = ""
    #: It may hold a job that has no key of its kind, and then stores one.
    is_of_all_jobs: ClassVar[bool] = False
    #: Every end of a job leaves a mark on its key.
    marks_each_end: ClassVar[bool] = False
    #: It promises that bodies do not overlap, so one must stop before its lease can pass on.
    is_exclusive: ClassVar[bool] = False
    #: A job takes a share of it when it is sent, for which jobs at other gates may wait too.
    is_shared: ClassVar[bool] = False
    #: It must be told when each body begins.
    counts_starts: ClassVar[bool] = False
    #: Calls merge by its key, so duplicates may wait for the job's end and its result.
    has_duplicates: ClassVar[bool] = False

    def __init__(self, jobs: Sequence[Job], keys: Sequence[Key]) -> None:
        pass

    @classmethod
    def maybe_closed_to_job(cls, kinds: int) -> str:
        """As `maybe_closed`, but of the row of a job that has at most these kinds of key."""
        return ""

    def wait(self, job: Job, key: Key) -> Wait | None:
        raise NotImplementedError

    def decided(self, job: Job, key: Key, *, admitted: bool, held_here: bool) -> None:
        """Called once all of the job's gates have answered, so that it takes all or none."""

    def save(self) -> None:
        """Called after the batch's last job."""

    @classmethod
    def on_start(cls, lease: float) -> list[Statement]:
        """Run with a claim, for the jobs in ``{numbers}``."""
        return []

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        """Run with an end, for the jobs in ``{numbers}``. Only a success has a `key_ttl`."""
        return []

    @classmethod
    def after_attempt(cls, job: Job, verdict: Verdict) -> None:
        """For a locked job. Not after the success of one that never had to ask."""

    @classmethod
    def stand_aside(cls, job: Job) -> None:
        """A locked job is not about to start after all, or again, and must keep nobody waiting."""

    @classmethod
    def rejoin(cls, numbers: Sequence[int]) -> bool:
        """Locked jobs that have ended are to run again. False if any of them cannot."""
        return True

    @classmethod
    def look(cls, gate: str) -> Look:
        """In a transaction that must wait for no lock of a job or a key."""
        raise NotImplementedError

    @classmethod
    def look_at_all(cls, marks: Sequence[Mark]) -> dict[str, Look]:
        """By the gates of these marks."""
        return {gate: cls.look(gate) for gate in sorted({each.gate for each in marks})}

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        """Why this gate keeps a pending job waiting, if it does."""
        raise NotImplementedError

    @classmethod
    def update(cls, assignments: str, *params: object) -> Statement:
        own = f"job IN ({{numbers}}) AND kind = {cls.kind.value}"
        return Statement(f"UPDATE celery_reliable_key SET {assignments} WHERE {own}", params)

    @classmethod
    def mark_key(cls, job: Job) -> None:
        Key.objects.filter(job=job.number, kind=cls.kind).update(look_at=Now())

    @staticmethod
    def set_positions(by_key: Mapping[int, int | None]) -> None:
        if by_key:
            position, where = by_row("position", "id", by_key), one_of("id", by_key)
            sql = f"UPDATE celery_reliable_key SET position = {position.sql} WHERE {where.sql}"
            execute(sql, [*position.params, *where.params])


def turn_of(job: Job) -> int:
    """As a position: the job that has been due longest comes first."""
    return max(round(job.due_at.timestamp() * 10**6), 0)


def queue(gate: str) -> QuerySet[Key]:
    return Key.objects.filter(queued_gate=gate).order_by("position", "job_id")


def held_at(gate: str) -> QuerySet[Key]:
    return queue(gate).alias(phase=of_job("phase")).filter(phase=Phase.HELD.value)


def call_for_look(gate: str, seconds: float = 0) -> bool:
    """Mark the key of a job that is held at this gate. False if there is none to be had."""
    first = list(held_at(gate).values_list("pk", flat=True)[:3])
    free = Key.objects.filter(pk__in=first).select_for_update(skip_locked=True)
    for pk in free.values_list("pk", flat=True):
        mark(pk, seconds)
        return True
    return False


def mark(key: int, seconds: float) -> None:
    Key.objects.filter(pk=key).exclude(look_at__lt=Now(seconds)).update(look_at=Now(seconds))


def first_held(gate: str) -> Look:
    """Let a batch of the gate's jobs go."""
    numbers = list(held_at(gate).values_list("job_id", flat=True)[:BATCH])
    return Look(numbers, 0 if len(numbers) == BATCH else None)


def id_of(number: int | None) -> str | None:
    return Job.objects.filter(number=number).values_list("id", flat=True).first()
