"""What a call means whose id or key belongs to an existing job."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ..broker.message import CALLER, MEMBER
from ..calls.canvas import ahead_of, derived_id, step_with_id
from ..calls.errors import describe
from ..db.transactions import transaction
from ..exceptions import IdempotencyConflict
from ..integrations.protocols import App
from ..ledger import endings, insert, replacements
from ..ledger.insert import Existing
from ..ledger.new_job import NewJob
from ..ledger.new_rows import add_missing_tags
from ..ledger.rows import lock, rules_or_safest
from ..models import Job, Reason, State
from ..policy.text import printable
from . import debouncing, old_results, repeats
from .calls import Call, stores
from .next_steps import running_attempt

logger = logging.getLogger("celery_reliable")


def add(call: Call) -> Existing | None:
    """Store the call's job, or return the job that has its id or its key."""
    if call.failure is None:
        return insert.add([call.job])[0]
    with transaction(savepoint=True):
        (existing,) = insert.add([call.job])
        if existing is None and (job := lock(call.job.id)):
            endings.give_up(job, Reason.BAD_CALL, call.failure)
        return existing


def settle(app: App, call: Call, found: Existing | None) -> str | None:
    """Store the call if the existing job gives way. Else returns the job that it is merged into."""
    if found is None:
        return None
    # One transaction, so that no job is moved aside for a call that is then not stored.
    may_move = replacements.stands_in(found.job) or replacements.has_failed(found.job)
    with transaction(savepoint=True) if may_move else nullcontext():
        return _settle(app, call, found)


def _settle(app: App, call: Call, found: Existing | None) -> str | None:
    if found and not found.key and repeats.is_further_retry(call, found.job):
        _rename(call, repeats.content(call.message))
        call.job.idempotency_key, call.job.sent = None, False
        found = add(call)
    if not (found and not found.key and _takes_id(call, old := found.job)):
        return _merge(app, call, found)
    # A chord that the result backend counts may yet have to read its member's failure.
    call.hides_failure = replacements.has_failed(old) and not repeats.was_in_group(old)
    moved = replacements.move_aside(old, call.job)
    first = _merge(app, call, add(call))
    if moved and old.reason == Reason.REPLACED:
        replacements.hand_over(old)
    return first


def _merge(app: App, call: Call, found: Existing | None) -> str | None:
    if call.job.debounce_key is not None:
        return _debounce(app, call, found)
    if found and found.key and _waits_for(found.job, call):
        replacements.yield_key(found.key)
        found = add(call)
    if found and found.key and _runs_after(found.job, call):
        call.job.inherits_key, call.job.sent = True, False
        found = add(call)
    return found and _merge_into(app, call, found)


def _debounce(app: App, call: Call, found: Existing | None) -> str | None:
    with transaction(savepoint=True):  # so that the job cannot end before its duplicate is stored
        found = debouncing.merge(call, found)
        return found and _merge_into(app, call, found)


def _merge_into(app: App, call: Call, found: Existing) -> str:
    call.job.sent = False
    return _merge_by_key(call, found.job) if found.key else _merge_by_id(app, call, found.job)


def _takes_id(call: Call, existing: Job) -> bool:
    if call.job.rules.plain:
        return False
    if replacements.stands_in(existing):
        return repeats.is_heir(call, existing)
    failed = replacements.has_failed(existing)
    return call.chose_id and failed and not repeats.was_sent_before(call, existing)


def forget_failure(app: App, call: Call) -> None:
    """Once a call has taken a failed job's id. Or ``get()`` would raise the old error at once."""
    task, job_id = app.tasks[call.job.task], call.job.id
    with old_results.or_warn(job_id):
        if stores(task, False):
            old_results.forget(task.backend, job_id)


def _waits_for(existing: Job, call: Call) -> bool:
    """Whether the call is part of what replaced the holder of its key, so cannot wait for that."""
    if existing.reason != Reason.REPLACED:
        return False
    holder = existing.former_id or existing.id
    return holder == call.job.id or step_with_id(ahead_of(call.canvas), holder) is not None


def _runs_after(holder: Job, call: Call) -> bool:
    """Whether the holder of the key cannot stand for the call: it made it, or is cancelled."""
    attempt = None if call.unattended else running_attempt.get()
    callers = {call.message.headers.get(CALLER), attempt and attempt.claim.job_id} - {None}
    return holder.state == State.CANCELLED or not callers.isdisjoint((holder.id, holder.former_id))


def _merge_by_key(call: Call, existing: Job) -> str:
    job, first = call.job, existing.former_id or existing.id
    if call.literal_key and _has_other_arguments(job, existing):
        _refuse(call, f"idempotency key {job.idempotency_key!r}", first, "with other arguments")
    elif call.in_canvas or call.unattended or job.schedule_id:  # something counts on this very id
        call.job = as_follower(job, existing)
        add(call)
    else:
        add_missing_tags(existing.number, job)  # so that this caller finds it too
    return first


def _merge_by_id(app: App, call: Call, existing: Job) -> str:
    job, theirs, attempt = call.job, rules_or_safest(existing).scope, running_attempt.get()
    tasks = {existing.task, *replacements.records(existing).values_list("task", flat=True)}
    what = f"id {job.id!r}"
    if attempt and attempt.claim.job_id == job.id and not call.unattended:
        _refuse(call, what, job.id, "which cannot enqueue its own id: use self.retry()")
    elif job.task not in tasks:
        _refuse(call, what, job.id, "of another task")
    elif None not in (job.rules.scope, theirs) and job.rules.scope != theirs:
        _refuse(call, what, job.id, "of another tenant")
    elif not (call.in_canvas or call.unattended) and _has_other_arguments(job, existing):
        _refuse(call, what, job.id, "with other arguments")
    else:
        _drop(app, call, existing)
    return job.id


def _drop(app: App, call: Call, existing: Job) -> None:
    expected = repeats.was_sent_before(call, existing) and not call.redelivered
    line = "A call of %s is dropped, because its id belongs to job %s (%s)"
    about = (printable(call.job.task), printable(existing.id), existing.status)
    logger.log(logging.DEBUG if expected else logging.WARNING, line, *about)
    if canvas := repeats.waiting_canvas(app, call, existing):
        _rename(call, canvas, existing.enqueued_at.isoformat())
        call.job = as_follower(call.job, existing)
        add(call)


def _has_other_arguments(job: NewJob, existing: Job) -> bool:
    return len({job.arguments_digest, rules_or_safest(existing).arguments} - {None}) > 1


def _refuse(call: Call, what: str, holder: str, how: str) -> None:
    conflict = IdempotencyConflict(f"The {what} belongs to job {holder}, {how}", holder)
    if not call.unattended:
        raise conflict
    if holder == call.job.id:
        _rename(call, repeats.content(call.message), str(call.job.rules.scope))
    call.job, call.failure = without_keys(call.job), describe(conflict)
    add(call)


def _rename(call: Call, *seed: str) -> None:
    """Give the call an id of its own, which is the same if it is sent again."""
    job_id = derived_id(call.job.id, call.job.task, *seed)
    call.message = call.message.with_id(
        job_id, **{MEMBER: call.message.headers.get(MEMBER, call.job.id)}
    )
    call.job = replace(call.job, id=job_id, message=call.message.dump())


def without_keys(job: NewJob) -> NewJob:
    """For a job that runs no body."""
    names = ("idempotency_key", "ordering_key", "breaker_key", "debounce_key")
    unkeyed: dict[str, Any] = dict.fromkeys(names) | {"limits": ()}
    rules = replace(job.rules, breaker=None)
    return replace(job, rules=rules, inherits_key=False, sent=False, **unkeyed)


def as_follower(job: NewJob, first: Job) -> NewJob:
    """A job that runs no body, and only waits for the outcome of `first`."""
    job = without_keys(job)
    return replace(job, rules=replace(job.rules, hook=False, watched=True), original=first)
