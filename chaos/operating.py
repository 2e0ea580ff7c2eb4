"""What an operator does between faults: cancelling jobs, and retrying them in bulk."""

from contextlib import suppress

from celery_reliable import operations
from celery_reliable.models import Job, Phase

from .journal import note
from .models import Repair
from .new_tasks import doomed, fragile


def cancel_some():
    """Whether they wait, run or have just ended."""
    latest = Job.objects.filter(task=doomed.name).order_by("-enqueued_at")
    for job_id in latest.values_list("id", flat=True)[:2]:
        with suppress(operations.Refused):
            operations.cancel(job_id, by="chaos")
            note("cancel", job_id)


def retry_in_bulk():
    """Returns how many had given up. One that is refused, as its hook is owed, is found again."""
    failed = Job.objects.filter(task=fragile.name, phase=Phase.GAVE_UP)
    ids = list(failed.values_list("id", flat=True))
    if ids:
        Repair.objects.bulk_create((Repair(job_id=each) for each in ids), ignore_conflicts=True)
        summary = operations.for_each(operations.retry, failed.filter(id__in=ids), by="chaos")
        note("retried", summary.done)
    return len(ids)
