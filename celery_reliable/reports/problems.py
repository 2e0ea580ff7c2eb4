"""What is wrong, in sentences. Problems fail the health probe, and warnings do not."""

from typing import Any

from .words import counted, relative, span

#: So many of each kind are named, and the rest are counted.
_NAMED = 5


def problems(report: dict[str, Any], max_overdue: float) -> list[str]:
    """From a report whose lists have not been cut yet."""
    found = []

    def add(name: str, rest: tuple[str, str], lines: list[str]) -> None:
        found.extend(lines[:_NAMED])
        if (more := len(lines) - _NAMED) > 0:
            bound = "At least " * (name in report["at_least"])
            found.append(f"{bound}{more:,} more {rest[more != 1]}.")

    if not report["sweepers"]["alive"]:
        seen = report["sweepers"]["last_seen"]
        since = f"last seen {relative(seen, report['now'])}" if seen else "never seen"
        found.append(f"No sweeper is alive ({since}): start a worker or a beat.")
    if (inbox := report["inbox"])["seconds"] > max_overdue:
        rows = "at least " * ("inbox" in report["at_least"]) + counted(inbox["rows"], "row")
        found.append(
            f"The SQL inbox is overdue: it has {rows}, "
            f"and the oldest has waited for {span(inbox['seconds'])}."
        )
    lines = [
        f"Queue {row['queue']} is overdue: job {row['id']} has been due for {span(row['seconds'])}."
        for row in report["overdue"]
        if row["seconds"] > max_overdue
    ]
    add("overdue", ("queue is overdue", "queues are overdue"), lines)
    lines = [
        f"Job {row['id']} ({row['task']}) has been running for {span(row['seconds'])}."
        for row in report["long_running"]
    ]
    add("long_running", ("job has been running too long", "jobs have been running too long"), lines)
    no_beat = "" if report["beats"]["alive"] else ", and no beat is alive"
    lines = [
        f"Schedule {row['name']} is overdue by {span(row['seconds'])}{no_beat}."
        for row in report["late_schedules"]
    ]
    add("late_schedules", ("schedule is overdue", "schedules are overdue"), lines)
    lines = [
        f"Schedule {row['name']} is broken: {row['last_error']}"
        for row in report["broken_schedules"]
    ]
    add("broken_schedules", ("schedule is broken", "schedules are broken"), lines)
    return found


def warnings(totals: dict[str, int], gave_up: int) -> dict[str, str]:
    """By the name of the figure in the report that each is about."""
    counts = totals | {"gave_up_last_day": gave_up}
    failing = "a hook or next step that keeps failing"
    return {
        name: f"{counts[name]:,} {one if counts[name] == 1 else many} {rest}."
        for name, one, many, rest in (
            ("pauses", "pause is", "pauses are", "in force"),
            ("gave_up_last_day", "job", "jobs", "gave up in the last day"),
            ("open_breakers", "breaker is", "breakers are", "open"),
            ("expired_leases", "job has", "jobs have", "an expired lease"),
            ("failing_follow_ups", "job has", "jobs have", failing),
        )
        if counts[name]
    }
