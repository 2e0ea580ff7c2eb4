"""The state of the whole ledger. Every figure is exact, or the report says that it is not."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Case, Count, Max, Q, QuerySet, When

from ..db.clock import database_now
from ..ledger import lost, processes, recovery
from ..models import Attempt, BreakerState, Job, Outcome, Phase, Process, State
from ..models.job import OWING
from ..policy.timing import MISFIRE_AFTER
from . import periods, problems
from .jobs import PHASES, in_state, key_text
from .schedules import MOST_READ, broken_schedules, late_schedules
from .words import error_text

#: Counting stops here, unless exact counts are asked for.
COUNT_CAP = 100_000
#: Rows of each list, unless more are asked for.
LISTED = 20
_RECENT_FAILURES = 10_000
_BACKLOG_READ = 1_000
_RESEND_WAIT = timedelta(seconds=lost.LONGEST_RESEND_WAIT)

Row = dict[str, Any]


def counts(cap: int | None, exact: Collection[str] = ()) -> tuple[dict[str, int], list[str]]:
    """Jobs by state, with plain tasks apart as "sent", and the states that reached `cap`."""
    # A job that owes a follow-up has ended, but has the phase of an unfinished one.
    owing = list(Job.objects.filter(OWING).values_list("state", "phase").annotate(n=Count("*")))
    found, capped = {}, []
    for state, phases in PHASES.items():
        limit = None if state in exact else cap
        count = sum(n for its_state, _, n in owing if its_state == state)
        for phase in phases:
            others = sum(n for _, its_phase, n in owing if its_phase == phase)
            rows: QuerySet[Job, Any] = Job.objects.filter(phase=phase)
            if limit:
                rows = rows.order_by("wake_at").values("wake_at")[: limit + others]
            count += max(rows.count() - others, 0)
        found[state] = min(count, limit or count)
        if found[state] == limit:
            capped.append(state)
    return found, capped


def overdue(now: datetime) -> list[Row]:
    """The oldest job of each queue that is due and that neither a key nor a breaker holds."""
    # Time spent behind a key or a breaker is not time that a worker has kept it waiting.
    since = Case(When(line=None, breaker=None, then="due_at"), default="wake_at")
    columns = ("pk", "task", "queue", since, "state")
    waiting = Job.objects.filter(phase=Phase.WAITING, finished_at=None).order_by("wake_at")
    resent = waiting.filter(wake_at__gt=now, wake_at__lte=now + _RESEND_WAIT, sends__gt=0)
    postponed = Job.objects.filter(held_since__isnull=False).exclude(phase=Phase.HELD)
    rows: list[Any] = []
    for jobs in (waiting.filter(wake_at__lte=now), resent, postponed.order_by("held_since")):
        while batch := list(jobs.values_list(*columns)[:_BACKLOG_READ]):
            rows += batch
            if len(batch) < _BACKLOG_READ:
                break
            jobs = jobs.exclude(queue__in={row[2] for row in batch})  # others may be behind them
    for route in lost.routes():
        sent = Job.objects.filter(phase=Phase.SENT, queue=route.queue, priority=route.priority)
        rows += sent.filter(finished_at=None).order_by("wake_at").values_list(*columns)[:20]
    oldest: dict[str, Row] = {}
    for job_id, task, queue, due_at, state in sorted(rows, key=lambda row: row[3]):
        if state == State.PENDING and due_at <= now:
            age = (now - due_at).total_seconds()
            oldest.setdefault(queue, {"queue": queue, "id": job_id, "task": task, "seconds": age})
    return list(oldest.values())


def _claimed(jobs: QuerySet[Job], now: datetime) -> list[Row]:
    """All of them: there are at most as many as workers have had slots."""
    rows = jobs.filter(phase=Phase.RUNNING, started_at__isnull=False).order_by("started_at")
    return [
        {"id": pk, "task": task, "worker": worker, "seconds": (now - start).total_seconds()}
        for pk, task, worker, start in rows.values_list("pk", "task", "worker", "started_at")
    ]


def failing_tasks(now: datetime) -> tuple[list[Row], bool]:
    """Each with its latest error, and whether the last day had more attempts than were read."""
    attempts = Attempt.objects.filter(finished_at__gte=now - timedelta(days=1))
    newest_first = attempts.order_by("-finished_at").values_list("task", "outcome", "error")
    rows = list(newest_first[: _RECENT_FAILURES + 1])
    failures: Counter[str] = Counter()
    latest: dict[str, str] = {}
    for task, outcome, error in rows[:_RECENT_FAILURES]:
        # A bare self.retry() is polling, and no failure.
        if outcome in (Outcome.FAILED, Outcome.CRASHED) and not error.startswith("Retry: "):
            failures[task] += 1
            latest.setdefault(task, error)
    found = [{"task": t, "failures": n, "error": latest[t]} for t, n in failures.most_common()]
    return found, len(rows) > _RECENT_FAILURES


def failing_follow_ups() -> QuerySet[Job, Any]:
    jobs = Job.objects.filter(OWING, follow_ups__gt=0).order_by("-follow_ups", "pk")
    return jobs.values("id", "task", "follow_ups", "follow_up_error")


def open_breakers(*, show_data: bool) -> list[Row]:
    """Those that hold the most jobs come first."""
    opened = BreakerState.objects.filter(open_until__isnull=False)
    jobs = Job.objects.filter(phase=Phase.HELD, breaker__isnull=False)
    held = dict(jobs.values_list("breaker").annotate(n=Count("*")))
    rows: list[Row] = [
        {**row, "key": key_text(row["key"], show_data=show_data), "held": held.get(row["id"], 0)}
        for row in opened.values("id", "key", "failures", "open_until")
    ]
    return sorted(rows, key=lambda row: (-row["held"], row["key"], row["open_until"]))


def presence(kind: str) -> Row:
    last_seen = Process.objects.filter(kind=kind).aggregate(at=Max("seen_at"))["at"]
    return {"alive": processes.living(kind).count(), "last_seen": last_seen}


def outcomes(now: datetime, step: timedelta, buckets: int) -> list[Row]:
    """How many jobs ended in each period, oldest first."""
    starts = [now - step * index for index in range(buckets, 0, -1)]
    # Successes are too many to read, so they go by `wake_at`, which the index has.
    successes = Job.objects.filter(phase=Phase.SUCCEEDED)
    others = Job.objects.filter(
        Q(phase__in=(Phase.GAVE_UP, Phase.CANCELLED), wake_at__gt=starts[0]) | OWING
    )
    per_period = [
        Count("state", filter=Q(finished_at__gt=start, finished_at__lte=start + step))
        for start in starts
    ]
    by_state = others.values_list("state").annotate(
        **{f"n{index}": count for index, count in enumerate(per_period)}
    )
    ended = {state: found for state, *found in by_state}
    rows = []
    for index, start in enumerate(starts):
        row: Row = {
            state: ended[state][index] if state in ended else 0
            for state in ("succeeded", "gave_up", "cancelled")
        }
        row["succeeded"] += successes.filter(wake_at__gt=start, wake_at__lte=start + step).count()
        rows.append({"start": start, **row})
    return rows


def start_delays(now: datetime) -> list[float]:
    """Seconds from due to start, of the newest successes of the last five minutes, sorted."""
    jobs = Job.objects.filter(phase=Phase.SUCCEEDED, wake_at__gt=now - timedelta(minutes=5))
    times = jobs.order_by("-wake_at").values_list("due_at", "started_at")[:1000]
    return sorted(max((start - due).total_seconds(), 0) for due, start in times if start)


@dataclass(frozen=True)
class Limits:
    """Seconds past which something counts as a problem."""

    overdue: float = 300
    running: float = 3600
    late: float = MISFIRE_AFTER.total_seconds()


def read(limits: Limits, *, cap: int | None, listed: int | None, show_data: bool) -> Row:
    """Each list has up to `listed` rows, and "more" says how many it leaves out.

    "at_least" names the states and the lists whose figures are lower bounds.
    """
    now = database_now()
    jobs, at_least = counts(cap)
    failing, sampled = failing_tasks(now)
    expired = _claimed(recovery.expired(), now)
    silent = {row["id"] for row in expired}
    long_ago = now - timedelta(seconds=limits.running)
    started = _claimed(Job.objects.filter(started_at__lt=long_ago), now)
    lists = {
        "overdue": overdue(now),
        "long_running": [row for row in started if row["id"] not in silent],
        "expired_leases": expired,
        "failing_tasks": failing,
        "failing_follow_ups": list(failing_follow_ups()[:listed]),
        "open_breakers": open_breakers(show_data=show_data),
        "broken_schedules": broken_schedules(),
        "late_schedules": late_schedules(now, limits.late),
    }
    for name, column in (
        ("failing_tasks", "error"),
        ("failing_follow_ups", "follow_up_error"),
        ("broken_schedules", "last_error"),
    ):
        for row in lists[name]:
            row[column] = error_text(row[column], show_data=show_data)
    totals = {name: len(rows) for name, rows in lists.items()}
    if totals["failing_follow_ups"] == listed:
        totals["failing_follow_ups"] = max(failing_follow_ups().count(), listed)
    at_least += ["failing_tasks"] * sampled
    at_least += [n for n in ("broken_schedules", "late_schedules") if totals[n] >= MOST_READ]
    gave_up = in_state(Job.objects.all(), "gave_up")
    report: Row = {
        "now": now,
        "sent": jobs.pop("sent"),
        "jobs": jobs,
        "gave_up_last_day": gave_up.filter(periods.ended(since=now - timedelta(days=1))).count(),
        **lists,
        "at_least": at_least,
        "sweepers": presence(Process.SWEEPER),
        "beats": presence(Process.BEAT),
    }
    report["problems"] = problems.problems(report, limits.overdue)
    report["warnings"] = problems.warnings(totals, report["gave_up_last_day"])
    report |= {name: rows[:listed] for name, rows in lists.items()}
    return report | {"more": {name: totals[name] - len(report[name]) for name in lists}}


def footnote(report: Row, name: str) -> str:
    """What the list `name` leaves out, if anything."""
    more, inexact = report["more"][name], name in report["at_least"]
    notes = [f"and {'at least ' * inexact}{more:,} more"] if more else []
    if inexact and name == "failing_tasks":
        notes.append(f"counting only the newest {_RECENT_FAILURES:,} unsuccessful attempts")
    elif inexact and not more:
        notes.append("there may be more")
    return ", ".join(notes)
