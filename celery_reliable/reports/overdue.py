"""Jobs that are due, and that nothing holds but the lack of a worker or a broker."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet

from ..db.clock import Now
from ..ledger import dispatch, lost
from ..ledger.pauses import is_paused
from ..models import Job, Key, Kind, Limit, Pause, Phase, Place, SentEvent
from ..policy.backoff import growing
from .waits import at_event_gate

_BACKLOG_READ = 1_000
_RESEND_WAIT = timedelta(seconds=dispatch.LONGEST_WAIT)
_MAY_BE_HELD = (
    Kind.ORIGINAL | Kind.ORDERING | Kind.BREAKER | Kind.PAUSE | Kind.DEBOUNCE | Kind.LIMITS
) | Kind.EVENT


class _Due(NamedTuple):
    id: str
    task: str
    queue: str
    kinds: int
    sends: int
    due_at: datetime
    wake_at: datetime


def overdue(now: datetime) -> list[dict[str, Any]]:
    """The oldest job of each queue that is due and that no gate holds."""
    free = _not_about_to_be_held()
    waiting = free.filter(phase=Phase.WAITING).order_by("wake_at")
    resent = waiting.filter(wake_at__gt=now, wake_at__lte=now + _RESEND_WAIT, sends__gt=0)
    postponed = free.filter(phase=Phase.POSTPONED).order_by("due_at")
    found: list[_Due] = []
    for jobs in (waiting.filter(wake_at__lte=now), resent, postponed):
        while batch := _first(jobs, _BACKLOG_READ):
            found += batch
            if len(batch) < _BACKLOG_READ:
                break
            jobs = jobs.exclude(queue__in={job.queue for job in batch})  # others may be behind them
    for route in lost.routes([Job]):
        sent = free.filter(phase=Phase.SENT, queue=route.queue, priority=route.priority)
        found += _first(sent.order_by("wake_at"), 20)
    oldest: dict[str, dict[str, Any]] = {}
    ages = [((now - _free_since(job, now)).total_seconds(), job) for job in found]
    for age, job in sorted(ages, key=lambda pair: -pair[0]):
        if age >= 0:
            row = {"queue": job.queue, "id": job.id, "task": job.task, "seconds": age}
            oldest.setdefault(job.queue, row)
    return list(oldest.values())


def _first(jobs: QuerySet[Job], count: int) -> list[_Due]:
    return [_Due(*row) for row in jobs.values_list(*_Due._fields)[:count]]


def _not_about_to_be_held() -> QuerySet[Job]:
    """A gate holds a job only once a sweeper or a worker has asked it."""
    in_time = Q(held_until=None) | Q(held_until__gt=Now())
    unsent = ~Exists(SentEvent.objects.filter(pk=OuterRef("gate")))
    jobs = Job.objects.exclude(at_event_gate(in_time, Q(unsent)))
    if Pause.objects.exists():
        jobs = jobs.exclude(is_paused())
    if Limit.objects.exists():
        # A limit in use may be full. If its jobs are stuck, those that have its places tell of it.
        in_use = Exists(Place.objects.filter(gate=OuterRef("pk"), started_by=None))
        full = Exists(Limit.objects.filter(Q(has_queue=True) | Q(in_use), pk=OuterRef("gate")))
        at_full = Exists(Key.objects.filter(full, job=OuterRef("number")))
        jobs = jobs.exclude(at_full, has_places=False, kinds__gte=Kind.LIMITS)
    return jobs


def _free_since(job: _Due, now: datetime) -> datetime:
    """Time spent at a gate is not time that a worker has kept it waiting."""
    if not job.kinds & _MAY_BE_HELD:
        return job.due_at
    if job.wake_at <= now:
        return job.wake_at
    # It could not be delivered. Its sends were counted afresh when a gate last held it.
    waits = (growing(send, first=1, cap=dispatch.LONGEST_WAIT) for send in range(1, job.sends))
    return max(job.due_at, now - timedelta(seconds=sum(waits)))
