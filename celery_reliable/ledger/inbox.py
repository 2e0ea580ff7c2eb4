"""The inbox's rows. Each is *open*, or *waits* for a sweeper that knows its task.

Writers' open transactions have rows here too, so no statement may wait for a row's lock.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from ..db.base import Statement
from ..db.statements import all_of, by_row, dialect, execute, marks, one_of
from ..db.transactions import transaction
from ..models import FollowUp, Inbox, Job, Key
from ..models.key import NO_JOB
from ..policy.backoff import growing
from ..policy.inbox import TEXT_BYTES, read_text
from . import dispatch, insert, states
from .new_job import NewJob
from .rows import rules_or_safest
from .states import PENDING, Event, later

BATCH = 500
#: Seconds for which a sweeper has rows to itself, and leaves an unknown task to the others.
LEASE = GRACE = 1.0

#: Rows that one statement passes over, so that it stays well within its deadline.
_MOST_SKIPPED = 100_000
_TABLE = "celery_reliable_inbox"
#: In place of a task, once a row's placeholder has ended.
_ENDED = "(ended)"
_UNKNOWN = "no worker or beat that read its inbox row knows its task"
#: As long as any job is offered to workers that do not know it.
_WAIT = sum(growing(n, first=1, cap=dispatch.LONGEST_WAIT) for n in range(1, dispatch.MOST_SENDS))


@dataclass
class Row:
    id: int
    task: bytes | None
    #: Of `args` and `kwargs` together.
    size: int
    failures: int
    placeholder: int | None
    is_taken: bool
    #: A sweeper that does not know its task has seen it, and the grace has passed since.
    is_passed: bool
    is_unwanted: bool
    #: Its task, or empty if that is no name.
    name: str = ""
    #: These are read only for a row that is taken.
    tenant: bytes | None = None
    args: bytes | None = None
    kwargs: bytes | None = None
    #: That of its placeholder, which its job takes over.
    job_id: str | None = None

    def __post_init__(self) -> None:
        with suppress(ValueError):
            self.name = read_text("task", self.task)


def open_rows() -> QuerySet[Inbox]:
    return Inbox.objects.filter(waits_for="")


def placeholders() -> QuerySet[Inbox, Any]:
    """The latest first."""
    rows = Inbox.objects.filter(placeholder__isnull=False)
    return rows.order_by("-placeholder").values("placeholder")


def is_placeholder(job: Job) -> bool:
    """Such a job has neither its task's keys nor its route, so nobody may start it."""
    may_be = job.started_at is None and rules_or_safest(job).secrets  # saves most jobs the query
    return may_be and Inbox.objects.filter(placeholder=job.number).exists()


def waited_for(names: Collection[str]) -> set[str]:
    """Those of these tasks that rows are waiting for."""
    if not (names and placeholders()[:1]):
        return set()
    first = f"SELECT DISTINCT waits_for FROM {_TABLE} WHERE waits_for IN ({marks(names)})"
    return {name for (name,) in execute(first, list(names)).fetchall()}


def oldest(known: Collection[str], skipped: Collection[int] = ()) -> list[Row]:
    """A batch of the open rows and those that wait for a `known` task, in the order of insertion.

    Ids do not follow commit order, so there is no cursor: each batch starts from the least id.
    It has no row of the same task as a `skipped` one, while that is there.
    """
    # Before the others, so that a row which begins to wait is not missed.
    rows = _first("", skipped)
    for name in waited_for(known):
        rows |= _first(name, skipped)
    return [rows[each] for each in sorted(rows)[:BATCH]]


def _first(waits_for: str, skipped: Collection[int]) -> dict[int, Row]:
    its = dialect()
    size = " + ".join(f"COALESCE({its.size_of(name)}, 0)" for name in ("args", "kwargs"))
    task, others = its.start_of("task", TEXT_BYTES), ""
    if skipped:
        tasks = f"SELECT {task} FROM {_TABLE} WHERE id IN ({marks(skipped)}) AND task IS NOT NULL"
        others = f"AND id <= {max(skipped) + _MOST_SKIPPED} AND {task} NOT IN ({tasks})"
    sql = f"""SELECT id, {task}, {size}, failures, placeholder,
        taken_until > {{now}}, passed_at IS NOT NULL, passed_at <= {{later}}
        FROM {_TABLE} WHERE waits_for = %s {others} ORDER BY waits_for, id LIMIT {BATCH}"""
    return {
        number: Row(number, _bytes(task), size, failures, job, bool(taken), bool(seen), bool(old))
        for number, task, size, failures, job, taken, seen, old in execute(
            sql, [-GRACE, waits_for, *skipped]
        ).fetchall()
    }


def _bytes(value: Any) -> bytes | None:
    if isinstance(value, str):
        return value.encode()
    return None if value is None else bytes(value)


def lock(rows: Sequence[Row], *, untaken: bool = False) -> set[int]:
    """Returns the ids of those that are still there, and that nobody else has locked."""
    if not rows:
        return set()
    where = one_of("id", [row.id for row in rows])
    if untaken:
        where = all_of(where, "(taken_until IS NULL OR taken_until <= {now})")
    sql = f"SELECT id, placeholder FROM {_TABLE} WHERE {where.sql} {dialect().skip_locked}"
    found = dict(execute(sql, where.params).fetchall())
    for row in rows:
        row.placeholder = found.get(row.id, row.placeholder)
    return set(found)


def _update(rows: Sequence[Row], change: Statement) -> None:
    if rows:
        ids = one_of("id", [row.id for row in rows])
        sql = f"UPDATE {_TABLE} SET {change.sql} WHERE {ids.sql}"
        execute(sql, [*change.params, *ids.params])


def take(rows: Sequence[Row], seconds: float, *, failed: bool = False) -> None:
    """Keep sweepers off locked rows for so long."""
    until = later(seconds) if seconds else Statement("NULL")
    change = f"taken_until = {until.sql}, failures = failures + {int(failed)}"
    _update(rows, Statement(change, until.params))


def pass_over(rows: Sequence[Row]) -> None:
    """The grace of these locked rows begins."""
    _update(rows, Statement("passed_at = {now}"))


def read_rest(rows: Sequence[Row], length: int) -> list[Row]:
    """Returns those that are still there. Each text is cut after about `length` bytes."""
    by_id, start_of = {row.id: row for row in rows}, dialect().start_of
    texts = [start_of("tenant", TEXT_BYTES), start_of("args", length), start_of("kwargs", length)]
    sql = f"""SELECT id, (SELECT j.id FROM celery_reliable_job j WHERE j.number = placeholder),
        {", ".join(texts)} FROM {_TABLE} WHERE id IN ({marks(by_id)})"""
    found = execute(sql, list(by_id)).fetchall()
    for number, job_id, *values in found:
        row = by_id[number]
        row.job_id, (row.tenant, row.args, row.kwargs) = job_id, map(_bytes, values)
    return [by_id[number] for number in sorted(row[0] for row in found)]


def remove(rows: Sequence[Row]) -> set[int]:
    """Delete locked rows and their placeholders. Returns the ids of those that are to have a job.

    A placeholder that has been cancelled, deleted or run has been the row's job. If it has ended
    without running, its row stays for `is_placeholder`.
    """
    unused: set[int] = set()
    ended: set[int] = set()
    if numbers := [row.placeholder for row in rows if row.placeholder]:
        jobs = Job.objects.select_for_update().filter(number__in=numbers).order_by("number")
        for number, phase, started in jobs.values_list("number", "phase", "started_at"):
            if not started:
                (unused if phase in PENDING else ended).add(number)
        # The mark on a pause's key must stay until it has been looked at.
        Key.objects.filter(job__in=unused, look_at__isnull=False).update(job=NO_JOB)
        Job.objects.filter(number__in=unused).only("pk").delete()
    kept = [row for row in rows if row.placeholder in ended]
    _update(kept, Statement("waits_for = %s, args = NULL, kwargs = NULL", [_ENDED]))
    if ids := [row.id for row in rows if row.placeholder not in ended]:
        execute(dialect().delete_by_id(_TABLE, ids))
    return {row.id for row in rows if not row.placeholder or row.placeholder in unused}


def add_placeholders(jobs: Sequence[tuple[Row, NewJob]]) -> None:
    """Locked rows begin to wait. A placeholder is sent once, when it is time to give up."""
    if not jobs:
        return
    insert.add([job for _, job in jobs])
    stored = Job.objects.filter(id__in=[job.id for _, job in jobs])
    numbers: Mapping[str, int] = dict(stored.values_list("id", "number"))
    waiting = {"wake_at": later(_WAIT), "sends": dispatch.MOST_SENDS, "error": _UNKNOWN}
    states.move_all(Event.POSTPONE, list(numbers.values()), Job, **waiting)
    name = by_row("waits_for", "id", {row.id: row.name for row, _ in jobs})
    number = by_row("placeholder", "id", {row.id: numbers[job.id] for row, job in jobs})
    change = f"taken_until = NULL, waits_for = {name.sql}, placeholder = {number.sql}"
    _update([row for row, _ in jobs], Statement(change, [*name.params, *number.params]))


def owe_nothing(job_ids: Collection[str]) -> None:
    """For jobs that have given up with no task that could hear of it."""
    if job_ids:
        numbers = Job.objects.filter(id__in=job_ids).values_list("number", flat=True)
        FollowUp.objects.filter(job__in=list(numbers)).delete()


def purge() -> Iterator[None]:
    """Delete the rows whose placeholders have been purged or deleted."""
    orphans = placeholders().exclude(Exists(Job.objects.filter(number=OuterRef("placeholder"))))
    while ids := list(orphans.values_list("id", flat=True)[:BATCH]):
        with transaction():
            rows = Inbox.objects.select_for_update(skip_locked=True).filter(id__in=ids)
            if not (locked := list(rows.values_list("id", flat=True))):
                return
            execute(dialect().delete_by_id(_TABLE, locked))
        yield
