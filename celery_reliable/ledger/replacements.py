"""A later call takes the id of a job that was replaced, has failed, or only sent a plain task.

The first two stay as a record, named ``ID~N``. A replaced job keeps its key on behalf of its
replacement, and a failed one still runs its hook.
"""

from typing import Any

from django.db.models import QuerySet

from ..models import Attempt, Job, Phase, Reason, State
from ..models.job import MAX_ID
from . import erasure
from .enqueue import NewJob
from .rows import UNFINISHED, light, lock, rules_or_safest


def stands_in(job: Job) -> bool:
    return job.reason == Reason.REPLACED or rules_or_safest(job).plain


def has_failed(job: Job) -> bool:
    return job.state in (State.GAVE_UP, State.CANCELLED)


def is_moved_aside(job: Job) -> bool:
    return bool(job.duplicate_of and job.pk == record_id(job.duplicate_of, job.revision))


def record_id(job_id: str, revision: int) -> str:
    suffix = f"~{revision}"
    return job_id[: MAX_ID - len(suffix)] + suffix


def move_aside(rival: Job, new: NewJob) -> None:
    """Free the rival's id for `new`, unless another sender has done so meanwhile."""
    old = lock(rival.pk)
    if old is None or old.revision != rival.revision or not (stands_in(old) or has_failed(old)):
        return
    # Workers remember that an id was revoked.
    new.revision, new.retried = old.revision + 1, old.retried or has_failed(old)
    rows = Job.objects.filter(pk=old.pk)
    fields: dict[str, Any] = {}
    if stands_in(old):
        new.schedule_id, new.scheduled_for = old.schedule_id, old.scheduled_for
        if old.reason != Reason.REPLACED:
            rows.only("pk").delete()
            return
        fields = {"phase": Phase.SUCCEEDED, "wake_at": old.now, "continuation_owed": False}
        fields["result"] = None  # the replacement, which has been sent
        if rules_or_safest(old).secrets:
            erasure.erase_message(old.pk)
    elif old.phase == Phase.SENT:  # the message for its follow-up has the old id
        fields = {"phase": Phase.WAITING}
    moved = record_id(old.pk, old.revision)
    Attempt.objects.filter(job_id=old.pk).update(job_id=moved)
    if has_failed(old):  # its duplicates must not take the outcome of the later call
        Job.objects.filter(duplicate_of=old.pk, state__in=UNFINISHED).update(duplicate_of=moved)
    rows.update(id=moved, duplicate_of=old.pk, **fields)


def yield_key(replaced: Job) -> None:
    """Give a replaced job's key up for good, to a step of its own replacement."""
    rows = Job.objects.filter(pk=replaced.pk, reason=Reason.REPLACED, held_key=replaced.held_key)
    rows.update(held_key=None, held_until=None)


def records(job: Job) -> QuerySet[Job]:
    """The jobs that this one replaced."""
    rows = light().filter(duplicate_of=job.pk, reason=Reason.REPLACED)
    return rows if job.revision else rows.none()
