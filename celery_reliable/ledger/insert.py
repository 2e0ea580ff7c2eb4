"""New jobs, and the race for an id or an idempotency key."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import count, groupby
from typing import Any, NamedTuple

from django.db import IntegrityError

from ..db.base import Statement
from ..db.clock import Now, to_database
from ..db.connections import connection
from ..db.statements import dialect, execute, marks, write
from ..db.transactions import in_transaction, lock_for_writing, transaction
from ..models import Job, Key, Kind, Phase, Reason
from ..policy.keys import digest, held_key, next_key, ordering_gate
from ..policy.rules import Rules
from ..policy.secrets import Secrets
from ..policy.text import storable
from .rows import without_payload

#: How much of a key is kept for display. Its digest always covers all of it.
KEY_SHOWN = 1000
_ROWS_PER_INSERT = 500
_BYTES_PER_INSERT = 2**21
_OPTIONAL = ("schedule_id", "revision", "error", "parent_id", "root_id")
_INTO_KEYS = "INTO celery_reliable_key (kind, text, digest, gate, held, position, job)"
#: As a key's position: its job's number, which follows the order of the calls.
AT_THE_BACK = -1


class NewKey(NamedTuple):
    kind: int
    text: str
    digest: str | None
    gate: str
    held: str | None = None
    position: int | None = None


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
    #: It runs after the job that holds its idempotency key, and takes the key over.
    inherits_key: bool = False
    arguments_digest: str | None = None
    #: The job whose outcome it takes, in place of running its body.
    original: Job | None = None
    ordering_key: str | None = None
    #: The gate and the position of a job that it is part of the replacement of.
    ordering_place: tuple[str, int] | None = None
    breaker_key: str | None = None
    parent_id: str | None = None
    root_id: str | None = None
    schedule_id: int | None = None
    scheduled_for: datetime | None = None
    revision: int = 0
    retried: bool = False
    error: str = ""
    secrets: Secrets = field(default_factory=Secrets)
    #: Set once it is stored, if it has keys.
    number: int = 0

    def shown(self, key: str) -> str:
        """One of its keys as people see it."""
        return storable(self.secrets.cut_key(key), KEY_SHOWN)

    @property
    def key_gate(self) -> str | None:
        """Its idempotency key, among those of its task and its tenant."""
        if self.idempotency_key is None:
            return None
        return held_key(self.task, digest(self.idempotency_key), self.rules.scope)

    @property
    def held_key(self) -> str | None:
        gate = self.key_gate
        return next_key(gate) if gate and self.inherits_key else gate

    @property
    def kinds(self) -> int:
        given = (self.original, self.ordering_key, self.idempotency_key, self.breaker_key)
        return sum(kind for kind, key in zip(_KINDS, given, strict=True) if key is not None)

    @property
    def may_go_at_once(self) -> bool:
        """Its message can go out when it commits, unless a gate turns out to be closed."""
        return self.due is None and not (self.rules.plain or self.inherits_key or self.original)

    def key_rows(self) -> list[NewKey]:
        def key(kind: Kind, text: str, gate: str, held: Any = None, position: Any = None) -> None:
            keys.append(NewKey(kind.value, self.shown(text), digest(text), gate, held, position))

        keys: list[NewKey] = []
        if self.original:
            key(Kind.ORIGINAL, self.original.id, str(self.original.number), None, AT_THE_BACK)
        if self.ordering_key is not None:
            gate = ordering_gate(digest(self.ordering_key))
            its_gate, position = self.ordering_place or (None, None)
            key(
                Kind.ORDERING,
                self.ordering_key,
                gate,
                None,
                position if its_gate == gate else AT_THE_BACK,
            )
        if self.idempotency_key is not None:
            place = AT_THE_BACK if self.inherits_key else None
            key(Kind.IDEMPOTENCY, self.idempotency_key, self.key_gate or "", self.held_key, place)
        if self.breaker_key is not None:
            key(Kind.BREAKER, self.breaker_key, digest(self.breaker_key))
        return keys


_KINDS = [kind.value for kind in (Kind.ORIGINAL, Kind.ORDERING, Kind.IDEMPOTENCY, Kind.BREAKER)]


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


def _add_chunk(jobs: list[NewJob]) -> list[Existing | None]:
    found: dict[str, Existing] = {}
    left = jobs
    if in_transaction() and any(job.held_key for job in jobs):
        lock_for_writing()  # before the first look
    for tries in range(100):
        # A look comes first where a conflict would cost a job its place, or leave locks behind.
        by_id = tries or (left[0].revision and dialect().serialises_inserts)
        with transaction() if tries > 1 else nullcontext():
            found |= _existing(left, by_id=bool(by_id), latest=tries > 1)
        left = [job for job in left if job.id not in found]
        if not (left := left and _insert(left)):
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


def _insert(jobs: list[NewJob]) -> list[NewJob]:
    """Returns the jobs that met a conflict."""
    key = jobs[0].held_key if len(jobs) == 1 else None
    with dialect().one_inserter(connection(), key) if key else nullcontext():
        if len(jobs) > 1 or (key and in_transaction()):
            return _insert_in_transaction(jobs)
        return [] if _insert_alone(jobs[0]) else jobs


def _insert_alone(job: NewJob) -> bool:
    """In one statement where that is possible. A race for its key undoes the whole of that."""
    (columns, values), params = _row(job)
    sql = dialect().insert_ignoring(f"INTO celery_reliable_job ({columns}) VALUES {values}")
    if not job.kinds:
        return bool(execute(sql, params).rowcount)
    then = []
    for *fields, position in job.key_rows():
        place = Statement("number") if position == AT_THE_BACK else Statement("%s", [position])
        select = f"SELECT {marks(fields)}, {place.sql}, number FROM {{changed}}"
        then.append(Statement(f"INSERT {_INTO_KEYS} {select}", [*fields, *place.params]))
    try:
        rows = write(
            Statement(sql, params), "number", then, lambda cursor: [(cursor.lastrowid,)], hot=False
        )
    except IntegrityError:
        if in_transaction():
            raise
        return False
    job.number = rows[0][0] if rows else 0
    return bool(rows)


def _insert_in_transaction(jobs: list[NewJob]) -> list[NewJob]:
    """Conflicts are skipped, because an error would end the caller's transaction."""
    stored: list[NewJob] = []
    for _, alike in groupby(((_row(job), job) for job in jobs), key=lambda pair: pair[0][0]):
        stored += _insert_alike(list(alike))
    keys = [(job.number, key) for job in stored if job.kinds for key in job.key_rows()]
    if add_keys(keys) < len(keys):
        held = Key.objects.filter(job__in=[job.number for job in stored], held__isnull=False)
        winners = set(held.values_list("job", flat=True))
        losers = {job.number for job in stored if job.held_key and job.number not in winners}
        Job.objects.filter(number__in=losers).only("pk").delete()
        stored = [job for job in stored if not (job.kinds and job.number in losers)]
    ids = {job.id for job in stored}
    return [job for job in jobs if job.id not in ids]


def _insert_alike(rows: list[tuple[Any, NewJob]]) -> list[NewJob]:
    ((columns, values), _), jobs = rows[0][0], [job for _, job in rows]
    into = f"INTO celery_reliable_job ({columns}) VALUES {', '.join([values] * len(rows))}"
    sql, params = dialect().insert_ignoring(into), [v for (_, row), _ in rows for v in row]
    if dialect().can_return(connection()):
        numbers = dict(execute(f"{sql} RETURNING id, number", params).fetchall())
    elif execute(sql, params).rowcount == len(jobs) and not any(job.kinds for job in jobs):
        return jobs
    else:
        # Of two jobs with one id, at least one has a random revision, or they are one call.
        found = Job.objects.filter(id__in=[job.id for job in jobs])
        ours = {(job.id, job.revision) for job in jobs}
        stored = found.filter(keys=None).values_list("id", "revision", "number")
        numbers = {
            job_id: number for job_id, revision, number in stored if (job_id, revision) in ours
        }
    for job in jobs:
        job.number = numbers.get(job.id, 0)
    return [job for job in jobs if job.number]


def add_keys(keys: Sequence[tuple[int, NewKey]]) -> int:
    """Each with its job's number. Returns how many were not refused for what they would hold."""
    if not keys:
        return 0
    # One order for everyone, so that two batches with the same keys are less likely to deadlock.
    rows = [
        (*fields, number if position == AT_THE_BACK else position, number)
        for number, (*fields, position) in sorted(keys, key=lambda pair: pair[1].held or "")
    ]
    values = ", ".join([f"({marks(rows[0])})"] * len(rows))
    sql = dialect().insert_ignoring(f"{_INTO_KEYS} VALUES {values}")
    return int(execute(sql, [value for row in rows for value in row]).rowcount)


def _row(job: NewJob) -> tuple[tuple[str, str], list[Any]]:
    """The names, placeholders and values of the columns that differ from their defaults."""
    rules = job.rules
    if job.retried or job.arguments_digest:
        rules = replace(rules, retried=job.retried, arguments=job.arguments_digest)
    row: dict[str, Any] = {
        "id": job.id,
        "task": job.task,
        "queue": job.queue,
        "priority": job.priority,
        "message": job.message,
        "stored_rules": rules.stored,
        "phase": (Phase.SENT if job.sent else Phase.WAITING).value,
        "sends": int(job.sent),
    }
    for name in ("kinds", *_OPTIONAL):
        if value := getattr(job, name):
            row[name] = value
    places = ["%s"] * len(row)
    for name, when in (
        ("due_at", job.due),
        ("wake_at", job.due),
        ("expires_at", job.expires),
        ("scheduled_for", job.scheduled_for),
    ):
        if isinstance(when, datetime):
            row[name] = to_database(when)
            places.append("%s")
        elif when is not None:
            row[name] = float(when)
            places.append("{later}")
    return (", ".join(row), f"({', '.join(places)})"), list(row.values())
