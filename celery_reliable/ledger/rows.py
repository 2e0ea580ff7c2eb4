"""Reading and locking jobs."""

from collections.abc import Collection, Sequence
from typing import Any

from django.db.models import OuterRef, QuerySet, Subquery

from ..db.base import Statement
from ..db.clock import Now
from ..db.connections import connection
from ..db.loading import load
from ..db.statements import dialect, ending_in, execute, one_of
from ..models import Attempt, FollowUp, FormerId, Job, Key, Kind, State
from ..models.base import unindexed_id
from ..policy.rules import Rules

UNFINISHED = (State.PENDING, State.RUNNING)
PAYLOAD = ("message", "stored_result")
_SAFEST = Rules(hook=True, watched=True)


def without_payload() -> QuerySet[Job]:
    """Jobs without their large columns, and with the database's time as `now`."""
    return Job.objects.defer(*PAYLOAD).annotate(now=Now())


def lock(job: str | int, *, skip_locked: bool = False) -> Job | None:
    """By id or number alone: with more conditions, a planner may scan another index."""
    return next(iter(lock_all([job], skip_locked=skip_locked)), None)


def lock_all(jobs: Collection[str | int], *, skip_locked: bool) -> list[Job]:
    locking = dialect().skip_locked if skip_locked else dialect().for_update
    return load(Job, ending_in(among(jobs), locking), PAYLOAD) if jobs else []


def among(jobs: Collection[str | int]) -> Statement:
    return one_of("id" if any(isinstance(job, str) for job in jobs) else "number", jobs)


def lock_claimed(job_id: str, token: str) -> Job | None:
    """Lock the job that a token has claimed, or whose follow-up it has, whatever its id now is."""
    job = lock(job_id)
    if job and _has_token(job, token):
        return job
    former = FormerId.objects.filter(task_id=job_id)
    for number, *tokens in former.values_list("job", of_job("token"), of_job("token", FollowUp)):
        if token in tokens and (job := lock(number)) and _has_token(job, token):
            return job
    return None


def _has_token(job: Job, token: str) -> bool:
    return job.token == token or bool(job.finished_at and job.owed and job.owed.token == token)


def upsert(model: Any, rows: Sequence[Any], fields: Sequence[str]) -> None:
    """Insert rows, or set these fields of those that exist."""
    has_target = connection().features.supports_update_conflicts_with_target
    unique = ["pk"] if has_target else None
    model.objects.bulk_create(
        rows, 500, update_conflicts=True, update_fields=fields, unique_fields=unique
    )


def earliest(rows: QuerySet[Any, Any], column: str) -> Subquery:
    """Ordered, because for a bare EXISTS a planner may gamble on a scan of the table."""
    return Subquery(rows.order_by(column).values(column)[:1])


def nth(rows: QuerySet[Any, Any], order: str, count: int) -> Any:
    """The `count`th value in this order, if there are that many: where to stop reading."""
    values = rows.order_by(order).values_list(order.lstrip("-"), flat=True)
    return next(iter(values[count - 1 : count]), None)


def of_job(column: str, model: Any = Job) -> Subquery:
    """For a row that refers to a job. To join them, a planner may walk all jobs for each row."""
    return Subquery(model.objects.filter(pk=OuterRef("job")).values(column)[:1])


def of_last_attempt(column: str, job: int | OuterRef) -> QuerySet[Attempt, Any]:
    """One value, or none. The attempt with which a job succeeded has no row."""
    attempts = Attempt.objects.filter(job=job).order_by(unindexed_id().desc())
    return attempts.values_list(column, flat=True)[:1]


def is_readable(job: Job) -> bool:
    return rules_or_safest(job) is not _SAFEST


def rules_or_safest(job: Job) -> Rules:
    """The job's rules. If they are unreadable, assume that someone must hear how it ends."""
    try:
        return job.rules
    except ValueError:
        return _SAFEST


def column_of(number: int, name: str) -> Any:
    """One of text or bytes. None if the job has been deleted."""
    sql = f"SELECT {name} FROM celery_reliable_job WHERE number = %s"
    return next((value for (value,) in execute(sql, [number], hot=True).fetchall()), None)


def key_of(number: int, kind: Kind) -> Key | None:
    return min(Key.objects.filter(job=number, kind=kind), key=lambda key: key.id, default=None)
