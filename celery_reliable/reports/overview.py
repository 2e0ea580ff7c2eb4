"""The state of the whole ledger. Every figure is exact, or the report says that it is not."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Count, Max, QuerySet

from ..db.clock import database_now
from ..ledger import lost, processes, recovery
from ..ledger.states import CLAIMED
from ..models import BreakerState, FollowUp, Job, Key, Kind, Pause, Phase, Process
from ..models.follow_up import OWED
from ..policy.timing import MISFIRE_AFTER
from . import errors, inbox, pauses, periods, problems, waiting, waits, workers
from .jobs import PHASES, in_state, key_text
from .overdue import overdue
from .schedules import MOST_READ, broken_schedules, late_schedules
from .words import error_text

#: Counting stops here, unless exact counts are asked for.
COUNT_CAP = 100_000
#: Rows of each list, unless more are asked for.
LISTED = 20
_CHARTED = (Phase.SUCCEEDED, Phase.GAVE_UP, Phase.CANCELLED)

Row = dict[str, Any]


def counts(cap: int | None, exact: Collection[str] = ()) -> tuple[dict[str, int], list[str]]:
    """Jobs by state, and the states that reached `cap`."""
    found, capped = {}, []
    for state, phases in PHASES.items():
        limit = None if state in exact else cap
        count = 0
        for phase in phases:
            rows: QuerySet[Job, Any] = Job.objects.filter(phase=phase)
            if limit:
                rows = rows.order_by("wake_at").values("wake_at")[:limit]
            count += rows.count()
        found[state] = min(count, limit or count)
        if found[state] == limit:
            capped.append(state)
    return found, capped


def _claimed(jobs: QuerySet[Job], now: datetime) -> list[Row]:
    """All of them: there are at most as many as workers have had slots."""
    rows = jobs.filter(phase__in=CLAIMED).order_by("started_at")
    return [
        {"id": job_id, "task": task, "worker": worker, "seconds": (now - start).total_seconds()}
        for job_id, task, worker, start in rows.values_list("id", "task", "worker", "started_at")
    ]


def failing_tasks(now: datetime) -> tuple[list[Row], bool]:
    """Each with its latest error, and whether the last day had more failures than were read."""
    rows, edge = errors.counted(now - timedelta(days=1), "task")
    rows.sort(key=lambda row: (-row["count"], row["task"]))
    errors.add_messages(rows)
    found = [{"task": r["task"], "failures": r["count"], "error": r["message"]} for r in rows]
    return found, edge is not None


def without_workers() -> list[Row]:
    """The queues that have messages out, and that no living worker consumes."""
    consumed = workers.consumers()
    return [{"queue": q} for q in sorted({it.queue for it in lost.routes([Job])} - set(consumed))]


def _failing_follow_ups() -> QuerySet[FollowUp]:
    return FollowUp.objects.filter(phase__in=OWED, failures__gt=0)


def failing_follow_ups(listed: int | None) -> list[Row]:
    worst_first = _failing_follow_ups().order_by("-failures", "job_id")
    rows = worst_first.values_list("job__id", "job__task", "failures", "error")[:listed]
    names = ("id", "task", "follow_ups", "follow_up_error")
    return [dict(zip(names, row, strict=True)) for row in rows]


def held_by(breaker_ids: Any) -> QuerySet[Key]:
    """The keys of the jobs that these breakers hold."""
    return Key.objects.filter(queued_gate__in=breaker_ids, job__phase=Phase.HELD)


def open_breakers(*, show_data: bool) -> list[Row]:
    """Those that hold the most jobs come first."""
    opened = BreakerState.objects.filter(open_until__isnull=False)
    held = dict(held_by(opened.values("id")).values_list("gate").annotate(n=Count("*")))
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
    ended = Job.objects.filter(phase__in=list(_CHARTED)).values_list("phase")
    rows = []
    for start in starts:
        within = ended.filter(wake_at__gt=start, wake_at__lte=start + step)
        found = dict(within.annotate(n=Count("*")))
        rows.append({"start": start, **{p.state.value: found.get(p, 0) for p in _CHARTED}})
    return rows


def start_delays(now: datetime) -> list[float]:
    """Seconds from due to start, of the newest successes of the last five minutes, sorted.

    Not of jobs that have limits or were paused: that wait was asked for, and is not known apart.
    """
    jobs = Job.objects.filter(phase=Phase.SUCCEEDED, wake_at__gt=now - timedelta(minutes=5))
    times = jobs.order_by("-wake_at").values_list("due_at", "started_at", "kinds")[:1000]
    return sorted(
        max((start - due).total_seconds(), 0)
        for due, start, kinds in times
        if start and not kinds & (Kind.PAUSE | Kind.LIMITS)
    )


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
    suspended, in_inbox = waits.suspended(cap), inbox.backlog(now, cap)
    at_least += [name for name, n in (*suspended.items(), ("inbox", in_inbox["rows"])) if n == cap]
    failing, sampled = failing_tasks(now)
    expired = _claimed(recovery.expired(), now)
    silent = {row["id"] for row in expired}
    long_ago = now - timedelta(seconds=limits.running)
    started = _claimed(Job.objects.filter(started_at__lt=long_ago), now)
    backlogs = waiting.backlogs(listed)
    lists = {
        "pauses": pauses.rows(listed, show_data=show_data),
        "waiting_keys": waiting.busiest_keys(backlogs, listed, show_data=show_data),
        "overdue": overdue(now),
        "without_workers": without_workers(),
        "long_running": [row for row in started if row["id"] not in silent],
        "expired_leases": expired,
        "failing_tasks": failing,
        "failing_follow_ups": failing_follow_ups(listed),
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
        totals["failing_follow_ups"] = max(_failing_follow_ups().count(), listed)
    if totals["pauses"] == listed:
        totals["pauses"] = max(Pause.objects.count(), listed)
    totals["waiting_keys"] = sum(backlog.keys for backlog in backlogs.values())
    at_least += ["failing_tasks"] * sampled
    at_least += ["pauses"] * any(row["held"] >= pauses.MOST_HELD for row in lists["pauses"])
    at_least += ["waiting_keys"] * any(backlog.is_capped for backlog in backlogs.values())
    at_least += [n for n in ("broken_schedules", "late_schedules") if totals[n] >= MOST_READ]
    gave_up = in_state(Job.objects.all(), "gave_up")
    report: Row = {
        "now": now,
        "sent": jobs.pop("sent"),
        "jobs": jobs,
        "suspended": suspended,
        "inbox": in_inbox,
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
    inexact &= name != "pauses"  # all of them are counted, and a row says if its jobs are not
    notes = [f"and {'at least ' * inexact}{more:,} more"] if more else []
    if inexact and name == "failing_tasks":
        notes.append(f"counting only the newest {errors.MOST_FAILURES:,} failed attempts")
    elif inexact and name == "waiting_keys":
        notes.append(f"counting stopped at {waiting.MOST_COUNTED:,}, so more jobs may be waiting")
    elif inexact and not more:
        notes.append("there may be more")
    return ", ".join(notes)
