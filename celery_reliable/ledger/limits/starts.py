"""When the bodies began that count against a rate.

A claim knows only that its body begins within its lease, and counts as a start at the end of that.
Its worker then gives the true time, so that the wait for a slot neither bunches starts nor is lost.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...db.statements import execute, marks, unindexed
from ...db.transactions import transaction
from ...models import Phase
from . import lanes

#: Seconds within which a start may be told again, as a later one.
_CORRECTED_WITHIN = 0.5


class Start(NamedTuple):
    number: int
    token: str
    #: The body began at least so many seconds ago.
    age: float


def record(starts: Sequence[Start]) -> list[int] | None:
    """Returns the jobs that this wakes, or None if nobody waits for these rates."""
    starts = list({each.number: each for each in starts}.values())
    numbers, tokens = [each.number for each in starts], [each.token for each in starts]
    theirs = f"job IN ({marks(numbers)}) AND {unindexed('period > 0')}"
    # A job that has been claimed again has a start that is not ours to tell of.
    is_ours = f"""
        SELECT 1 FROM celery_reliable_job j WHERE j.number = celery_reliable_place.job
        AND (j.token IN ({marks(tokens)}) OR j.phase + 0 = {Phase.SUCCEEDED.value})"""
    update = f"""
        UPDATE celery_reliable_place
        SET started_by = CASE job{" WHEN %s THEN {later}" * len(starts)} END
        WHERE {theirs} AND {unindexed("started_by > {later}")} AND ({is_ours}) IS NOT NULL"""
    awaited = f"""
        SELECT gate FROM celery_reliable_place p WHERE {theirs}
        AND (SELECT has_queue FROM celery_reliable_limit l WHERE l.id = p.gate)"""
    ages = [value for each in starts for value in (each.number, -float(each.age))]
    with transaction(at_gates=True):
        execute(update, [*ages, *numbers, -_CORRECTED_WITHIN, *tokens], hot=True)
        ids = {id for (id,) in execute(awaited, numbers, hot=True).fetchall()}
        return lanes.release(ids) if ids else None
