"""The statements that store new jobs, keys and tags, and skip those that meet a conflict."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from django.db import IntegrityError

from ..db.base import Statement
from ..db.clock import to_database
from ..db.connections import connection
from ..db.statements import add_rows, dialect, execute, marks, write
from ..db.transactions import in_transaction
from ..models import Job, Key, Phase, Tag
from ..policy.envelope import compact
from .new_job import AT_THE_BACK, NewJob, NewKey

_OPTIONAL = ("schedule_id", "revision", "error", "parent_id", "root_id", "family")
_INTO_KEYS = "INTO celery_reliable_key (kind, text, digest, gate, held, terms, position, job)"
_INTO_TAGS = "INTO celery_reliable_tag (text, digest, scope, job)"


def add_jobs(jobs: list[NewJob]) -> list[NewJob]:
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
    if not job.has_rows:
        return bool(execute(sql, params, hot=True).rowcount)
    tag = f"INSERT {_INTO_TAGS} SELECT %s, %s, %s, number FROM {{changed}}"
    then = [Statement(tag, row) for row in job.tag_rows()]
    for *head, position, terms in job.key_rows():
        fields = [*head, terms]
        place = Statement("number") if position == AT_THE_BACK else Statement("%s", [position])
        select = f"SELECT {marks(fields)}, {place.sql}, number FROM {{changed}}"
        then.append(Statement(f"INSERT {_INTO_KEYS} {select}", [*fields, *place.params]))
    try:
        rows = write(Statement(sql, params), "number", then, lambda cursor: [(cursor.lastrowid,)])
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
    add_rows(
        _INTO_TAGS, [(*tag, job.number) for job in stored if job.tags for tag in job.tag_rows()]
    )
    ids = {job.id for job in stored}
    return [job for job in jobs if job.id not in ids]


def _insert_alike(rows: list[tuple[Any, NewJob]]) -> list[NewJob]:
    ((columns, values), _), jobs = rows[0][0], [job for _, job in rows]
    into = f"INTO celery_reliable_job ({columns}) VALUES {', '.join([values] * len(rows))}"
    sql, params = dialect().insert_ignoring(into), [v for (_, row), _ in rows for v in row]
    if dialect().can_return(connection()):
        numbers = dict(execute(f"{sql} RETURNING id, number", params).fetchall())
    elif execute(sql, params).rowcount == len(jobs) and not any(job.has_rows for job in jobs):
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
    # One order for everyone, so that two batches with the same keys are less likely to deadlock.
    rows = [
        (*fields, terms, number if position == AT_THE_BACK else position, number)
        for number, (*fields, position, terms) in sorted(keys, key=lambda pair: pair[1].held or "")
    ]
    return add_rows(_INTO_KEYS, rows)


def add_missing_tags(number: int, job: NewJob) -> None:
    """On MySQL, an insert that meets a row would lock the gap before it, and so other callers."""
    if job.tags:
        known = set(Tag.objects.filter(job=number).values_list("digest", flat=True))
        rows = sorted((row for row in job.tag_rows() if row[1] not in known), key=itemgetter(1))
        add_rows(_INTO_TAGS, [(*row, number) for row in rows])


def _row(job: NewJob) -> tuple[tuple[str, str], list[Any]]:
    """The names, placeholders and values of the columns that differ from their defaults."""
    rules = job.rules
    if job.retried or job.reused or job.arguments_digest:
        rules = replace(
            rules, retried=job.retried, reused=job.reused, arguments=job.arguments_digest
        )
    row: dict[str, Any] = {
        "id": job.id,
        "task": job.task,
        "queue": job.queue,
        "priority": job.priority,
        "message": compact(job.message),
        "stored_rules": rules.stored,
        "phase": (Phase.SENT if job.sent else Phase.WAITING).value,
        "sends": int(job.sent),
    }
    for name in ("kinds", *_OPTIONAL):
        if value := getattr(job, name):
            row[name] = value
    places = ["%s"] * len(row)
    for name, when in (
        ("due_at", due := job.first_due),
        ("wake_at", due),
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
