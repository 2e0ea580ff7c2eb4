"""Idempotency keys. A call from the job that holds its key inherits the key, and waits until then.

So does a call that is made while a cancelled job holds it. Meanwhile it holds the key's `next_key`.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from django.db import IntegrityError
from django.db.models import F, QuerySet, Subquery

from ...db.base import Statement
from ...db.clock import Now
from ...db.transactions import transaction
from ...models import Job, Key, Kind, Phase, Reason
from ..rows import of_job, without_payload
from .base import SOON, Gate, Look, Wait, Why, Words, id_of, queue


class Idempotency(Gate):
    kind = Kind.IDEMPOTENCY
    maybe_closed = "k.position IS NOT NULL"
    marks_each_end = has_duplicates = True

    def wait(self, job: Job, key: Key) -> Wait | None:
        return None if key.position is None or _inherit(key) else Wait()

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        # A key that came from a replaced job has its time already.
        if key_ttl:
            return [
                cls.update("look_at = {now}, held_until = COALESCE(held_until, {later})", key_ttl)
            ]
        held = "NULL" if key_ttl is None else "CASE WHEN held_until IS NOT NULL THEN held END"
        return [cls.update(f"look_at = {{now}}, position = NULL, held = {held}")]

    @classmethod
    def rejoin(cls, numbers: Sequence[int]) -> bool:
        gates = dict(Key.objects.filter(job__in=numbers, kind=cls.kind).values_list("pk", "gate"))
        over = Key.objects.filter(held_until__lte=Now())
        holders = over.filter(held__in=gates.values()).values_list("pk", of_job("phase"))
        over.filter(pk__in=[pk for pk, phase in holders if phase == Phase.SUCCEEDED]).update(
            held=None
        )
        return _take(gates)

    @classmethod
    def look(cls, gate: str) -> Look:
        for waiting in queue(gate)[:1]:
            key = Key.objects.select_for_update(skip_locked=True).filter(pk=waiting.pk).first()
            if key and key.position is not None and _inherit(key):
                return Look([key.job_id])
            holder = _holder(gate)
            # The end of a holder that is still to come leaves a mark of its own.
            is_to_come = holder and holder.job.phase < Phase.SUCCEEDED
            return Look(_if_held(holder), None if is_to_come else SOON * 4)
        return Look(_if_held(_holder(gate)))

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        if key.position is None or (holder := _holder(key.gate)) is None:
            return None
        other = id_of(holder.job.number)
        return Why(f"It runs after job {other}, which has its idempotency key.", other)


class _Holder(NamedTuple):
    key: int
    job: Job


def _holder(gate: str) -> _Holder | None:
    """Read in one statement, but not by a join, for which a planner may walk all jobs."""
    key = Key.objects.filter(held=gate)
    jobs = without_payload().filter(number=Subquery(key.values("job")[:1]))
    found: QuerySet[Any] = jobs.annotate(held_key=Subquery(key.values("pk")[:1]))
    return next((_Holder(job.held_key, job) for job in found), None)


def _if_held(holder: _Holder | None) -> list[int]:
    """A job may have inherited its key at a look that found the job itself locked."""
    return [holder.job.number] if holder and holder.job.phase == Phase.HELD else []


def _inherit(key: Key) -> bool:
    if holder := _holder(key.gate):
        if holder.key == key.pk:
            return True
        if _is_busy(holder.job) and not _is_behind(holder.job, key.job_id):
            return False
        if not Key.objects.select_for_update(skip_locked=True).filter(pk=holder.key):
            return False
        Key.objects.filter(pk=holder.key).update(held=None, held_until=None)
    return _take([key.pk])


def _take(keys: Collection[int]) -> bool:
    try:
        with transaction(savepoint=True):
            return Key.objects.filter(pk__in=keys).update(held=F("gate"), position=None) == len(
                keys
            )
    except IntegrityError:
        return False


def _is_busy(holder: Job) -> bool:
    if holder.reason == Reason.REPLACED:
        return bool(holder.owed and holder.owed.next_owed)
    return holder.phase < Phase.SUCCEEDED


def _is_behind(holder: Job, number: int) -> bool:
    """One that is behind a job on their ordering key could never end first."""
    theirs = holder.key(Kind.ORDERING)
    if theirs is None or theirs.position is None or theirs.held:
        return False
    ahead = queue(theirs.gate).filter(job=number, position__lt=theirs.position)
    return ahead.exists()
