"""Workers, beats and lone sweepers, and what each is running."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from ..ledger import processes
from ..ledger.states import CLAIMED
from ..models import Job, Process
from .words import relative

#: Of the processes that are gone, so many of the latest are read.
_GONE_READ = 200

NONE = "No worker or beat has been seen in the last week."

Row = dict[str, Any]


def living() -> list[Process]:
    """A beat's sweeper has a row of its own, which is left out."""
    found = [*processes.living(Process.SWEEPER), *processes.living(Process.BEAT)]
    return sorted(filter(_is_listed, found), key=lambda it: (_role(it) != "worker", it.name))


def _role(process: Process) -> str:
    return str((process.about or {}).get("role", process.kind))


def _is_listed(process: Process) -> bool:
    return process.kind == Process.BEAT or _role(process) != Process.BEAT


def consumers() -> dict[str, list[str]]:
    """By queue: the names of the living workers that consume it."""
    found = defaultdict(list)
    for name, about in processes.living(Process.SWEEPER).values_list("name", "about"):
        for queue in (about or {}).get("queues", ()):
            found[queue].append(name)
    return {queue: sorted(names) for queue, names in found.items()}


def read(now: datetime) -> list[Row]:
    """The living first. Of those that are gone, the last of each name that no living one has."""
    alive, gone = living(), dict[str, Process]()
    names = {process.name for process in alive}
    for process in Process.objects.order_by("-seen_at")[: _GONE_READ + 2 * len(alive)]:
        if _is_listed(process) and process.name not in names:
            gone.setdefault(process.name, process)
    running = _running(alive, now)
    return [
        *(_row(process, now, running[process.id]) for process in alive),
        *(_row(process, now, None) for process in gone.values()),
    ]


def _running(alive: list[Process], now: datetime) -> dict[str, list[Row]]:
    """By process id. A claim that was made ahead counts once its worker says that it has begun."""
    by_name = {process.name: process.id for process in alive}
    holders = {(it.name, job_id): it.id for it in alive for job_id in it.holding}
    jobs = Job.objects.filter(phase__in=CLAIMED)
    found = defaultdict(list)
    for job_id, task, worker, start, ahead in jobs.values_list(
        "id", "task", "worker", "started_at", "ahead"
    ):
        if holder := holders.get((worker, job_id)) or (not ahead and by_name.get(worker)):
            found[holder].append(_task(job_id, task, start, now, is_job=True))
    return found


def _task(task_id: str, name: str, start: datetime, now: datetime, *, is_job: bool) -> Row:
    seconds = max((now - start).total_seconds(), 0)
    return {"id": task_id, "task": name, "seconds": seconds, "is_job": is_job}


def _row(process: Process, now: datetime, jobs: list[Row] | None) -> Row:
    """Without `jobs` if it is gone."""
    about, running, busy = process.about or {}, [], 0
    status = "stopped" if process.stopped_at else "silent"
    if jobs is not None:
        status = "stopping" if about.get("is_stopping") else "alive"
        plain = [
            _task(task_id, name, datetime.fromtimestamp(start, UTC), now, is_job=False)
            for name, task_id, start in about.get("plain", ())
        ]
        running = sorted(jobs + plain, key=lambda task: -task["seconds"])
        # The two are told at different times.
        busy = min(len(jobs) + about.get("plain_count", 0), about.get("slots", len(jobs)))
    return {
        "name": process.name,
        "role": _role(process),
        "status": status,
        "started_at": process.started_at,
        "last_seen": process.seen_at,
        **{name: about.get(name) for name in ("version", "pool", "slots")},
        "slots_in_use": busy,
        "queues": about.get("queues", []),
        "running": running,
    }


def is_alive(row: Row) -> bool:
    return row["status"] in ("alive", "stopping")


def seen_in_words(row: Row, now: datetime) -> str:
    if is_alive(row) and row["started_at"]:
        return f"started {relative(row['started_at'], now)}"
    return f"last seen {relative(row['last_seen'], now)}"


def slots_in_words(row: Row) -> str:
    return f"{row['slots_in_use']:,} of {row['slots']:,}" if row["slots"] and is_alive(row) else ""
