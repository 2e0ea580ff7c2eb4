"""A later call takes the id of a job that was replaced, has failed, or only sent a plain task.

The first two stay as a record with the id ``ID~N``. Their number, and all that refers to it, stays.
"""

from django.db.models import F, QuerySet

from ..models import FollowUp, FormerId, Job, Key, Kind, Phase, Reason, State, Tag
from ..models.base import MAX_ID
from . import states
from .new_job import NewJob
from .rows import lock, rules_or_safest, without_payload
from .states import Event


def stands_in(job: Job) -> bool:
    return job.reason == Reason.REPLACED or rules_or_safest(job).plain


def has_failed(job: Job) -> bool:
    return job.state in (State.GAVE_UP, State.CANCELLED)


def move_aside(existing: Job, new: NewJob) -> bool:
    """Free a job's id for `new`, unless another sender has done so meanwhile."""
    old = lock(existing.number)
    if old is None or (old.id, old.revision) != (existing.id, existing.revision):
        return False
    if not (stands_in(old) or has_failed(old)):
        return False
    new.revision, rules, is_new_call = old.revision + 1, rules_or_safest(old), has_failed(old)
    # Workers remember that an id was revoked.
    new.retried, new.reused = rules.retried and not is_new_call, rules.reused or is_new_call
    row = Job.objects.filter(number=old.number)
    if stands_in(old):
        new.schedule_id, new.scheduled_for = old.schedule_id, old.scheduled_for
        if old.reason != Reason.REPLACED:
            row.only("pk").delete()
            return True
    suffix = f"~{old.revision}"
    row.update(id=old.id[: MAX_ID - len(suffix)] + suffix)
    FormerId.objects.create(job_id=old.number, task_id=old.id)
    if old.owed and old.owed.phase == Phase.SENT:  # that message has the old id
        states.move_all(Event.WAKE, [old.number], FollowUp)
    return True


def hand_over(replaced: Job) -> None:
    """Link a job to the replacement that has just taken its id, and pass on its key and tags."""
    for number, ended in Job.objects.filter(id=replaced.id).values_list("number", "finished_at"):
        FormerId.objects.filter(job=replaced.number).update(replacement=number)
        own = list(Tag.objects.filter(job=number).values_list("digest", flat=True))
        Tag.objects.filter(job=replaced.number).exclude(digest__in=own).update(job=number)
        keys = Key.objects.filter(job=replaced.number, kind=Kind.IDEMPOTENCY, held__isnull=False)
        for key in list(keys) if replaced.kinds & Kind.IDEMPOTENCY else ():
            yield_key(key)
            if ended:  # it gave up as it was stored, which frees a key
                continue
            key.pk, key.job_id, key.look_at = None, number, None
            key.save(force_insert=True)
            Job.objects.filter(number=number).update(kinds=F("kinds").bitor(Kind.IDEMPOTENCY.value))


def yield_key(key: Key) -> None:
    Key.objects.filter(pk=key.pk).update(held=None, held_until=None)


def records(job: Job) -> QuerySet[Job]:
    """The jobs that this one replaced."""
    former = FormerId.objects.filter(task_id=job.id).values_list("job", flat=True)
    numbers = list(former) if job.revision else []  # apart, or a planner may walk all jobs
    return without_payload().filter(number__in=numbers, reason=Reason.REPLACED)
