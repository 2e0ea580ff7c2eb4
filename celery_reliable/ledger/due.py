"""Which jobs go to the broker now, and what happens when they cannot."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.db.models import F
from django.db.models.functions import Length

from ..conf import settings
from ..db.clock import Now, database_now
from ..db.transactions import transaction
from ..models import Job, Phase, Reason, State
from ..policy.rules import load_rules
from ..policy.text import MAX_ERROR, Failure, storable
from . import breakers, endings, erasure, follow_ups, inherited_keys
from .enqueue import NewJob
from .rows import UNFINISHED, change, lock

BATCH = 500
BATCH_BYTES = 32 * 2**20
#: How long a job waits for a worker that knows it, or a broker that takes it.
PATIENCE = timedelta(days=3)
NOT_TAKEN = "the broker did not take it"


@dataclass
class Outgoing:
    """A job whose message is to be published."""

    id: str
    task: str
    queue: str
    priority: int
    message: bytes
    revision: int = 0
    follow_up: bool = False
    plain: bool = False
    #: None for a first message, which was stamped as its job was enqueued.
    sent_at: datetime | None = None
    #: The broker did not take this follow-up last time.
    refused: bool = False
    retried: bool = False
    secrets: bool = False

    @classmethod
    def first(cls, job: NewJob) -> "Outgoing":
        address = (job.id, job.task, job.queue, job.priority)
        return cls(*address, job.message, job.revision, retried=job.retried)


@dataclass
class Taken:
    outgoing: list[Outgoing] = field(default_factory=list)
    #: Ordered jobs that have yet to find their place, by line.
    arrivals: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: How many rows were due, whatever became of them.
    count: int = 0


def take(ids: Collection[str] | None = None) -> Taken:
    """Mark due jobs as sent, and return them. The mark commits first: see `lost`."""
    taken = Taken()
    names = ("id", "task", "queue", "priority", "revision", "state", "phase", "policy", "wake_at")
    with transaction():
        rows = Job.objects.select_for_update(skip_locked=True)
        if ids is None:
            rows = rows.filter(phase=Phase.WAITING, wake_at__lte=Now()).order_by("wake_at")
        else:
            rows = rows.filter(pk__in=ids)
        alone = ["message"] if ids and len(ids) == 1 else []  # no budget to keep, so save a query
        values = rows.annotate(clock=Now(), size=Length("message")).values_list(
            *names,
            *alone,
            "line",
            "turn",
            "breaker",
            "follow_up_error",
            "retried",
            "clock",
            "size",
            named=True,
        )
        due = [r for r in values[:BATCH] if r.phase == Phase.WAITING and r.wake_at <= r.clock]
        admitted = _admitted(_within_budget(due), taken)
        for plain in (False, True):
            if chosen := [job.id for job in admitted if job.plain == plain]:
                # A plain task is never claimed, so it is simply offered again after a lease.
                phase, when = (
                    (Phase.WAITING, Now(settings().lease)) if plain else (Phase.SENT, due[0].clock)
                )
                marked = Job.objects.filter(pk__in=chosen)
                marked.update(phase=phase, wake_at=when, sends=F("sends") + 1)
        if admitted and alone:
            admitted[0].message = due[0].message
        elif admitted:
            stored = Job.objects.filter(pk__in=[job.id for job in admitted])
            messages = dict(stored.values_list("pk", "message"))
            for job in admitted:
                job.message = messages[job.id]
    taken.outgoing, taken.count = admitted, len(due)
    return taken


def _within_budget(due: list[Any]) -> list[Any]:
    size = 0
    for index, row in enumerate(due):
        size += row.size or 0
        if index and size > BATCH_BYTES:
            return due[:index]
    return due


def _admitted(due: list[Any], taken: Taken) -> list[Outgoing]:
    guarded = {row.breaker for row in due if row.breaker}
    opened = breakers.open_among(guarded) if guarded else set()
    admitted = []
    # In one order, so that two sweepers do not deadlock on breakers.
    for row in sorted(due, key=lambda row: row.breaker if row.breaker in opened else ""):
        pending = row.state not in ("succeeded", "gave_up", "cancelled")
        plain = secrets = False
        if pending:
            try:
                rules = load_rules(row.policy)
                if row.state != State.PENDING:
                    raise ValueError(f"the job is waiting, but its state is {row.state!r}")
            except ValueError as error:
                corrupt(row.id, str(error))
                continue
            plain, secrets = rules.plain, rules.secrets
            if row.line and not row.turn:
                taken.arrivals[row.line].append(row.id)
                continue
            if rules.inherits_key and (job := lock(row.id)) and not inherited_keys.admit(job):
                continue
            if row.breaker in opened and (job := lock(row.id)) and not breakers.admit(job):
                continue
        refused = row.follow_up_error.startswith(NOT_TAKEN)
        rest = (not pending, plain, row.clock, refused, row.retried, secrets)
        admitted.append(
            Outgoing(row.id, row.task, row.queue, row.priority, b"", row.revision, *rest)
        )
    return admitted


def restamp(jobs: list[Outgoing]) -> list[Outgoing]:
    """Before a late first publish: note the real time, and drop jobs that were sent meanwhile."""
    with transaction():
        now = database_now()
        rows = Job.objects.filter(pk__in=[job.id for job in jobs]).select_for_update(
            skip_locked=True
        )
        states = rows.values_list("pk", "phase", "sends", "attempts", "state")
        untouched = {pk for pk, *state in states if state == [Phase.SENT, 1, 0, State.PENDING]}
        Job.objects.filter(pk__in=untouched).update(wake_at=now)
    for job in jobs:
        job.sent_at = now
    return [job for job in jobs if job.id in untouched]


def unsent(ids: Collection[str]) -> None:
    """The broker was away, so offer these again as soon as it is back."""
    with transaction():
        rows = Job.objects.filter(pk__in=ids).select_for_update(skip_locked=True)
        waiting = [
            pk
            for pk, phase, policy, state in rows.values_list("pk", "phase", "policy", "state")
            if phase == Phase.SENT or (state == State.PENDING and '"plain":true' in policy)
        ]
        Job.objects.filter(pk__in=waiting).update(phase=Phase.WAITING, wake_at=Now(), sends=0)


def forwarded(jobs: Collection[Outgoing]) -> None:
    """Plain tasks' messages are on the broker, which is where their jobs end."""
    done = {"state": State.SUCCEEDED, "reason": Reason.SENT, "phase": Phase.FORWARDED}
    # A worker that adopts such a message gives the job a new revision.
    rows = Job.objects.filter(pk__in=[job.id for job in jobs], revision=0)
    secret = [job.id for job in jobs if job.secrets]
    with transaction() if secret else nullcontext():
        rows.filter(state=State.PENDING).update(
            **done, finished_at=Now(), wake_at=Now(), expires_at=None, error=""
        )
        sent = rows.filter(pk__in=secret, reason=Reason.SENT).select_for_update()
        for job_id in list(sent.values_list("pk", flat=True)) if secret else ():
            erasure.erase_message(job_id)


def postpone(job_id: str, reason: Reason, error: str) -> Job | None:
    """Nobody can take this message yet. Offer it again later, at no cost to its attempts."""
    error = storable(error, MAX_ERROR)
    with transaction():
        job = lock(job_id)
        if job is None or not (job.phase == Phase.SENT or _is_plain_in_flight(job)):
            return None
        if job.state not in UNFINISHED:
            return follow_ups.fail(job, error)
        since = job.held_since or job.now
        if job.now - since >= PATIENCE:
            return endings.give_up(job, reason, Failure(error))
        wait = min(max(job.now - since, timedelta(seconds=1)), timedelta(minutes=10))
        again = {"phase": Phase.WAITING, "wake_at": job.now + wait, "sends": 0}
        return change(job, **again, held_since=since, error=error)


def _is_plain_in_flight(job: Job) -> bool:
    return job.state == State.PENDING and job.phase == Phase.WAITING and job.rules.plain


def corrupt(job_id: str, error: str) -> Job | None:
    with transaction():
        job = lock(job_id)
        if job is None or job.phase == Phase.RUNNING or job.finished_at:
            return None
        return endings.give_up(job, Reason.CORRUPT, Failure(storable(error, MAX_ERROR)))


def end_overdue(job_id: str) -> Job | None:
    """End a pending job that has expired, or that a breaker has held for too long."""
    with transaction():
        job = lock(job_id, skip_locked=True)
        if job is None or job.state != State.PENDING:
            return None
        if job.expires_at and job.expires_at <= job.now:
            return endings.expire(job)
        if job.phase == Phase.HELD and job.wake_at <= job.now:
            return breakers.waited_too_long(job)
        return None
