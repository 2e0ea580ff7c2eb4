"""Each queue: its backlog, its workers and its pause."""

from collections import Counter
from datetime import datetime
from typing import Any

from django.db.models import Count

from ..integrations.state import get_current_app
from ..ledger import lost
from ..ledger.rows import nth
from ..models import Job, Pause, Phase
from . import figures, names, pauses, waits, workers
from .overdue import overdue

#: Counting stops after so many jobs whose messages are out on one queue, or are not out on any.
MOST_COUNTED = 100_000

Row = dict[str, Any]


def waiting() -> tuple[Counter[str], set[str]]:
    """The jobs that only lack a worker or a broker, and the queues whose count is a lower bound."""
    counts, capped = Counter[str](), set()
    unpaused = Job.objects.filter(~waits.when_paused())
    for queue, priority in lost.routes([Job]):
        sent = unpaused.filter(phase=Phase.SENT, queue=queue, priority=priority)
        count = sent.order_by("wake_at").values("wake_at")[:MOST_COUNTED].count()
        counts[queue] += count
        if count == MOST_COUNTED:
            capped.add(queue)
    for phase in (Phase.WAITING, Phase.POSTPONED):
        jobs = waits.in_wait(Job.objects.filter(phase=phase), "waiting")
        last = nth(jobs, "wake_at", MOST_COUNTED)
        jobs = jobs.filter(wake_at__lte=last) if last else jobs
        counts.update(dict(jobs.values_list("queue").annotate(Count("pk"))))
        capped |= set(counts) if last else set()
    return counts, capped


def running() -> dict[str, int]:
    return dict(Job.objects.filter(phase=Phase.RUNNING).values_list("queue").annotate(Count("pk")))


def read(now: datetime) -> Row:
    """Its "queues" are those in the code or in use. The ones that need a worker come first."""
    (due, capped), busy, consumers = waiting(), running(), workers.consumers()
    oldest = {row.pop("queue"): row for row in overdue(now)}
    paused = {str(it.queue): it for it in Pause.objects.filter(queue__isnull=False)}
    hour = figures.read("hour")
    used = {name for kind, name in hour.table if kind == "queue"}
    declared = names.declared(get_current_app(), "queue")
    rows: list[Row] = [
        {
            "queue": queue,
            "waiting": due[queue],
            "waiting_is_capped": queue in capped,
            "running": busy.get(queue, 0),
            "oldest_due": oldest.get(queue),
            "workers": consumers.get(queue, []),
            "pause": _pause(paused[queue]) if queue in paused else None,
            **figures.row(hour, hour.table["queue", queue]),
        }
        for queue in {*due, *busy, *consumers, *paused, *used, *declared}
    ]
    rows.sort(key=lambda row: (not is_stranded(row), -row["waiting"], row["queue"]))
    return {**figures.period(hour), "queues": rows}


def is_stranded(row: Row) -> bool:
    return bool(row["waiting"] and not row["workers"])


def _pause(pause: Pause) -> Row:
    about = {name: getattr(pause, name) for name in ("paused_by", "paused_at", "reason")}
    return about | {"held": pauses.count_held([pause.id])}


def waiting_in_words(row: Row) -> str:
    return f"{row['waiting']:,}{'+' * row['waiting_is_capped']}"
