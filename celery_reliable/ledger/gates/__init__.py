"""What may keep a due job from starting. Each is a `Gate`, and the ledger knows no other kind."""

from functools import cache

from ...models import Kind
from .base import Gate
from .breaker import Breaker
from .idempotency import Idempotency
from .ordering import Ordering
from .original import Original

GATES: dict[Kind, type[Gate]] = {
    gate.kind: gate for gate in (Original, Ordering, Idempotency, Breaker)
}


@cache
def among(kinds: int) -> tuple[type[Gate], ...]:
    """The gates of a job, in the order in which they are asked and locked."""
    return tuple(GATES[kind] for kind in Kind if kinds & kind)


@cache
def maybe_closed(kinds: int) -> str:
    """SQL that is false of a job with these kinds of key if all of its gates are open."""
    closed = " OR ".join(f"(k.kind = {g.kind.value} AND {g.maybe_closed})" for g in among(kinds))
    own = "celery_reliable_key k WHERE k.job = celery_reliable_job.number"
    # A count, because a planner may answer EXISTS for the whole table at once.
    return f"(SELECT COUNT(*) FROM {own} AND ({closed})) > 0" if closed else "1 = 0"


@cache
def is_exclusive(kinds: int) -> bool:
    return any(gate.is_exclusive for gate in among(kinds))


@cache
def marks_left(kinds: int) -> int:
    """By a success that never had to ask a gate."""
    return sum(gate.marks_each_end for gate in among(kinds))
