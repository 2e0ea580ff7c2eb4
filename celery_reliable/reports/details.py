"""Jobs as the commands give them: with their data, as those users have a shell."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ..db.statements import in_batches
from ..models import Job, Phase
from . import arguments, canvas, history, jobs, steps, waits

Row = dict[str, Any]


def summaries(found: Sequence[Job]) -> list[Row]:
    kinds = waits.of_jobs(found)
    lines = {n: line for some in in_batches(found) for n, line in arguments.in_lines(some).items()}
    return [_summary(job, kinds.get(job.number)) | {"call": lines[job.number]} for job in found]


def _summary(job: Job, wait: str | None) -> Row:
    names = ("id", "task", "state", "status", "queue", "attempts", "reason", "error")
    times = ("enqueued_at", "due_at", "finished_at")
    return {name: getattr(job, name) for name in (*names, *times)} | {
        "status": jobs.status(job),
        "wait": wait,
        "is_stopping": job.phase == Phase.STOPPING,
        "next_run": waits.next_run(job, wait),
        "duration": jobs.duration(job),
    }


def details(job: Job, now: datetime, listed: int = steps.LISTED) -> Row:
    args, kwargs = arguments.of_job(job)
    names = (
        "priority",
        "idempotency_key",
        "ordering_key",
        "breaker_key",
        "debounce_key",
        "limit_keys",
        "scheduled_for",
        "expires_at",
    )
    return {
        **_summary(job, waits.of_jobs([job]).get(job.number)),
        "most_attempts": history.most_attempts(job),
        "why": jobs.explain(job, now, show_data=True).text,
        "args": args,
        "kwargs": kwargs,
        "arguments": [{"name": name, "value": text} for name, text in arguments.by_name(job)],
        "tenant": jobs.tenant(job),
        **{name: getattr(job, name) for name in names},
        **{f"{name}_id": its_id for name, its_id, _ in jobs.relatives(job)},
        "canvas": canvas.tree(job),
        "hook": jobs.hook_state(job, show_data=True),
        "follow_up_error": job.follow_up.error if hasattr(job, "follow_up") else "",
        **steps.read(job, now, listed=listed),
        "history": history.attempts(job, show_data=True),
        "changes": history.changes(job),
    }
