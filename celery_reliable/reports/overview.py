"""The state of the whole ledger. Every query follows an index, or stops at a cap."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Case, Count, Max, When

from ..db.clock import database_now
from ..ledger import lost, processes
from ..models import Attempt, BreakerState, Job, Outcome, Phase, Process, State
from ..models.job import OWING
from ..policy.timing import MISFIRE_AFTER
from .jobs import PHASES
from .schedules import broken_schedules, late_schedules
from .words import relative, span

#: Counting stops here, unless exact counts are asked for.
COUNT_CAP = 100_000
_LISTED = 20
_RECENT_FAILURES = 10_000

Row = dict[str, Any]


def counts(cap: int | None = COUNT_CAP) -> dict[str, int]:
    """Jobs by state, with plain tasks apart as "sent"."""
    found = dict.fromkeys(PHASES, 0)
    for state, phases in PHASES.items():
        for phase in phases:
            rows = Job.objects.filter(phase=phase)
            found[state] += (
                rows.order_by("wake_at").values("wake_at")[:cap] if cap else rows
            ).count()
    # A job that owes a follow-up has the phase of an unfinished one, or is in none of the above.
    for state, phase, count in (
        Job.objects.filter(OWING).values_list("state", "phase").annotate(n=Count("*"))
    ):
        found[state] += count
        for other in ("pending", "running"):
            if phase in PHASES[other] and not (cap and found[other] >= cap):
                found[other] = max(found[other] - count, 0)
    return {state: min(count, cap or count) for state, count in found.items()}


def overdue(now: datetime) -> list[Row]:
    """The oldest job of each queue that is due and that neither a key nor a breaker holds."""
    # Time spent behind a key or a breaker is not time that a worker has kept it waiting.
    since = Case(When(line=None, breaker=None, then="due_at"), default="wake_at")
    columns = ("pk", "task", "queue", since, "state")
    waiting = Job.objects.filter(phase=Phase.WAITING, wake_at__lte=now).order_by("wake_at")
    postponed = Job.objects.filter(held_since__isnull=False).exclude(phase=Phase.HELD)
    rows = [
        *waiting.values_list(*columns)[:1000],
        *postponed.order_by("held_since").values_list(*columns)[:100],
    ]
    for route in lost.routes():
        sent = Job.objects.filter(phase=Phase.SENT, queue=route.queue, priority=route.priority)
        rows += sent.order_by("wake_at").values_list(*columns)[:20]
    oldest: dict[str, Row] = {}
    for job_id, task, queue, due_at, state in sorted(rows, key=lambda row: row[3]):
        if state == State.PENDING and due_at <= now:
            age = (now - due_at).total_seconds()
            oldest.setdefault(queue, {"queue": queue, "id": job_id, "task": task, "seconds": age})
    return list(oldest.values())


def long_running(now: datetime, seconds: float) -> list[Row]:
    jobs = Job.objects.filter(phase=Phase.RUNNING, started_at__lt=now - timedelta(seconds=seconds))
    return [
        {
            "id": job_id,
            "task": task,
            "worker": worker,
            "seconds": (now - started_at).total_seconds(),
        }
        for job_id, task, worker, started_at in jobs.order_by("started_at").values_list(
            "pk", "task", "worker", "started_at"
        )[:_LISTED]
    ]


def failing_tasks(now: datetime) -> list[Row]:
    """From the newest failed attempts of the last day."""
    attempts = Attempt.objects.filter(finished_at__gte=now - timedelta(days=1)).order_by(
        "-finished_at"
    )
    errors: dict[str, Counter[str]] = defaultdict(Counter)
    for task, outcome, error in attempts.values_list("task", "outcome", "error")[:_RECENT_FAILURES]:
        # A bare self.retry() is polling, and no failure.
        if outcome in (Outcome.FAILED, Outcome.CRASHED) and not error.startswith("Retry: "):
            errors[task][error] += 1
    worst = sorted(errors.items(), key=lambda item: -item[1].total())[:10]
    return [
        {"task": task, "failures": seen.total(), "error": seen.most_common(1)[0][0]}
        for task, seen in worst
    ]


def failing_follow_ups() -> list[Row]:
    jobs = Job.objects.filter(OWING, follow_ups__gt=0)
    return [
        dict(row) for row in jobs.values("id", "task", "follow_ups", "follow_up_error")[:_LISTED]
    ]


def open_breakers() -> list[Row]:
    rows = BreakerState.objects.filter(open_until__isnull=False).order_by("-open_until")[:_LISTED]
    held = Job.objects.filter(phase=Phase.HELD).values("phase")
    return [
        {
            **{name: getattr(state, name) for name in ("id", "key", "failures", "open_until")},
            "held": held.filter(breaker=state.pk)[:10_000].count(),
        }
        for state in rows
    ]


def presence(kind: str) -> Row:
    last_seen = Process.objects.filter(kind=kind).aggregate(at=Max("seen_at"))["at"]
    return {"alive": processes.living(kind).count(), "last_seen": last_seen}


def outcomes(now: datetime, step: timedelta, buckets: int) -> list[Row]:
    """How many jobs ended in each period, oldest first."""
    rows = []
    for index in range(buckets, 0, -1):
        start = now - step * index
        period = Job.objects.filter(wake_at__gt=start, wake_at__lte=start + step)
        ends = {
            "succeeded": Phase.SUCCEEDED,
            "gave_up": Phase.GAVE_UP,
            "cancelled": Phase.CANCELLED,
        }
        found = dict(
            period.filter(phase__in=ends.values()).values_list("phase").annotate(n=Count("*"))
        )
        rows.append({"start": start, **{name: found.get(phase, 0) for name, phase in ends.items()}})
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


def read(limits: Limits, *, cap: int | None = COUNT_CAP) -> Row:
    now = database_now()
    jobs = counts(cap)
    report = {
        "now": now,
        "sent": jobs.pop("sent"),
        "jobs": jobs,
        "overdue": overdue(now),
        "long_running": long_running(now, limits.running),
        "failing_tasks": failing_tasks(now),
        "failing_follow_ups": failing_follow_ups(),
        "open_breakers": open_breakers(),
        "broken_schedules": broken_schedules(),
        "late_schedules": late_schedules(now, limits.late),
        "sweepers": presence(Process.SWEEPER),
        "beats": presence(Process.BEAT),
    }
    return report | {"problems": _problems(report, limits)}


def _problems(report: Row, limits: Limits) -> list[str]:
    problems = []
    if not report["sweepers"]["alive"]:
        seen = report["sweepers"]["last_seen"]
        since = f"last seen {relative(seen, report['now'])}" if seen else "never seen"
        problems.append(f"No sweeper is alive ({since}): start a worker or a beat.")
    problems += [
        f"Queue {row['queue']} is overdue: job {row['id']} has been due for {span(row['seconds'])}."
        for row in report["overdue"]
        if row["seconds"] > limits.overdue
    ]
    problems += [
        f"Job {row['id']} ({row['task']}) has been running for {span(row['seconds'])}."
        for row in report["long_running"]
    ]
    no_beat = "" if report["beats"]["alive"] else ", and no beat is alive"
    problems += [
        f"Schedule {row['name']} is overdue by {span(row['seconds'])}{no_beat}."
        for row in report["late_schedules"]
    ]
    problems += [
        f"Schedule {row['name']} is broken: {row['last_error']}"
        for row in report["broken_schedules"]
    ]
    return problems
