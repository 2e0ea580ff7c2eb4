"""A job's attempts, and what operators did between them."""

from typing import Any

from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..ledger.rows import is_readable
from ..models import Change, Intervention, Job, Outcome, State
from ..models.base import unindexed_id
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
    if not is_readable(job) or (rules := job.rules).plain:
        return None
    most = 1 + job.crashes if rules.errors_are_final else rules.backoff.attempts
    if rules.celery_retries:
        retries = getattr(load_tasks(get_current_app()).get(job.task), "max_retries", None)
        most = -1 if retries is None else 1 + retries + job.crashes
    return most if most >= job.attempts else None


def attempt_in_words(job: Job, wait: str | None = None) -> str:
    """As "attempt 2 of 6": its latest, or the next if it is to be retried."""
    number = job.attempts + (wait == "retrying")
    if not number:
        return "" if job.state == State.SENT else "no attempt yet" if wait else "no attempt"
    most = most_attempts(job)
    return f"attempt {number}" + (f" of {most}" if most and most >= number else "")
