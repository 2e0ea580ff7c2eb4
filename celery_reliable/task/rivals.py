"""What a call means whose id or key belongs to another job, its rival."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..broker.message import HEIR, Message
from ..db.transactions import transaction
from ..ledger import replacements
from ..ledger.enqueue import NewJob, add
from ..models import Job, Reason
from .canvas import heir_mark, step_with_id


@contextmanager
def settled(job: NewJob, rival: Job | None, ahead: Any) -> Iterator[Job | None]:
    """Store the job if its rival only stands in for it. Yields the rival that remains, if any.

    `ahead` is the canvas that follows the call. The block is in the same transaction, because a
    job that has been moved aside no longer owes anything.
    """
    if rival is None or not replacements.stands_in(rival):
        yield rival
        return
    with transaction(savepoint=True):
        if rival.pk == job.id and _takes_over(job, rival):
            replacements.move_aside(rival, job)
            rival = add(job)
        if rival and _waits_for(rival, job, ahead):
            replacements.yield_key(rival)
            rival = add(job)
        yield rival


def _takes_over(job: NewJob, rival: Job) -> bool:
    """Whether the job is what its rival stands in for, and not some call sent twice."""
    if job.rules.plain:
        return False
    if rival.reason != Reason.REPLACED:
        return True
    headers = Message.load(job.message).headers
    if HEIR in headers:
        return heir_mark(rival.pk, rival.revision) in headers[HEIR]
    # A plain heir that replaces itself on a worker without this package passes no mark on.
    return _replacements_before(headers) > _replacements_before(Message.load(rival.message).headers)


def _replacements_before(headers: dict[str, Any]) -> int:
    return int(headers.get("replaced_task_nesting") or 0)


def _waits_for(rival: Job, job: NewJob, ahead: Any) -> bool:
    """Whether the job is part of what replaced the holder of its key, so cannot wait for that."""
    if rival.pk == job.id or rival.reason != Reason.REPLACED:
        return False
    holder = rival.duplicate_of or rival.pk
    return holder == job.id or step_with_id(ahead, holder) is not None


def as_follower(job: NewJob, first: str) -> NewJob:
    """A job that runs no body, and only waits for the outcome of `first`."""
    rules = replace(job.rules, hook=False, breaker=None, watched=True)
    unkeyed: dict[str, Any] = dict.fromkeys(("idempotency_key", "ordering_key", "breaker_key"))
    return replace(job, rules=rules, duplicate_of=first, sent=False, **unkeyed)
