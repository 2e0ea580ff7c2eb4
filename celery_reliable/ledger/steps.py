"""What a body records, under its claim.

A write in the body's own transaction must not lock the job's row, or nobody could cancel or
recover the job for as long as that lasts. So each record has a fence of its own too: of two
attempts that have read it, only one can write it.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ..db.base import Statement
from ..db.clock import Now, to_database
from ..db.statements import dialect, execute, write
from ..models import Attempt, Job, Key, Kind, Outcome, Phase, Report, Step, StepKind
from . import rekeying
from .new_job import NewKey

#: So that even a job whose checkpoint changes at every crash comes to an end.
MOST_FREE_CRASHES = 1000

_RUNNING, _CLAIMED = f"{Phase.RUNNING.value}", f"{Phase.RUNNING.value}, {Phase.STOPPING.value}"


class Fence(NamedTuple):
    number: int
    token: str


class Record(NamedTuple):
    """A `Step`, as an attempt knows it."""

    digest: str
    kind: str
    name: str
    value: bytes | None = None
    is_done: bool = False
    is_progress: bool = False
    #: Of the claim that last wrote it. Empty if it is not stored.
    token: str = ""
    #: When it was read, its time had come.
    is_over: bool = False
    item: str = ""


class Suspension(NamedTuple):
    record: Record
    #: From now, if this is its first time. None waits for ever.
    seconds: float | None
    #: Of the event that it waits for.
    gate: str | None = None


def under(fence: Fence, phases: str = _CLAIMED, *, lock: bool = False) -> Statement:
    """Ends a ``SELECT`` that gives one row if the job is still under this claim."""
    its = dialect()
    ours = f"number = %s AND {its.as_text('token')} = {its.as_text('%s')}"
    sql = f"FROM celery_reliable_job WHERE {ours} AND phase + 0 IN ({phases})"
    return Statement(f"{sql} {its.for_update}" if lock else sql, fence)


def phase_under(fence: Fence) -> int | None:
    """None if the claim is lost."""
    sql, params = under(fence)
    return next(
        (row[0] for row in execute(f"SELECT phase {sql}", params, hot=True).fetchall()), None
    )


def read(number: int) -> list[Record]:
    """In one query."""
    sql = """SELECT digest, kind, name, stored_value, is_done, token, until <= {now}, item
        FROM celery_reliable_step WHERE job = %s"""
    return [
        Record(key, kind, name, value and bytes(value), bool(done), False, token, bool(over), item)
        for key, kind, name, value, done, token, over, item in execute(sql, [number]).fetchall()
    ]


def save(fence: Fence, record: Record) -> int | None:
    """In one commit. Returns the job's phase, or None if nothing was recorded.

    That is when the claim is lost, or another attempt has written the record since it was read.
    It may be called again if its answer is lost.
    """
    if _write(fence, record, under(fence, _RUNNING, lock=True)):
        return Phase.RUNNING.value
    # A job that was cancelled meanwhile has done the work all the same.
    return Phase.STOPPING.value if _write(fence, record, under(fence, lock=True)) else None


def save_in_body(fence: Fence, record: Record) -> bool:
    """As `save`, in the body's transaction. It is for the caller to check the claim."""
    return _write(fence, record, Statement("FROM (SELECT 1) one WHERE 1 = 1"))


def _write(fence: Fence, record: Record, claimed: Statement) -> bool:
    changed = [record.value, record.is_done, record.is_progress, fence.token]
    into = f"""INTO celery_reliable_step
        (job, digest, kind, name, item, stored_value, is_done, is_progress, token, recorded_at)
        SELECT %s, %s, %s, %s, %s, %s, %s, %s, %s, {{now}} {claimed.sql}"""
    insert = Statement(
        dialect().insert_ignoring(into),
        [fence.number, *record[:3], record.item, *changed, *claimed.params],
    )
    update = Statement(
        f"""UPDATE celery_reliable_step
        SET stored_value = %s, is_done = %s, is_progress = %s, token = %s, recorded_at = {{now}}
        WHERE job = %s AND digest = %s AND token IN (%s, %s) AND EXISTS (SELECT 1 {claimed.sql})""",
        [*changed, fence.number, record.digest, record.token, fence.token, *claimed.params],
    )
    # An insert may have waited for the row of another of the body's threads.
    return first_that_writes((update, insert, update) if record.token else (insert, update))


def first_that_writes(statements: Sequence[Statement]) -> bool:
    return any(write(each, "job", [], lambda _: [()]) for each in statements)


def suspend(job: Job, suspension: Suspension) -> datetime:
    """A locked job begins to sleep or to wait, or goes on doing so. Returns when it is due."""
    record, seconds, gate = suspension
    until = None if seconds is None else job.now + timedelta(seconds=seconds)
    into = """INTO celery_reliable_step (job, digest, kind, name, item, until, token, recorded_at)
        VALUES (%s, %s, %s, %s, %s, %s, %s, {now})"""
    values = [job.number, *record[:3], record.item, to_database(until), job.token]
    if record.token or not execute(dialect().insert_ignoring(into), values).rowcount:
        known = Step.objects.filter(job=job.number, digest=record.digest)
        until = known.values_list("until", flat=True).get()
    if gate is None:
        return max(until or job.now, job.now)
    rekeying.change_keys(job, Kind.EVENT, [NewKey(Kind.EVENT.value, record.name, gate, gate)])
    key = Key.objects.filter(job=job.number, kind=Kind.EVENT)
    key.update(position=job.number, held_until=until)
    return job.now  # its gate will hold it


def sleep_of(job: Job) -> Step | None:
    """The sleep that a pending job is in."""
    if job.started_at is None or job.phase != Phase.WAITING:
        return None
    sleeps = Step.objects.filter(job=job.number, kind=StepKind.SLEEP, until=job.due_at)
    return next(iter(sleeps.filter(until__gt=Now())), None)


def has_got_further(job: Job) -> bool:
    """Whether the attempt that has a locked job's claim has recorded new progress."""
    if not Step.objects.filter(job=job.number, token=job.token, is_progress=True)[:1].values("id"):
        return False
    crashes = Attempt.objects.filter(job=job.number, outcome=Outcome.CRASHED).count()
    return crashes < MOST_FREE_CRASHES


def timeout_text(event: str) -> str:
    return f"The event {event!r} did not come in time"


def before_retry(jobs: Sequence[Job], *, afresh: bool) -> None:
    for model in (Step, Report) if afresh else ():
        model.objects.filter(job__in=[job.number for job in jobs]).delete()
    for job in jobs:
        if not afresh and job.error.startswith("TimeoutError: "):
            _forget_timeout(job)


def _forget_timeout(job: Job) -> None:
    """One that the body did not handle would only be raised again."""
    waits = Step.objects.filter(job=job.number, kind=StepKind.WAIT)
    timeouts = waits.filter(is_done=True, stored_value=None)
    named = [step for step in timeouts if job.error == f"TimeoutError: {timeout_text(step.name)}"]
    if named:
        max(named, key=lambda step: step.id).delete()
