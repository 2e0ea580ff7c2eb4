"""What people do to a job. Each takes the row's lock, so it is safe beside a worker.

What is done to several jobs is done to all of them or to none. Each `check_` function raises the
refusals that the job alone decides, and changes nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Q, QuerySet

from ..db.base import BRIEF_LOCK_WAIT, Statement
from ..db.clock import Now, to_database
from ..db.connections import connection
from ..db.statements import add_rows, in_batches
from ..db.transactions import in_transaction, limit_lock_wait, transaction
from ..models import (
    Change,
    FollowUp,
    Hook,
    Job,
    Key,
    Kind,
    Phase,
    Reason,
    State,
    Step,
)
from ..models.base import MAX_NAME
from ..policy.rules import load_rules
from ..policy.text import storable
from . import chords, endings, follow_ups, gates, inbox, processes, replacements, states, steps
from .follow_ups import HOOK_TRIES
from .gates.pause import pauses_of
from .rows import UNFINISHED, lock_all, rules_or_safest
from .states import CLAIMED, Event

_NEXT_REVISION = Statement("revision + 1")
_CLEAN_SLATE: dict[str, Any] = {
    **dict.fromkeys(("attempts", "crashes", "deaths", "sends"), 0),
    **dict.fromkeys(("reason", "error"), ""),
    **dict.fromkeys(("started_at", "finished_at", "stored_result", "token")),
}


class Refused(Exception):
    """The job is not in a state that allows this. The message says why."""


@contextmanager
def _locked(
    job_ids: Sequence[str], change: Change | None = None, by: str | None = None
) -> Iterator[list[Job]]:
    """With `by`, which may be empty, the change is recorded as an operator's.

    Several jobs are refused if one is locked, because waiting for it would hold up the others.
    """
    several, outermost = len(job_ids) > 1, not in_transaction()
    with transaction(savepoint=True):
        if several and outermost:  # so that we lose any deadlock over their keys
            limit_lock_wait(BRIEF_LOCK_WAIT)
        jobs = lock_all([str(each) for each in job_ids], skip_locked=several)
        if len(jobs) < len(job_ids):
            raise Refused("there is no such job")
        follow_ups.lock_of_all([job for job in jobs if job.finished_at])
        yield sorted(jobs, key=lambda job: job.number)
        if change and by is not None:
            _record(jobs, change, storable(by, MAX_NAME))


def _record(jobs: Sequence[Job], change: Change, by: str) -> None:
    columns = f"job, {connection().ops.quote_name('change')}, made_by, made_at"
    made = (change.value, by, to_database(jobs[0].now))
    add_rows(f"INTO celery_reliable_intervention ({columns})", [(j.number, *made) for j in jobs])


def cancel(job_id: str, reason: Reason = Reason.OPERATOR, revision: int | None = None) -> Job:
    return cancel_all([job_id], reason, revision)[0]


def cancel_all(
    job_ids: Sequence[str],
    reason: Reason = Reason.OPERATOR,
    revision: int | None = None,
    *,
    by: str | None = None,
) -> list[Job]:
    """With `revision`, only if a message of that revision could still claim the job."""
    with _locked(job_ids, Change.CANCELLED, by) as jobs:
        for job in jobs:
            if revision not in (None, job.revision):
                raise Refused("it has a newer message")
            check_cancel(job)
        endings.cancel_all(jobs, reason)
        return jobs


def check_cancel(job: Job) -> None:
    if job.state not in UNFINISHED:
        raise Refused(f"it has already ended ({job.status})")


def stop(job_id: str, *, by: str | None = None) -> Job:
    """Cancel a job, with a reason for which its worker's heartbeat has the body ended."""
    with _locked([job_id], Change.STOPPED, by) as (job,):
        check_stop(job)
        if job.phase == Phase.RUNNING:
            return endings.cancel(job, Reason.STOPPED)
        job.reason = Reason.STOPPED
        Job.objects.filter(number=job.number).update(reason=job.reason)
        return job


def check_stop(job: Job) -> None:
    if job.phase not in CLAIMED:
        raise Refused(f"its body is not running ({job.status})")
    if job.reason == Reason.STOPPED:
        raise Refused("its worker has been told to stop it already")
    if pool := processes.pool_that_cannot_stop(job.worker):
        raise Refused(f"its worker's {pool} pool cannot interrupt a body")


def run_now(job_id: str, *, by: str | None = None) -> Job:
    """End a job's wait for its time, or its sleep, or send its message again."""
    with _locked([job_id], Change.MADE_DUE, by) as (job,):
        check_run_now(job)
        if sleep := steps.sleep_of(job):
            Step.objects.filter(pk=sleep.pk).update(until=job.now)
        return states.move(
            Event.WAKE, job, due_at=min(job.due_at, job.now), wake_at=job.now, sends=0
        )


def check_run_now(job: Job) -> None:
    if job.state != State.PENDING:
        raise Refused(f"it is not pending ({job.status})")
    if inbox.is_placeholder(job):
        raise Refused("it waits for a worker or a beat that knows its task")
    # None names the key, which is made from arguments that the reader may not be allowed to see.
    if (key := job.key(Kind.EVENT)) and key.position is not None:
        raise Refused("it waits for an event; send that, or cancel the job")
    if pauses_of([job.number]):
        raise Refused("it is paused; resume its task, its queue or its key")
    if job.phase == Phase.HELD and (key := job.key(Kind.LIMITS)) and key.position is not None:
        raise Refused("it waits for a place in a concurrency or rate limit")
    if job.phase == Phase.HELD and job.wake_at:
        raise Refused("an open breaker holds it; reset the breaker")
    if job.phase == Phase.HELD and job.kinds & Kind.ORDERING:
        raise Refused("it waits behind another job with the same ordering key")
    if job.phase == Phase.HELD:
        raise Refused("it waits for the end of another job with the same key or id")


def retry_all(job_ids: Sequence[str], *, afresh: bool, by: str) -> list[Job]:
    """Give jobs that gave up or were cancelled a fresh set of attempts. Their history stays."""
    with _locked(job_ids, Change.RETRIED_AFRESH if afresh else Change.RETRIED, by) as jobs:
        for job in jobs:
            check_retry(job)
        follow_ups.delete(jobs)
        chords.take_back_failures([job.number for job in jobs if job.rules.canvas])
        for gate in gates.among(reduce(or_, (job.kinds for job in jobs))):
            if not gate.rejoin([job.number for job in jobs if job.kinds & gate.kind.value]):
                conflicts = [*key_conflicts(jobs).values()]
                raise Refused(*conflicts[:1] or ["its idempotency key now belongs to another job"])
        steps.before_retry(jobs, afresh=afresh)
        marked = {text: _as_retried(text) for text in {job.stored_rules for job in jobs}}
        rules = {job.number: marked[job.stored_rules] for job in jobs}
        fresh = _CLEAN_SLATE | dict.fromkeys(("due_at", "wake_at"), jobs[0].now)
        own = {"stored_rules": states.each("stored_rules", rules), "revision": _NEXT_REVISION}
        states.move_all(Event.RETRY, rules, **fresh, **own)
        for job in jobs:
            job.stored_rules, job.revision = rules[job.number], job.revision + 1
            states.note(Event.RETRY, job, **fresh)
        return jobs


def _as_retried(stored_rules: str) -> str:
    return replace(load_rules(stored_rules), retried=True).stored


def check_retry(job: Job) -> None:
    if job.state not in (State.GAVE_UP, State.CANCELLED):
        raise Refused(f"only a job that gave up or was cancelled can be retried ({job.status})")
    if job.former_id:
        raise Refused(f"a later call has taken its id, as job {job.former_id}")
    if job.reason == Reason.BAD_CALL:  # it would run without its keys, or its arguments
        raise Refused("its call could not be made; fix the cause, and make the call again")
    if inbox.is_placeholder(job):
        raise Refused("it only stood in for a row of the SQL inbox; insert the row again")
    _require_at_rest(job)
    try:
        job.rules  # noqa: B018
    except ValueError as error:
        raise Refused(str(error)) from None


def _idempotency_keys(jobs: Sequence[Job]) -> QuerySet[Key]:
    keyed = [job.number for job in jobs if job.kinds & Kind.IDEMPOTENCY]
    return Key.objects.filter(job__in=keyed, kind=Kind.IDEMPOTENCY)


def key_conflicts(jobs: Sequence[Job], taken: dict[str, str] | None = None) -> dict[str, str]:
    """Which of these would find their idempotency key taken if retried in this order, and why.

    `taken` has the keys that earlier jobs of the same request would take, and gains theirs.
    """
    taken, conflicts = {} if taken is None else taken, {}
    for some in in_batches(jobs):
        batch = {job.number: job.id for job in some}
        wanted = list(_idempotency_keys(some).values_list("job", "gate"))
        held = Key.objects.filter(held__in={gate for _, gate in wanted})
        holders = dict(
            held.exclude(job__phase=Phase.SUCCEEDED, held_until__lte=Now()).values_list(
                "held", "job__id"
            )
        )
        order = {number: index for index, number in enumerate(batch)}
        for number, gate in sorted(wanted, key=lambda pair: order[pair[0]]):
            job_id = batch[number]
            if holders.get(gate, job_id) != job_id:
                conflicts[job_id] = f"its idempotency key now belongs to job {holders[gate]}"
            elif taken.setdefault(gate, job_id) != job_id:
                conflicts[job_id] = f"its idempotency key would belong to job {taken[gate]}"
    return conflicts


def delete(job_id: str) -> Job:
    """Remove a job that has ended, with its history. This frees its key."""
    with _locked([job_id]) as (job,):
        check_delete(job)
        Job.objects.filter(number__in=_with_records(job)).only("pk").delete()
        return job


def _with_records(job: Job) -> list[int]:
    return [job.number, *replacements.records(job).values_list("number", flat=True)]


def check_delete(job: Job) -> None:
    if job.state in UNFINISHED:
        raise Refused(f"it has not ended ({job.status}); cancel it first")
    _require_at_rest(job)
    owed = job.owed
    untold = owed and (owed.next_owed or owed.outcome_owed) and not _is_hopeless(owed)
    if untold and rules_or_safest(job).canvas:
        raise Refused("the next step of its canvas has not been sent yet; try again")
    # Looking at its gates here could strand a job that arrives before our commit.
    passing = Q(look_at__isnull=False) | Q(kind=Kind.ORDERING, position__isnull=False)
    numbers = _with_records(job)
    if (job.kinds or numbers[1:]) and Key.objects.filter(passing, job__in=numbers).exists():
        raise Refused("it is passing on its ordering key, or another of its keys; try again")


def _require_at_rest(job: Job) -> None:
    owed = job.owed
    if job.phase in CLAIMED or (owed and owed.phase == Phase.RUNNING):
        raise Refused("a worker is still busy with it")
    if owed and owed.hook == Hook.OWED and not (owed.hook_was_tried or _is_hopeless(owed)):
        raise Refused("its give-up hook has not run yet")


def _is_hopeless(owed: FollowUp) -> bool:
    """An outcome is tried for ever, so an operator needs a way to drop it."""
    return owed.failures >= HOOK_TRIES
