"""Finding jobs, and saying what one is doing."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from ..ledger import lines, recovery
from ..ledger.rows import rules_or_safest
from ..models import BreakerState, Hook, Job, Outcome, Phase, Reason, State
from ..models.job import OWING
from ..policy.keys import digest
from . import arguments
from .words import HIDDEN, counted, error_text, relative, when

LEASE_EXPIRED = "lease expired"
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


def matching(jobs: QuerySet[Job], term: str, *, show_data: bool) -> QuerySet[Job]:
    """Jobs with this id, and with `show_data` this idempotency, ordering or breaker key."""
    terms = {text for text in (term, term.strip()) if "\0" not in text}
    keys = [digest(text) for text in terms]
    ids = terms | {text.lower() for text in terms if len(text) == 36}  # a UUID in capitals
    found = Q(pk__in=ids)
    if show_data:  # a match would confirm a guess at the arguments
        found |= Q(key_digest__in=keys) | Q(line__in=keys) | Q(breaker__in=keys)
    return jobs.filter(found)


def distinct(column: str, limit: int) -> Iterator[str]:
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


def status(job: Job) -> str:
    """`Job.status`, except that a job whose worker has gone silent is not called running."""
    return LEASE_EXPIRED if job.state == State.RUNNING and _lease_expired(job) else job.status


def _lease_expired(job: Job) -> bool:
    return job.phase == Phase.RUNNING and recovery.expired().filter(pk=job.pk).exists()


def explain(job: Job, now: datetime, *, show_data: bool) -> Explanation:
    """Why a job is waiting, or how it ended, in plain words."""
    if job.state == State.PENDING:
        return _why_waiting(job, now, show_data)
    if job.phase == Phase.RUNNING and job.started_at:
        return Explanation(_why_claimed(job, when(job.started_at, now)))
    text = f"{job.status.capitalize()} {relative(job.finished_at or now, now)}"
    text += f": {Reason(job.reason).label}." if job.reason in Reason.values else "."
    if job.continuation_owed:
        text += " Its result and its next step have not been sent yet."
    if job.follow_up_error and job.phase == Phase.WAITING:
        text += f" The follow-up is tried again {relative(job.wake_at, now)}."
    return Explanation(text, job.duplicate_of)


def _why_claimed(job: Job, since: str) -> str:
    if _lease_expired(job):
        return (
            f"Started on {job.worker} at {since}, but that worker has gone silent and its lease "
            "has expired. A sweeper recovers the job. If this lasts, start a worker or a beat."
        )
    text = f"Running on {job.worker} since {since}."
    if job.state == State.CANCELLED:
        text += " It is cancelled, and keeps its keys until its body ends."
    return text


def _why_waiting(job: Job, now: datetime, show_data: bool) -> Explanation:
    if job.phase == Phase.BEHIND and job.line:
        head = lines.front(job.line)
        key = f"the ordering key {job.ordering_key}" if show_data else "the same ordering key"
        return Explanation(f"Behind job {head}, which has {key}.", head)
    if job.phase == Phase.HELD:
        until = (
            BreakerState.objects.filter(pk=job.breaker).values_list("open_until", flat=True).first()
        )
        probe = f"probes {relative(until, now)}" if until and until > now else "is probing"
        limit = when(job.wake_at, now)
        breaker = f"the open breaker {job.breaker_key}" if show_data else "an open breaker"
        return Explanation(f"Held by {breaker}, which {probe}. It gives up at {limit}.")
    if job.phase == Phase.SENT:
        return Explanation(
            f"Sent to the queue {job.queue} at {when(job.wake_at, now)}, "
            "and not yet taken by a worker."
        )
    if job.sends:
        return Explanation(_why_sent_again(job, now))
    if job.wake_at <= now:
        return Explanation(
            f"Due since {when(job.due_at, now)}, and not yet sent. "
            "If this lasts, the broker cannot be reached or no worker or beat is running."
        )
    until_text = when(job.wake_at, now)
    if job.held_since:
        cause = f": {job.error}" if show_data else ""
        return Explanation(f"Not deliverable yet{cause}. It is offered again at {until_text}.")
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


def _why_sent_again(job: Job, now: datetime) -> str:
    what = f"Its message was lost, after {counted(job.sends, 'send')}"
    if rules_or_safest(job).plain:
        what = "The broker has not confirmed its message"
    again = f"at {when(job.wake_at, now)}" if job.wake_at > now else "by the next sweep"
    return f"Due since {when(job.due_at, now)}. {what}. It is sent again {again}."


def hook_state(job: Job, *, show_data: bool) -> str:
    if job.hook not in Hook.values[1:]:
        return ""
    error = error_text(job.follow_up_error, show_data=show_data)
    failures = f" (failed {counted(job.follow_ups, 'time')}: {error})" if job.follow_ups else ""
    return f"{Hook(job.hook).label}{failures}"


def key_text(key: str, *, show_data: bool) -> str:
    """A key is made from the arguments, so it is data too."""
    return key if show_data or not key else HIDDEN


def attempts(job: Job, *, show_data: bool) -> list[dict[str, Any]]:
    silent = _lease_expired(job)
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


def tenant(job: Job) -> str | None:
    return rules_or_safest(job).scope


def summary(job: Job) -> dict[str, Any]:
    names = ("id", "task", "state", "status", "queue", "attempts", "reason", "error")
    times = ("enqueued_at", "due_at", "finished_at")
    return {name: getattr(job, name) for name in (*names, *times)} | {"status": status(job)}


def details(job: Job, now: datetime) -> dict[str, Any]:
    """With its data: for commands, whose users have a shell."""
    args, kwargs = arguments.of_job(job)
    names = (
        "priority",
        "idempotency_key",
        "ordering_key",
        "breaker_key",
        "scheduled_for",
        "expires_at",
    )
    return {
        **summary(job),
        "why": explain(job, now, show_data=True).text,
        "args": args,
        "kwargs": kwargs,
        "tenant": tenant(job),
        **{name: getattr(job, name) for name in names},
        "hook": hook_state(job, show_data=True),
        "follow_up_error": job.follow_up_error,
        "history": attempts(job, show_data=True),
    }
