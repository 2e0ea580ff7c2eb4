"""What may keep a due job from starting. Each is a `Gate`, and the ledger knows no other kind."""

from functools import cache

from ...models import Job, Kind
from .base import Gate
from .breaker import Breaker
from .debounce import Debounce
from .event import Event
from .idempotency import Idempotency
from .limits import Concurrency, Limits, Rate
from .ordering import Ordering
from .original import Original
from .pause import Pause

#: In the order in which they are asked and locked.
GATES: dict[Kind, type[Gate]] = {
    gate.kind: gate
    for gate in (
        Event,
        Pause,
        Original,
        Debounce,
        Ordering,
        Idempotency,
        Breaker,
        Concurrency,
        Rate,
        Limits,
    )
}
ORDER = {kind.value: place for place, kind in enumerate(GATES)}
OF_ALL_JOBS = [gate for gate in GATES.values() if gate.is_of_all_jobs]


@cache
def among(kinds: int) -> tuple[type[Gate], ...]:
    """The gates at which a job has keys."""
    return tuple(gate for kind, gate in GATES.items() if kinds & kind)


@cache
def maybe_closed(kinds: int) -> str:
    """SQL that is false of a job with these kinds of key if all of its gates are open."""
    keyed = [gate for gate in among(kinds) if gate.maybe_closed]
    closed = " OR ".join(f"(k.kind = {gate.kind.value} AND {gate.maybe_closed})" for gate in keyed)
    own = "celery_reliable_key k WHERE k.job = celery_reliable_job.number"
    # A count, because a planner may answer EXISTS for the whole table at once.
    by_key = closed and f"(SELECT COUNT(*) FROM {own} AND ({closed})) > 0"
    by_job = (
        gate.maybe_closed_to_job(kinds) for gate in dict.fromkeys((*OF_ALL_JOBS, *among(kinds)))
    )
    return " OR ".join(filter(None, (by_key, *by_job)))


def stand_aside(job: Job) -> None:
    for gate in among(job.kinds):
        gate.stand_aside(job)


@cache
def is_exclusive(kinds: int) -> bool:
    return any(gate.is_exclusive for gate in among(kinds))


@cache
def is_shared(kinds: int) -> bool:
    return any(gate.is_shared for gate in among(kinds))


@cache
def counts_starts(kinds: int) -> bool:
    return any(gate.counts_starts for gate in among(kinds))


@cache
def has_duplicates(kinds: int) -> bool:
    return any(gate.has_duplicates for gate in among(kinds))


@cache
def marks_left(kinds: int) -> int:
    """By a success that never had to ask a gate."""
    return sum(gate.marks_each_end for gate in among(kinds))
