"""Finding jobs, and saying what one is doing."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from django.db.models import QuerySet

from ..ledger import admission, inbox, recovery
from ..ledger.gates.base import Why, Words
from ..ledger.gates.original import original_of
from ..ledger.gates.pause import pauses_of
from ..ledger.rows import of_last_attempt, rules_or_safest
from ..ledger.states import CLAIMED, PENDING
from ..ledger.steps import sleep_of
from ..models import Hook, Job, Kind, Outcome, Pause, Phase, Reason, State
from ..policy.deaths import APART_AFTER
from . import pauses, waits, workers
from .words import HIDDEN, counted, error_text, relative, when

LEASE_EXPIRED, STILL_RUNNING = "lease expired", "still running"
ANY_KEY = "an idempotency, ordering, breaker, debounce or limit key"
#: The reasons for which a job ends at the moment that its last attempt does.
_ENDS_WITH_BODY = (Reason.EXHAUSTED, Reason.NOT_RETRYABLE, Reason.REQUESTED, Reason.STOPPED)
PHASES = {
    "pending": PENDING,
    "running": (Phase.RUNNING,),
    "succeeded": (Phase.SUCCEEDED,),
    "gave_up": (Phase.GAVE_UP,),
    "cancelled": (Phase.STOPPING, Phase.CANCELLED),
    "sent": (Phase.FORWARDED,),
}
#: What lists can be filtered by: the states, and some kinds of pending job.
STATES = {"pending": "pending"} | waits.WAITS | {state: state.replace("_", " ") for state in PHASES}


def in_state(jobs: QuerySet[Job], state: str) -> QuerySet[Job]:
    """Filter by one of `STATES`, in a way that the indexes serve."""
    if state in waits.WAITS:
        return waits.in_wait(jobs, state)
    return jobs.filter(phase__in=PHASES[state])


def order_for(state: str | None) -> tuple[str, ...]:
    """That of the index which finds the state's jobs, however long ago they were enqueued.

    Total, because `delay_many` gives many jobs one time, and pages would overlap.
    """
    if state in waits.WAITS:
        return "phase", "wake_at", "number"
    if state in ("succeeded", "gave_up", "cancelled", "sent"):
        return "-phase", "-wake_at", "-number"
    return "-enqueued_at", "-number"


def tagged(jobs: QuerySet[Job], *tags: str) -> QuerySet[Job]:
    """Those that have all of these tags, in any tenant. A match gives data away."""
    return jobs & Job.objects.tagged(*tags, any_tenant=True)


def distinct(column: str, limit: int) -> Iterator[str]:
    """The tasks or queues that have jobs, by hopping along an index."""
    values = Job.objects.order_by(column).values_list(column, flat=True)
    value = values.first()
    for _ in range(limit):
        if value is None:
            return
        yield value
        value = values.filter(**{f"{column}__gt": value}).first()


def status(job: Job) -> str:
    """`Job.status`, except that a job whose worker has gone silent is not called running."""
    return LEASE_EXPIRED if job.state == State.RUNNING and lease_expired(job) else job.status


def lease_expired(job: Job) -> bool:
    return job.phase in CLAIMED and recovery.expired().filter(number=job.number).exists()


def explain(job: Job, now: datetime, *, show_data: bool) -> Why:
    """Why a job is waiting, or how it ended, in plain words."""
    if job.state == State.PENDING:
        return _why_waiting(job, now, show_data)
    if job.phase in CLAIMED and job.started_at:
        return Why(_why_claimed(job, when(job.started_at, now)))
    text = f"{job.status.capitalize()} {relative(job.finished_at or now, now)}"
    text += f": {Reason(job.reason).label}." if job.reason in Reason.values else "."
    owed = job.owed
    if owed and (owed.next_owed or owed.outcome_owed):
        text += " Its result and its next step have not been sent yet."
    if owed and owed.error and owed.phase == Phase.WAITING:
        text += f" The follow-up is tried again {relative(owed.wake_at, now)}."
    return Why(text, job.former_id or _original_id(job))


def _original_id(job: Job) -> str | None:
    key = job.key(Kind.ORIGINAL)
    original = original_of(key) if key else None
    return original.id if original else None


def _why_claimed(job: Job, since: str) -> str:
    if lease_expired(job):
        return (
            f"Started on {job.worker} at {since}, but that worker has gone silent and its lease "
            "has expired. A sweeper recovers the job. If this lasts, start a worker or a beat."
        )
    text = f"Running on {job.worker} since {since}."
    if job.reason == Reason.STOPPED:
        text += " An operator has stopped it, and its worker ends the body within seconds."
    elif job.state == State.CANCELLED:
        text += " It is cancelled, and keeps its keys until its body ends."
    return text


def pause_of(job: Job) -> Pause | None:
    """One that covers a pending job, whether or not it holds the job yet."""
    covering = pauses_of([job.number]) if job.state == State.PENDING else {}
    return Pause.objects.filter(pk__in=covering.values()).first()


def _why_waiting(job: Job, now: datetime, show_data: bool) -> Why:
    event = job.key(Kind.EVENT)
    if not (job.phase == Phase.HELD or pause_of(job) or (event and event.position is not None)):
        return _why_not_taken(job, now, show_data)
    history = partial(pauses.history, now=now, show_data=show_data)
    words = Words(show_data, partial(when, now=now), partial(relative, now=now), history)
    why = admission.why_waiting(job, words) or Why(
        "Its wait is over. It is sent by the next sweep."
    )
    if job.phase == Phase.WAITING and job.due_at > now:
        return Why(f"{_why_not_taken(job, now, show_data).text} {why.text}")
    return why


def _why_not_taken(job: Job, now: datetime, show_data: bool) -> Why:
    if job.phase == Phase.SENT:
        return Why(
            f"Sent to the queue {job.queue} at {when(job.wake_at, now)}, and not yet taken by a "
            f"worker.{' No worker consumes that queue.' * (job.queue not in workers.consumers())}"
        )
    if job.phase == Phase.POSTPONED and inbox.is_placeholder(job):
        return Why(
            "It stands in for a row of the SQL inbox, whose task no worker or beat knows. It goes "
            f"on as soon as one that knows it starts, or gives up at {when(job.wake_at, now)}."
        )
    if job.phase == Phase.POSTPONED:
        cause = f": {job.error}" if show_data else ""
        return Why(f"Not deliverable yet{cause}. It is offered again {_next_offer(job, now)}.")
    if job.sends:
        return Why(_why_sent_again(job, now))
    if job.deaths >= APART_AFTER and job.due_at <= now < job.wake_at:
        return Why(
            "Its worker has died under it more than once, so it waits for a worker "
            "that is running no other such job."
        )
    if job.wake_at <= now:
        return Why(
            f"Due since {when(job.due_at, now)}, and not yet sent. "
            "If this lasts, the broker cannot be reached or no worker or beat is running."
        )
    until_text = when(job.wake_at, now)
    if sleep := sleep_of(job):
        named = f' in the step "{sleep.name}"' if show_data else ""
        return Why(f"Sleeping{named} until {until_text}.")
    if Outcome.SNOOZED in of_last_attempt("outcome", job.number):
        return Why(f"Snoozed until {until_text}.")
    if job.attempts:
        return Why(f"Backing off after attempt {job.attempts}, until {until_text}.")
    if (key := job.key(Kind.DEBOUNCE)) and key.held:
        return Why(
            f"Debounced until {until_text}. Another call with its debounce key "
            "gives it new arguments, and may put it off."
        )
    return Why(f"Not due until {until_text}.")


def _why_sent_again(job: Job, now: datetime) -> str:
    what = f"Its message was lost, after {counted(job.sends, 'send')}"
    if rules_or_safest(job).plain:
        what = "The broker has not confirmed its message"
    return f"Due since {when(job.due_at, now)}. {what}. It is sent again {_next_offer(job, now)}."


def _next_offer(job: Job, now: datetime) -> str:
    return f"at {when(job.wake_at, now)}" if job.wake_at > now else "by the next sweep"


def hook_state(job: Job, *, show_data: bool) -> str:
    if job.hook not in Hook.values[1:]:
        return ""
    error, count = error_text(job.follow_up.error, show_data=show_data), job.follow_up.failures
    failures = f" (failed {counted(count, 'time')}: {error})" if count else ""
    return f"{Hook(job.hook).label}{failures}"


def key_text(key: str, *, show_data: bool) -> str:
    """A key is made from the arguments, so it is data too."""
    return key if show_data or not key else HIDDEN


def tenant(job: Job) -> str | None:
    return rules_or_safest(job).scope


def duration(job: Job) -> float | None:
    """Seconds that its last attempt took, if that is what ended it."""
    by_attempt = job.state == State.SUCCEEDED or job.reason in _ENDS_WITH_BODY
    if by_attempt and job.started_at and job.finished_at:
        return max(float((job.finished_at - job.started_at).total_seconds()), 0)
    return None


def relatives(job: Job) -> list[tuple[str, str | None, bool]]:
    """Its parent and its root: each with its id as that now is, and whether it has a job."""
    found = (("parent", job.parent_id, job.parent), ("root", job.root_id, job.root_id and job.root))
    return [(name, other.id if other else its_id, bool(other)) for name, its_id, other in found]
