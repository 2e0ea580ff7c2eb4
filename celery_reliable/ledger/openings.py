"""Counting the workers that a message has killed before any of them could claim its job."""

from django.db.models import F

from ..db.transactions import transaction
from ..models import Job, Opening, Reason
from ..policy.keys import digest
from ..policy.text import Failure
from . import endings
from .rows import lock
from .states import PENDING

#: A message is not read again once it has ended so many workers that counted.
MOST = 2


def begin(task_id: str) -> bool:
    """Before a worker reads a message that has come before. False if it must not."""
    row = Opening.objects.filter(pk=digest(task_id))
    with transaction():
        Opening.objects.bulk_create([Opening(digest(task_id))], ignore_conflicts=True)
        return bool(row.filter(count__lt=MOST).update(count=F("count") + 1))


def end(task_id: str) -> None:
    """It has been read, or its job has given up."""
    Opening.objects.filter(pk=digest(task_id)).delete()


def give_up(job_id: str, revision: int, failure: Failure) -> Job | None:
    """No worker can bring this message as far as a claim."""
    with transaction():
        job = lock(job_id)
        if job is None or job.revision != revision or job.phase not in PENDING:
            return None
        return endings.give_up(job, Reason.UNREADABLE, failure)
