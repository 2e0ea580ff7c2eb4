"""Finding jobs, and saying what one is doing."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from ..ledger import lines
from ..ledger.rows import rules_or_safest
from ..models import BreakerState, Hook, Job, Phase, Reason, State
from ..models.job import OWING
from ..policy.keys import digest
from . import arguments
from .words import relative, when

PHASES = {
    "pending": (Phase.WAITING, Phase.SENT, Phase.BEHIND, Phase.HELD),
    "running": (Phase.RUNNING,),
    "succeeded": (Phase.SUCCEEDED,),
    "gave_up": (Phase.GAVE_UP,),
    "cancelled": (Phase.CANCELLED,),
    "sent": (Phase.FORWARDED,),
}


def in_state(jobs: QuerySet[Job], state: str) -> QuerySet[Job]:
    """Filter by state, or by "sent", in a way that the indexes serve."""
    if state in ("pending", "running"):
        return jobs.filter(phase__in=PHASES[state], state=state)
    return jobs.filter(Q(phase__in=PHASES[state]) | (OWING & Q(state=state)))


def matching(jobs: QuerySet[Job], term: str) -> QuerySet[Job]:
    """Jobs with this id, idempotency key, ordering key or breaker key."""
    terms = {text for text in (term, term.strip()) if "\0" not in text}
    keys = [digest(text) for text in terms]
    ids = terms | {text.lower() for text in terms if len(text) == 36}  # a UUID in capitals
    return jobs.filter(
        Q(pk__in=ids) | Q(key_digest__in=keys) | Q(line__in=keys) | Q(breaker__in=keys)
    )


def distinct(column: str, limit: int = 200) -> Iterator[str]:
    """The tasks or queues that have jobs, by hopping along an index."""
    values = Job.objects.order_by(column).values_list(column, flat=True)
    value = values.first()
    for _ in range(limit):
        if value is None:
            return
        yield value
        value = values.filter(**{f"{column}__gt": value}).first()


class Explanation(NamedTuple):
    text: str
    #: The job that this one waits for, if any.
    other: str | None = None


def explain(job: Job, now: datetime) -> Explanation:
    """Why a job is waiting, or how it ended, in plain words."""
    if job.state == State.PENDING:
        return _why_waiting(job, now)
    if job.phase == Phase.RUNNING and job.started_at:
        text = f"Running on {job.worker} since {when(job.started_at, now)}."
        if job.state == State.CANCELLED:
            text += " It is cancelled, and keeps its keys until its body ends."
        return Explanation(text)
    text = f"{job.status.capitalize()} {relative(job.finished_at or now, now)}"
    text += f": {Reason(job.reason).label}." if job.reason in Reason.values else "."
    if job.continuation_owed:
        text += " Its result and whatever follows it have yet to be sent on."
    if job.follow_up_error and job.phase == Phase.WAITING:
        text += f" The follow-up is tried again {relative(job.wake_at, now)}."
    return Explanation(text, job.duplicate_of)


def _why_waiting(job: Job, now: datetime) -> Explanation:
    if job.phase == Phase.BEHIND and job.line:
        head = lines.front(job.line)
        return Explanation(
            f"Behind job {head}, which has the ordering key {job.ordering_key}.", head
        )
    if job.phase == Phase.HELD:
        until = (
            BreakerState.objects.filter(pk=job.breaker).values_list("open_until", flat=True).first()
        )
        probe = f"probes {relative(until, now)}" if until and until > now else "is probing"
        limit = when(job.wake_at, now)
        return Explanation(
            f"Held by the open breaker {job.breaker_key}, which {probe}. It gives up at {limit}."
        )
    if job.phase == Phase.SENT:
        return Explanation(
            f"Sent to the queue {job.queue} at {when(job.wake_at, now)}, "
            "and not yet taken by a worker."
        )
    if job.wake_at <= now:
        return Explanation(
            f"Due since {when(job.due_at, now)}, and not yet sent. "
            "If this lasts, the broker is away or no worker or beat is running."
        )
    until_text = when(job.wake_at, now)
    if job.held_since:
        return Explanation(
            f"Not deliverable yet: {job.error}. It is offered again at {until_text}."
        )
    if job.duplicate_of:
        return Explanation(
            f"A duplicate, waiting for the outcome of job {job.duplicate_of}.", job.duplicate_of
        )
    if rules_or_safest(job).inherits_key and job.held_key != job.scoped_key:
        holder = Job.objects.filter(held_key=job.scoped_key).values_list("pk", flat=True).first()
        return Explanation(f"It runs after job {holder}, which has its idempotency key.", holder)
    if job.error.startswith("Snooze"):
        return Explanation(f"Snoozed until {until_text}.")
    if job.attempts:
        return Explanation(f"Backing off after attempt {job.attempts}, until {until_text}.")
    return Explanation(f"Not due until {until_text}.")


def hook_state(job: Job) -> str:
    if job.hook not in Hook.values[1:]:
        return ""
    failures = f" (failed {job.follow_ups} times: {job.follow_up_error})" if job.follow_ups else ""
    return f"{Hook(job.hook).label}{failures}"


def tenant(job: Job) -> str | None:
    return rules_or_safest(job).scope


def summary(job: Job) -> dict[str, Any]:
    names = ("id", "task", "state", "status", "queue", "attempts", "reason", "error")
    return {name: getattr(job, name) for name in (*names, "enqueued_at", "due_at", "finished_at")}


def details(job: Job, now: datetime) -> dict[str, Any]:
    args, kwargs = arguments.of_job(job)
    names = (
        "priority",
        "idempotency_key",
        "ordering_key",
        "breaker_key",
        "scheduled_for",
        "expires_at",
    )
    attempt = ("number", "outcome", "worker", "started_at", "duration", "error", "traceback")
    return {
        **summary(job),
        "why": explain(job, now).text,
        "args": args,
        "kwargs": kwargs,
        "tenant": tenant(job),
        **{name: getattr(job, name) for name in names},
        "hook": hook_state(job),
        "follow_up_error": job.follow_up_error,
        "history": [{name: getattr(each, name) for name in attempt} for each in job.history],
    }
