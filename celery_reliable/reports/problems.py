"""What is wrong, in sentences. Problems fail the health probe, and warnings do not."""

from typing import Any

from .words import counted, relative, span

#: So many of each kind are named, and the rest are counted.
_NAMED = 5


class Problem(str):
    #: The part of the report that it comes from, and the id of its job or schedule if it has one.
    about: tuple[str, object]


def problems(report: dict[str, Any], max_overdue: float) -> list[Problem]:
    """From a report whose lists have not been cut yet."""
    found = []

    def add(name: str, text: str, its_id: object = None) -> None:
        found.append(problem := Problem(text))
        problem.about = name, its_id

    def add_each(name: str, rest: tuple[str, str], lines: dict[object, str]) -> None:
        for its_id in list(lines)[:_NAMED]:
            add(name, lines[its_id], its_id)
        if (more := len(lines) - _NAMED) > 0:
            bound = "At least " * (name in report["at_least"])
            add(name, f"{bound}{more:,} more {rest[more != 1]}.")

    if not report["sweepers"]["alive"]:
        seen = report["sweepers"]["last_seen"]
        since = f"last seen {relative(seen, report['now'])}" if seen else "never seen"
        add("sweepers", f"No sweeper is alive ({since}): start a worker or a beat.")
    if (inbox := report["inbox"])["seconds"] > max_overdue:
        rows = "at least " * ("inbox" in report["at_least"]) + counted(inbox["rows"], "row")
        waited = f"the oldest has waited for {span(inbox['seconds'])}"
        add("inbox", f"The SQL inbox is overdue: it has {rows}, and {waited}.")
    lines = {
        row["id"]: f"Queue {row['queue']} is overdue: "
        f"job {row['id']} has been due for {span(row['seconds'])}."
        for row in report["overdue"]
        if row["seconds"] > max_overdue
    }
    add_each("overdue", ("queue is overdue", "queues are overdue"), lines)
    lines = {
        row["id"]: f"Job {row['id']} ({row['task']}) has been running for {span(row['seconds'])}."
        for row in report["long_running"]
    }
    too_long = ("job has been running too long", "jobs have been running too long")
    add_each("long_running", too_long, lines)
    no_beat = "" if report["beats"]["alive"] else ", and no beat is alive"
    lines = {
        row["id"]: f"Schedule {row['name']} is overdue by {span(row['seconds'])}{no_beat}."
        for row in report["late_schedules"]
    }
    add_each("late_schedules", ("schedule is overdue", "schedules are overdue"), lines)
    lines = {
        row["id"]: f"Schedule {row['name']} is broken: {row['last_error']}"
        for row in report["broken_schedules"]
    }
    add_each("broken_schedules", ("schedule is broken", "schedules are broken"), lines)
    return found


def warnings(totals: dict[str, int], gave_up: int) -> dict[str, str]:
    """By the name of the figure in the report that each is about."""
    counts = totals | {"gave_up_last_day": gave_up}
    failing = "a hook or next step that keeps failing"
    return {
        name: f"{counts[name]:,} {one if counts[name] == 1 else many} {rest}."
        for name, one, many, rest in (
            ("without_workers", "queue has", "queues have", "jobs waiting and no worker"),
            ("pauses", "pause is", "pauses are", "in force"),
            ("gave_up_last_day", "job", "jobs", "gave up in the last day"),
            ("open_breakers", "breaker is", "breakers are", "open"),
            ("expired_leases", "job has", "jobs have", "an expired lease"),
            ("failing_follow_ups", "job has", "jobs have", failing),
        )
        if counts[name]
    }
