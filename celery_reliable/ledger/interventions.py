"""What people do to a job. Each takes the row's lock, so it is safe beside a worker.

Each `check_` function raises the refusals that the row alone decides, and changes nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db import IntegrityError

from ..db.clock import Now
from ..db.transactions import transaction
from ..models import Hook, Job, Phase, Reason, State
from . import endings, replacements
from .follow_ups import HOOK_TRIES
from .rows import CLAIMED, UNFINISHED, change, light, lock, rules_or_safest

_BATCH = 500
_CLEAN_SLATE = {
    **dict.fromkeys(("attempts", "crashes", "sends", "follow_ups"), 0),
    **dict.fromkeys(("reason", "error", "hook", "follow_up_error"), ""),
    **dict.fromkeys(("started_at", "finished_at", "result", "token", "turn_over")),
    "continuation_owed": False,
    "retried": True,
}


class Refused(Exception):
    """The job is not in a state that allows this. The message says why."""


@contextmanager
def _locked(job_id: str) -> Iterator[Job]:
    with transaction(savepoint=True):
        job = lock(job_id)
        if job is None:
            raise Refused("there is no such job")
        yield job


def cancel(job_id: str, reason: Reason = Reason.OPERATOR, revision: int | None = None) -> Job:
    """With `revision`, only if a message of that revision could still claim the job."""
    with _locked(job_id) as job:
        if revision not in (None, job.revision):
            raise Refused("it has a newer message")
        check_cancel(job)
        return endings.cancel(job, reason)


def check_cancel(job: Job) -> None:
    if job.state not in UNFINISHED:
        raise Refused(f"it has already ended ({job.status})")


def run_now(job_id: str) -> Job:
    """End a job's wait for its time, or send its message again."""
    with _locked(job_id) as job:
        check_run_now(job)
        due = min(job.due_at, job.now)
        return change(job, phase=Phase.WAITING, due_at=due, wake_at=job.now, sends=0)


def check_run_now(job: Job) -> None:
    if job.state != State.PENDING:
        raise Refused(f"it is not pending ({job.status})")
    # Neither names the key, which is made from arguments that the reader may not be allowed to see.
    if job.phase == Phase.HELD:
        raise Refused("an open breaker holds it; reset the breaker")
    if job.phase == Phase.BEHIND:
        raise Refused("it waits behind another job with the same ordering key")


def retry(job_id: str) -> Job:
    """Give a job that gave up or was cancelled a fresh set of attempts. Its history stays."""
    with _locked(job_id) as job:
        check_retry(job)
        for record in replacements.records(job).filter(held_until__gt=job.now):
            _retake_key(record)
        if job.key_digest:
            _retake_key(job)
        # A plain task's messages are never claimed, and `forwarded` knows its job by revision 0.
        revision = job.revision + (not rules_or_safest(job).plain)
        fresh = {"state": State.PENDING, "phase": Phase.WAITING, "revision": revision}
        return change(job, **fresh, **_CLEAN_SLATE, due_at=job.now, wake_at=job.now)


def check_retry(job: Job) -> None:
    if job.state not in (State.GAVE_UP, State.CANCELLED):
        raise Refused(f"only a job that gave up or was cancelled can be retried ({job.status})")
    if replacements.is_moved_aside(job):
        raise Refused(f"a later call has taken its id, as job {job.duplicate_of}")
    if job.reason == Reason.BAD_CALL:  # it would run without its keys, or its arguments
        raise Refused("its call could not be made; fix the cause, and make the call again")
    _require_at_rest(job)
    _key_of(job)


def key_conflicts(jobs: Sequence[Job]) -> dict[str, str]:
    """Which of these would find their idempotency key taken if retried in this order, and why."""
    wanted = {job.pk: key for job in jobs if (key := _key_of(job))}
    keys = list(set(wanted.values()))
    holders: dict[str | None, str] = {}
    for start in range(0, len(keys), _BATCH):
        held = Job.objects.filter(held_key__in=keys[start : start + _BATCH])
        holders.update(held.exclude(held_until__lte=Now()).values_list("held_key", "pk"))
    conflicts = {}
    for job_id, key in wanted.items():
        if key in holders and holders[key] != job_id:
            verb = "would belong" if holders[key] in wanted else "now belongs"
            conflicts[job_id] = f"its idempotency key {verb} to job {holders[key]}"
        holders.setdefault(key, job_id)
    return conflicts


def _key_of(job: Job) -> str | None:
    try:
        return job.scoped_key
    except ValueError as error:
        raise Refused(str(error)) from None


def _retake_key(job: Job) -> None:
    key = _key_of(job)
    holder = light().filter(held_key=key).first()
    if holder and holder.held_until and holder.held_until <= holder.now:
        change(holder, held_key=None)
    try:
        with transaction(savepoint=True):
            change(job, held_key=key)
    except IntegrityError:
        holder = light().filter(held_key=key).first()
        owner = f"job {holder.pk}" if holder else "another job"
        raise Refused(f"its idempotency key now belongs to {owner}") from None


def delete(job_id: str) -> Job:
    """Remove a job that has ended, with its history. This frees its key."""
    with _locked(job_id) as job:
        check_delete(job)
        ids = [job.pk, *replacements.records(job).values_list("pk", flat=True)]
        Job.objects.filter(pk__in=ids).only("pk").delete()
        return job


def check_delete(job: Job) -> None:
    if job.state in UNFINISHED:
        raise Refused(f"it has not ended ({job.status}); cancel it first")
    _require_at_rest(job)
    if job.continuation_owed and rules_or_safest(job).canvas and not _is_hopeless(job):
        raise Refused("the next step of its canvas has not been sent yet; try again")
    if job.turn:  # passing it here could strand a job that arrives before our commit
        raise Refused("it is passing on its ordering key; try again")


def _require_at_rest(job: Job) -> None:
    if job.phase in CLAIMED:
        raise Refused("a worker is still busy with it")
    # The hook comes after the continuation, so a try that failed before that did not reach it.
    tried = job.follow_ups and not job.continuation_owed
    if job.hook == Hook.OWED and not tried and not _is_hopeless(job):
        raise Refused("its give-up hook has not run yet")


def _is_hopeless(job: Job) -> bool:
    """A continuation is tried for ever, so an operator needs a way to drop it."""
    return job.follow_ups >= HOOK_TRIES
