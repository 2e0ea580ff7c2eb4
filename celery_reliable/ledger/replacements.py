"""A later call takes a job's id: after `self.replace`, or from a plain task's message.

A replaced job stays as a record, and keeps its key on behalf of the job that now has its id.
"""

from django.db.models import QuerySet

from ..models import Attempt, Job, Phase, Reason
from ..models.job import MAX_ID
from .enqueue import NewJob
from .rows import light, lock, rules_or_safest


def stands_in(job: Job) -> bool:
    return job.reason == Reason.REPLACED or rules_or_safest(job).plain


def move_aside(rival: Job, new: NewJob) -> None:
    """Free the rival's id for `new`, unless another sender has done so meanwhile."""
    old = lock(rival.pk)
    if old is None or old.revision != rival.revision or not stands_in(old):
        return
    new.revision, new.retried = old.revision + 1, old.retried
    new.schedule_id, new.scheduled_for = old.schedule_id, old.scheduled_for
    rows = Job.objects.filter(pk=old.pk)
    if old.reason != Reason.REPLACED:
        rows.only("pk").delete()
        return
    suffix = f"~{old.revision}"
    moved = old.pk[: MAX_ID - len(suffix)] + suffix
    Attempt.objects.filter(job_id=old.pk).update(job_id=moved)
    done = {"phase": Phase.SUCCEEDED, "wake_at": old.now, "continuation_owed": False}
    rows.update(id=moved, duplicate_of=old.pk, **done)


def yield_key(replaced: Job) -> None:
    """Give a replaced job's key up for good, to a step of its own replacement."""
    rows = Job.objects.filter(pk=replaced.pk, reason=Reason.REPLACED, held_key=replaced.held_key)
    rows.update(held_key=None, held_until=None)


def records(job: Job) -> QuerySet[Job]:
    """The jobs that this one replaced."""
    rows = light().filter(duplicate_of=job.pk, reason=Reason.REPLACED)
    return rows if job.revision else rows.none()
