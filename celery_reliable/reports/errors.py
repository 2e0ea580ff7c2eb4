"""Failures, grouped by task, class and place."""

from datetime import datetime
from typing import Any

from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet, Subquery

from ..db.statements import in_batches
from ..ledger.rows import nth, of_last_attempt
from ..models import Attempt, Inbox, Job, Phase, Reason

#: So many of the newest failed attempts are read, and of the newest jobs that gave up.
MOST_FAILURES, MOST_GIVEN_UP = 100_000, 10_000

#: The reasons for which a job's last attempt is why it gave up.
_AFTER_FAILURE = (Reason.EXHAUSTED, Reason.CRASHED, Reason.NOT_RETRYABLE, Reason.REQUESTED)

SEEN = ("first_seen", "last_seen")

Row = dict[str, Any]


def failures() -> QuerySet[Attempt]:
    return Attempt.objects.filter(error_class__isnull=False, finished_at__isnull=False)


def newest(rows: QuerySet[Any], time: str, most: int) -> tuple[QuerySet[Any], datetime | None]:
    """About `most` of them, and if that leaves any out, since when those are."""
    edge = nth(rows, f"-{time}", most + 1)
    return (rows.filter(**{f"{time}__gte": edge}) if edge else rows), edge


def counted(
    since: datetime | None, *columns: str, **only: str
) -> tuple[list[Row], datetime | None]:
    """Failed attempts by these columns, and since when they were read if that is later."""
    rows = failures().filter(finished_at__gte=since) if since else failures()
    rows, edge = newest(rows, "finished_at", MOST_FAILURES)
    times = {"first_seen": Min("finished_at"), "last_seen": Max("finished_at")}
    found = (
        rows.filter(**only).values(*columns).annotate(count=Count("*"), latest=Max("id"), **times)
    )
    return [dict(row) for row in found], edge


def classes() -> list[str]:
    return [row["error_class"] for row in counted(None, "error_class")[0]]


def add_messages(rows: list[Row]) -> None:
    """Each of `counted` gets the "message" and the "job" of its latest failure."""
    latest: dict[int, Any] = {}
    for ids in in_batches([row["latest"] for row in rows if "latest" in row]):
        attempts = Attempt.objects.filter(id__in=ids).values_list("id", "error", "job")
        latest |= {its_id: rest for its_id, *rest in attempts}
    jobs = Job.objects.only("id").in_bulk([number for _, number in latest.values()])
    for row in rows:
        message, number = latest.get(row.pop("latest", 0), (row.get("message", ""), 0))
        row.update(message=message, job=jobs[number].id if number in jobs else row.get("job"))


def read(since: datetime | None, listed: int, *, task: str | None, show_data: bool) -> Row:
    """The "groups" that were last seen come first. A place is data, as it is from a traceback.

    A group's "gave_up" counts the jobs that gave up after such an attempt, whenever that was.
    Those that gave up for another cause are grouped by their reason, as an "error".
    """
    columns = ("task", "error_class", "place")[: 2 + show_data]
    only = {} if task is None else {"task": task}
    rows, edge = counted(since, *columns, **only)
    groups = {tuple(map(row.pop, columns)): row | {"gave_up": 0} for row in rows}
    given_up, is_capped = _given_up()
    for job, kind in given_up:
        key = (job.task, *(kind or (job.reason, None)))[: len(columns)]
        if not kind and task in (None, job.task) and job.wake_at >= (since or job.wake_at):
            first = {"count": 0, "gave_up": 0, "last_seen": job.wake_at, "job": job.id}
            group = groups.setdefault(key, first | {"message": _reason_text(job.reason)})
            group.update(count=group["count"] + 1, first_seen=job.wake_at)
        if key in groups:
            groups[key]["gave_up"] += 1
            if not (job.stands_in or job.reason == Reason.BAD_CALL):
                groups[key]["can_be_retried"] = True
    found = [
        {"task": task, "error": error, "place": place[0] if place else None, **row}
        for (task, error, *place), row in groups.items()
    ]
    found.sort(key=lambda row: row["last_seen"], reverse=True)
    add_messages(shown := found[:listed])
    for row in shown:
        row["message"] = row["message"] if show_data or row["error"] in Reason.values else ""
        row.setdefault("can_be_retried", is_capped and row["error"] != Reason.BAD_CALL)
    more = len(found) - len(shown)
    return {"groups": shown, "more": more, "read_since": edge, "gave_up_is_capped": is_capped}


def _reason_text(reason: str) -> str:
    return f"It gave up, as {Reason(reason).label}." if reason in Reason.values else ""


def _last(column: str) -> Subquery:
    return Subquery(of_last_attempt(column, OuterRef("number")))


def _given_up() -> tuple[list[tuple[Any, tuple[str, str] | None]], bool]:
    """Newest first, each with the class and place of its last attempt if that was why."""
    stands_in = Exists(Inbox.objects.filter(placeholder=OuterRef("number")))
    rows = Job.objects.filter(phase=Phase.GAVE_UP).order_by("-wake_at")
    rows = rows.annotate(last=_last("id"), stands_in=stands_in)
    columns = ("id", "task", "reason", "wake_at", "last", "stands_in")
    jobs: Any = list(rows.values_list(*columns, named=True)[: MOST_GIVEN_UP + 1])
    kinds: dict[int, tuple[str, str]] = {}
    for ids in in_batches([job.last for job in jobs if job.last and job.reason in _AFTER_FAILURE]):
        attempts = Attempt.objects.filter(id__in=ids).values_list("id", "error_class", "place")
        kinds |= {its_id: (name, place or "") for its_id, name, place in attempts if name}
    return [(job, kinds.get(job.last)) for job in jobs[:MOST_GIVEN_UP]], len(jobs) > MOST_GIVEN_UP


def of_group(jobs: QuerySet[Job], error: str, place: str | None = None) -> QuerySet[Job]:
    """Those that have not succeeded, and whose last attempt failed so. Or with this reason."""
    jobs = jobs.alias(last_class=_last("error_class"))
    if error in Reason.values:
        jobs = jobs.filter(phase=Phase.GAVE_UP, reason=error)
        return jobs.filter(last_class=None) if error in _AFTER_FAILURE else jobs
    jobs = jobs.filter(~Q(phase=Phase.GAVE_UP) | Q(reason__in=_AFTER_FAILURE))
    alike = failures().filter(error_class=error)
    if place is not None:
        jobs, alike = jobs.alias(at=_last("place")).filter(at=place), alike.filter(place=place)
    phases = [phase for phase in Phase if phase not in (Phase.SUCCEEDED, Phase.FORWARDED)]
    # The subquery adds nothing to the meaning, but lets a planner start from a rare error.
    return jobs.filter(phase__in=phases, number__in=alike.values("job"), last_class=error)


def coverage(report: Row) -> list[str]:
    """What a report leaves out."""
    notes = [f"{report['more']:,} groups that were seen earlier are not listed."] * (
        report["more"] > 0
    )
    if report["read_since"]:
        notes.append(f"Only the newest {MOST_FAILURES:,} failed attempts were counted.")
    if report["gave_up_is_capped"]:
        notes.append(f"Only the newest {MOST_GIVEN_UP:,} jobs that gave up were counted.")
    return notes
