"""A job's attempts, and what operators did between them."""

from typing import Any

from ..calls.kinds import is_reliable
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..ledger.rows import is_readable
from ..models import Change, Intervention, Job, Outcome, Reason, State
from ..models.base import unindexed_id
from ..tasks.options import is_bound
from .jobs import lease_expired
from .words import error_text

Row = dict[str, Any]


def attempts(job: Job, *, show_data: bool) -> list[Row]:
    silent = lease_expired(job)
    return [
        {
            "number": each.number,
            "outcome": "lease_expired"
            if silent and each.outcome == Outcome.RUNNING
            else each.outcome,
            **{name: getattr(each, name) for name in ("worker", "started_at", "duration")},
            "error": error_text(each.error, show_data=show_data),
            "traceback": each.traceback if show_data else "",
        }
        for each in job.history
    ]


def changes(job: Job) -> list[Row]:
    rows = Intervention.objects.filter(job=job.number).order_by(unindexed_id())
    return [{"change": row.change, "by": row.made_by, "at": row.made_at} for row in rows]


def change_in_words(row: Row) -> str:
    return f"{Change(row['change']).label.capitalize()} by {row['by'] or 'an operator'}"


def timeline(tried: list[Row], changed: list[Row]) -> list[Row]:
    """`attempts` and `changes` as one list. A change follows the attempts that had begun."""
    rows, later = [], list(changed)
    for attempt in tried:
        while later and attempt["started_at"] and later[0]["at"] < attempt["started_at"]:
            rows.append(later.pop(0))
        rows.append(attempt)
    return rows + later


def most_attempts(job: Job) -> int | None:
    """None if there is no limit, or if it is not known here."""
    if job.reason == Reason.EXHAUSTED and job.attempts:  # its body may have set its own limit
        return int(job.attempts)
    if not is_readable(job) or (rules := job.rules).plain:
        return None
    most = 1 + job.crashes if rules.errors_are_final else rules.backoff.attempts
    if rules.celery_retries:
        task = load_tasks(get_current_app()).get(job.task)
        if task is None or not is_reliable(task):
            return None
        is_automatic = getattr(task, "autoretry_for", None)
        if not task.reliable.retry_on:
            given = (is_automatic and getattr(task, "retry_kwargs", None)) or {}
            if (retries := given.get("max_retries")) is None:
                retries = getattr(task, "max_retries", None)
            most = -1 if retries is None else 1 + retries + job.crashes
        elif is_automatic or is_bound(type(task)):  # errors have one limit, and retries another
            return None
    return most if most >= job.attempts else None


def attempt_in_words(job: Job, wait: str | None = None) -> str:
    """As "attempt 2 of 6": its latest, or the next if it is to be retried."""
    number = job.attempts + (wait == "retrying")
    if not number:
        return "" if job.state == State.SENT else "no attempt used"
    most, is_next = most_attempts(job), " is next" * (wait == "retrying")
    return f"attempt {number}" + (f" of {most}" if most and most >= number else "") + is_next
