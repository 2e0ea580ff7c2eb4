"""The kinds of pending job, by what each waits for. No job is of two kinds."""

from collections.abc import Sequence
from datetime import datetime

from django.db.models import Case, F, OuterRef, Q, QuerySet, Subquery, Value, When
from django.db.models.functions import Coalesce
from django.db.models.lookups import GreaterThan, In, IsNull

from ..db.clock import Now
from ..db.statements import in_batches
from ..ledger.dispatch import LONGEST_WAIT
from ..ledger.pauses import is_paused
from ..ledger.rows import of_last_attempt
from ..models import Job, Key, Kind, Outcome, Pause, Phase, State

#: By the name that filters take: as people are shown it.
WAITS = {
    **{name: name for name in ("waiting", "scheduled", "retrying", "held", "paused", "sleeping")},
    "awaiting_event": "awaiting an event",
}
#: Those that a body has asked for.
SUSPENDED = ("sleeping", "awaiting_event")
#: Those that end at a known time.
TIMED = ("scheduled", "retrying", "sleeping")


def _follows(*outcomes: Outcome) -> Q:
    # Subqueries for one row, because a planner may answer EXISTS for the whole table at once.
    outcome = Coalesce(Subquery(of_last_attempt("outcome", OuterRef("number"))), Value(""))
    return Q(started_at__isnull=False) & Q(In(outcome, [each.value for each in outcomes]))


def at_event_gate(*conditions: Q) -> Q:
    """Of a job: it is in an event's queue, with a key that meets these conditions."""
    keys = Key.objects.filter(
        *conditions, job=OuterRef("number"), kind=Kind.EVENT, position__isnull=False
    )
    has_key = GreaterThan(F("kinds").bitand(Kind.EVENT.value), 0)
    return Q(has_key, IsNull(Subquery(keys.values("id")[:1]), False))


def when_paused() -> Q:
    return Q(is_paused()) if Pause.objects.exists() else Q(pk__in=())


def conditions() -> dict[str, Q]:
    """Of each kind. Not for a subquery."""
    event, failures = at_event_gate(), (Outcome.FAILED, Outcome.CRASHED)
    later = Q(phase=Phase.WAITING, wake_at__gt=Now(), due_at__gt=Now()) & ~event
    # A lost message is sent again within LONGEST_WAIT. The bound lets the index pass over the rest.
    unsent = Q(wake_at__lte=Now()) | Q(due_at__lte=Now())
    unsent &= Q(phase=Phase.WAITING, wake_at__lte=Now(LONGEST_WAIT)) & ~event
    due = unsent | Q(phase__in=(Phase.SENT, Phase.POSTPONED))
    held = Q(phase=Phase.HELD) & ~event
    paused = when_paused()
    return {
        "waiting": due & ~paused,
        "scheduled": later & ~_follows(Outcome.SUSPENDED, *failures),
        "retrying": later & _follows(*failures),
        "held": held & ~paused,
        "paused": (due | held) & paused,
        "sleeping": later & _follows(Outcome.SUSPENDED),
        "awaiting_event": Q(phase__in=(Phase.WAITING, Phase.HELD)) & event,
    }


def in_wait(jobs: QuerySet[Job], name: str) -> QuerySet[Job]:
    """The second filter adds nothing to the meaning, but gives a planner an index to start from."""
    queued = Key.objects.filter(queued_gate__isnull=False, kind=Kind.EVENT).values("job")
    hints = {
        "waiting": Q(phase__in=(Phase.WAITING, Phase.SENT, Phase.POSTPONED)),
        "awaiting_event": Q(number__in=queued),
    }
    return jobs.filter(conditions()[name], hints.get(name, Q()))


def of_jobs(jobs: Sequence[Job]) -> dict[int, str]:
    """By number, of those that are pending."""
    found: dict[int, str] = {}
    for numbers in in_batches([job.number for job in jobs if job.state == State.PENDING]):
        kind = Case(*(When(it, then=Value(name)) for name, it in conditions().items()))
        found.update(Job.objects.filter(number__in=numbers).values_list("number", kind))
    return found


def next_run(job: Job, wait: str | None) -> datetime | None:
    return job.wake_at if wait in TIMED else None


def suspended(cap: int | None) -> dict[str, int]:
    """How many jobs are in each of `SUSPENDED`, up to `cap`."""
    jobs = Job.objects.all()
    return {name: in_wait(jobs, name).values("number")[:cap].count() for name in SUSPENDED}
