"""New jobs, and the race for an idempotency key."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count, groupby
from typing import Any

from django.db.models import Q

from ..db.clock import to_database
from ..db.connections import connection
from ..db.statements import execute, execute_large
from ..db.transactions import one_inserter, transaction
from ..models import Job, Phase, State
from ..policy.keys import digest, held_key, next_key
from ..policy.rules import Rules
from ..policy.secrets import Secrets
from ..policy.text import storable
from .rows import light

#: How much of a key is kept for display. Its digest always covers all of it.
KEY_SHOWN = 1000
_ROWS_PER_INSERT = 500
_BYTES_PER_INSERT = 2**21
_OPTIONAL = (
    "held_key",
    "arguments_digest",
    "duplicate_of",
    "schedule_id",
    "revision",
    "retried",
    "error",
)


@dataclass
class NewJob:
    id: str
    task: str
    queue: str
    priority: int
    message: bytes
    rules: Rules
    #: Stored as sent: the caller publishes it, and the sweeper notices if that never happens.
    sent: bool = False
    #: A time, or seconds from now on the database's clock.
    due: datetime | float | None = None
    expires: datetime | float | None = None
    idempotency_key: str | None = None
    arguments_digest: str | None = None
    duplicate_of: str | None = None
    ordering_key: str | None = None
    breaker_key: str | None = None
    schedule_id: int | None = None
    scheduled_for: datetime | None = None
    revision: int = 0
    retried: bool = False
    error: str = ""
    position: int = field(default_factory=lambda: _next_position())
    secrets: Secrets = field(default_factory=Secrets)

    def shown(self, key: str) -> str:
        """One of its keys as people see it."""
        return storable(self.secrets.cut_key(key), KEY_SHOWN)

    @property
    def held_key(self) -> str | None:
        if self.idempotency_key is None:
            return None
        key = held_key(self.task, digest(self.idempotency_key), self.rules.scope)
        return next_key(key) if self.rules.inherits_key else key

    @property
    def unconditional(self) -> bool:
        """Nothing has to be checked or waited for before its message goes out."""
        gates = (self.due, self.ordering_key, self.breaker_key)
        return gates == (None, None, None) and not (self.rules.plain or self.rules.inherits_key)


_last_position = 0


def _next_position() -> int:
    global _last_position
    _last_position = max(time.time_ns(), _last_position + 1)
    return _last_position


def add(new: NewJob) -> Job | None:
    """Store a job, or return the job that already has its id or its key."""
    key, mysql = new.held_key, connection().vendor == "mysql"
    guarded = key and mysql
    for tries in count():
        # On MySQL, look first: inserting a duplicate leaves locks that hold up other keys,
        # and on which two calls that both take over an id would deadlock.
        if tries or guarded or (mysql and new.revision):
            rival = _rival(new, latest=tries > 1)
            if rival and not _make_way(rival, new):
                return rival
        with one_inserter(key) if guarded and key else nullcontext():
            if _insert([new]):
                return None
        if tries > 100:
            break
    raise RuntimeError(f"the database neither stores job {new.id!r} nor shows a duplicate of it")


def add_many(jobs: Sequence[NewJob]) -> dict[str, Job]:
    """`add` for jobs with fresh ids, in one transaction. Maps duplicates' ids to their rivals."""
    if all(job.ordering_key is None for job in jobs):
        # One order for everyone, so that two batches with the same keys cannot deadlock.
        jobs = sorted(jobs, key=lambda job: job.held_key or "")
    rivals: dict[str, Job] = {}
    with transaction(savepoint=True):
        for chunk in _chunks(jobs):
            if connection().vendor == "mysql" and chunk[0].held_key:
                rest = chunk
            elif _insert(chunk) == len(chunk):
                continue
            else:
                ids = [job.id for job in chunk]
                stored = set(Job.objects.filter(pk__in=ids).values_list("pk", flat=True))
                rest = [job for job in chunk if job.id not in stored]
            rivals |= {job.id: rival for job in rest if (rival := add(job))}
    return rivals


def _chunks(jobs: Sequence[NewJob]) -> Iterator[list[NewJob]]:
    for _, alike in groupby(jobs, key=lambda job: _row(job, "")[0]):
        chunk: list[NewJob] = []
        size = 0
        for job in alike:
            size += len(job.message)
            if chunk and (len(chunk) == _ROWS_PER_INSERT or size > _BYTES_PER_INSERT):
                yield chunk
                chunk, size = [], len(job.message)
            chunk.append(job)
        yield chunk


def _insert(jobs: Sequence[NewJob]) -> int:
    """Insert jobs of one shape. A conflict is skipped, because an error would end a transaction."""
    vendor = connection().vendor
    rows = [_row(job, vendor) for job in jobs]
    columns, values = rows[0][0]
    into = f"INTO celery_reliable_job ({columns}) VALUES {', '.join([values] * len(rows))}"
    sql = f"INSERT IGNORE {into}" if vendor == "mysql" else f"INSERT {into} ON CONFLICT DO NOTHING"
    params = [value for _, row in rows for value in row]
    inserted: int = (execute if len(rows) == 1 else execute_large)(sql, params).rowcount
    return inserted


def _row(job: NewJob, vendor: str) -> tuple[tuple[str, str], list[Any]]:
    """The names, placeholders and values of the columns that differ from their defaults."""
    row: dict[str, Any] = {
        "id": job.id,
        "task": job.task,
        "queue": job.queue,
        "priority": job.priority,
        "message": job.message,
        "policy": job.rules.stored,
        "phase": (Phase.SENT if job.sent else Phase.WAITING).value,
        "sends": int(job.sent),
    }
    for text, shown, hashed in (
        (job.idempotency_key, "idempotency_key", "key_digest"),
        (job.ordering_key, "ordering_key", "line"),
        (job.breaker_key, "breaker_key", "breaker"),
    ):
        if text is not None:
            row[shown], row[hashed] = job.shown(text), digest(text)
    if job.ordering_key is not None:
        row["position"] = job.position
    for name in _OPTIONAL:
        if value := getattr(job, name):
            row[name] = value
    marks = ["%s"] * len(row)
    for name, when in (
        ("due_at", job.due),
        ("wake_at", job.due),
        ("expires_at", job.expires),
        ("scheduled_for", job.scheduled_for),
    ):
        if isinstance(when, datetime):
            row[name] = to_database(when, vendor)
            marks.append("%s")
        elif when is not None:
            row[name] = float(when)
            marks.append("{later}")
    return (", ".join(row), f"({', '.join(marks)})"), list(row.values())


def _rival(new: NewJob, *, latest: bool) -> Job | None:
    same = Q(pk=new.id) | Q(held_key=new.held_key) if new.held_key else Q(pk=new.id)
    if latest:  # under REPEATABLE READ, only a locking read sees past the snapshot
        with transaction():
            rivals = list(light().filter(same).select_for_update())
    else:
        rivals = list(light().filter(same))
    return min(rivals, key=lambda job: job.pk != new.id, default=None)


def _make_way(rival: Job, new: NewJob) -> bool:
    """Free the key of a rival whose time is up."""
    if rival.pk == new.id or rival.state != State.SUCCEEDED:
        return False
    if rival.held_until and rival.held_until > rival.now:
        return False
    Job.objects.filter(pk=rival.pk, state=State.SUCCEEDED).update(held_key=None)
    return True
