"""`reliable_jobs list` and `show`, as text."""

from collections.abc import Sequence
from typing import Any

from ..reports import history, steps, waits
from ..reports.jobs import STILL_RUNNING
from ..reports.words import clock, counted, span
from .base import Command, shortened

Row = dict[str, Any]


def jobs(command: Command, rows: Sequence[Row]) -> None:
    command.table(
        (
            *("ID", "TASK", "STATE", "ATTEMPTS", "ENQUEUED", "NEXT RUN", "ENDED", "TOOK"),
            *("ARGUMENTS", "LAST ERROR"),
        ),
        [
            (
                *(row["id"], row["task"], _state(row), row["attempts"], row["enqueued_at"]),
                *(row["next_run"], row["finished_at"], _took(row)),
                *(shortened(row["call"], 40), shortened(row["error"], 60)),
            )
            for row in rows
        ],
    )


def _state(row: Row) -> str:
    kind = STILL_RUNNING if row["is_stopping"] else waits.WAITS.get(row["wait"])
    return str(row["status"]) + (f" ({kind})" if kind else "")


def _took(row: Row) -> str | None:
    return None if row["duration"] is None else span(row["duration"])


def job(command: Command, details: Row) -> None:
    apart = ("history", "changes", "steps", "step_count", "canvas", "arguments", "most_attempts")
    apart_too = ("id", "state", "wait", "is_stopping")
    facts = {k: v for k, v in details.items() if k not in (*apart, *apart_too)}
    facts |= {name: ", ".join(facts[name]) for name in ("limit_keys", "tags")}
    facts["progress"] = facts["progress"] and steps.progress_text(facts["progress"])
    facts["duration"] = _took(details)
    if facts["attempts"] and (most := details["most_attempts"]):
        facts["attempts"] = f"{facts['attempts']} of {most}"
    command.table(("id", details["id"]), [(k.replace("_", " "), v) for k, v in facts.items() if v])
    if details["canvas"]["rows"]:
        _canvas(command, details["canvas"])
    if details["steps"]:
        _steps(command, details["steps"], details["step_count"])
    for row in history.timeline(details["history"], details["changes"]):
        command.say()
        if "change" in row:
            command.say(f"{history.change_in_words(row)} at {clock(row['at'])}")
        else:
            _attempt(command, row)


def _canvas(command: Command, tree: Row) -> None:
    command.say()
    command.table(
        ("CANVAS", "STATE", "ID"),
        [
            ("  " * row["depth"] + "then " * row["follows"] + row["name"], row["status"], row["id"])
            for row in tree["rows"]
        ],
    )
    if tree["is_cut"]:
        command.say("... and more, further from this job")


def _steps(command: Command, recorded: Sequence[Row], count: int) -> None:
    command.say()
    columns = ("status", "recorded_at", "until", "value")
    command.table(
        ("KIND", "NAME", "STATUS", "RECORDED", "UNTIL", "VALUE"),
        [(s["kind"], shortened(s["name"], 60), *map(s.get, columns)) for s in recorded],
    )
    if count > len(recorded):
        command.say(f"... and {counted(count - len(recorded), 'earlier step')} (see --steps)")


def _attempt(command: Command, row: Row) -> None:
    began = f" at {clock(row['started_at'])}" if row["started_at"] else ""
    took = "" if row["duration"] is None else f", after {_took(row)}"
    command.say(f"Attempt {row['number']} on {row['worker']}{began}: {row['outcome']}{took}")
    for line in (row["traceback"] or row["error"]).splitlines():
        command.say(f"    {line}")
