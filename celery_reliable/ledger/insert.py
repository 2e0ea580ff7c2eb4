"""Storing jobs, and the race for an id or an idempotency key."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import count
from typing import NamedTuple

from ..db.clock import Now
from ..db.statements import dialect, execute, marks
from ..db.transactions import in_transaction, lock_for_writing, transaction
from ..models import Job, Key, Phase, Reason
from ..policy.keys import next_key
from .new_job import NewJob
from .new_rows import add_jobs
from .rows import without_payload

_ROWS_PER_INSERT = 500
_BYTES_PER_INSERT = 2**21


class Existing(NamedTuple):
    """The job that has what a new job wants."""

    job: Job
    #: Its hold on the idempotency key, if that is what they have in common.
    key: Key | None = None


def add(jobs: Sequence[NewJob]) -> list[Existing | None]:
    """Store jobs. For each that is not stored, returns the job that has its id or its key."""
    if len(jobs) == 1:
        return _add_chunk(list(jobs))
    order = list(range(len(jobs)))
    if all(job.ordering_key is None for job in jobs):
        # One order for everyone, so that two batches with the same keys cannot deadlock.
        # Repeats come in later rounds, because a chunk ends at one.
        rounds: dict[str, Iterator[int]] = defaultdict(count)
        keys = [job.held_key for job in jobs]
        places = [(next(rounds[key]), key) if key else (0, "") for key in keys]
        order.sort(key=places.__getitem__)
    with transaction():
        chunks = _chunks([jobs[index] for index in order])
        found = dict(zip(order, [e for chunk in chunks for e in _add_chunk(chunk)], strict=True))
    return [found[index] for index in range(len(jobs))]


def add_again(job: NewJob) -> Existing | None:
    """Once the job that had its key has turned out to have let go of it."""
    return _add_chunk([job], earlier_tries=2)[0]


def _chunks(jobs: Sequence[NewJob]) -> Iterator[list[NewJob]]:
    chunk: list[NewJob] = []
    size, taken = 0, set[str | None]()
    for job in jobs:
        own = {job.id, job.held_key} - {None}
        # InnoDB deadlocks two sessions that wait on a unique key, so there each goes alone.
        alone = (len(own) > 1 or job.revision) and dialect().serialises_inserts
        full = len(chunk) == _ROWS_PER_INSERT or size + len(job.message) > _BYTES_PER_INSERT
        if chunk and (full or alone or not taken.isdisjoint(own)):
            yield chunk
            chunk, size, taken = [], 0, set()
        chunk.append(job)
        size += _BYTES_PER_INSERT if alone else len(job.message)
        taken |= own
    if chunk:
        yield chunk


def _add_chunk(jobs: list[NewJob], earlier_tries: int = 0) -> list[Existing | None]:
    found: dict[str, Existing] = {}
    left = jobs
    if in_transaction() and any(job.held_key for job in jobs):
        lock_for_writing()  # before the first look
    for tries in range(earlier_tries, 100):
        # A look comes first where a conflict would cost a job its place, or leave locks behind.
        by_id = tries or (left[0].revision and dialect().serialises_inserts)
        with transaction() if tries > 1 else nullcontext():
            found |= _existing(left, by_id=bool(by_id), latest=tries > 1)
        left = [job for job in left if job.id not in found]
        if not (left := left and add_jobs(left)):
            return [found.get(job.id) for job in jobs]
    raise RuntimeError(
        f"the database neither stores job {left[0].id!r} nor shows a duplicate of it"
    )


def _existing(jobs: list[NewJob], *, by_id: bool, latest: bool) -> dict[str, Existing]:
    """Under REPEATABLE READ, only a locking read sees the `latest`, past the snapshot."""
    holders = _holders(jobs, latest=latest)
    if not (holders or by_id):
        return {}
    rows = without_payload().select_for_update() if latest else without_payload()
    numbers = {key.job_id for key in holders.values()}
    # Locking a job after its key goes against the order, so only if it cannot be seen otherwise.
    by_number = without_payload().in_bulk(numbers)
    by_number |= rows.in_bulk(numbers - by_number.keys())
    found = {job.id: Existing(job) for job in rows.filter(id__in=[new.id for new in jobs])}
    for new in jobs:
        mine, waiting = holders.get(new.held_key), holders.get(next_key(new.key_gate or ""))
        if new.id in found or new.held_key is None:
            continue
        holder = by_number.get(mine.job_id) if mine else None
        if mine and holder and not _has_lapsed(mine, holder, is_awaited=bool(waiting)):
            found[new.id] = Existing(holder, mine)
        elif waiting and waiting.job_id in by_number:  # it is about to inherit the key
            found[new.id] = Existing(by_number[waiting.job_id], waiting)
        elif mine:
            Key.objects.filter(pk=mine.pk, held_until__lte=Now()).update(held=None)
    return found


def _holders(jobs: list[NewJob], *, latest: bool) -> dict[str | None, Key]:
    wanted = [key for job in jobs if (gate := job.key_gate) for key in (gate, next_key(gate))]
    if not wanted:
        return {}
    # Nearly always nobody has them, which this learns in a fifth of the time.
    held = f"SELECT held FROM celery_reliable_key WHERE held IN ({marks(wanted)})"
    if not (latest or execute(held, wanted).fetchall()):
        return {}
    keys = Key.objects.select_for_update() if latest else Key.objects.all()
    return {key.held: key for key in keys.filter(held__in=wanted)}


def _has_lapsed(key: Key, holder: Job, *, is_awaited: bool) -> bool:
    if holder.phase != Phase.SUCCEEDED or key.held_until is None:
        return False
    return bool(key.held_until <= holder.now or (is_awaited and holder.reason != Reason.REPLACED))
