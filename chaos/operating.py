"""What an operator does between faults: cancelling jobs, and retrying them in bulk."""

import time
from contextlib import suppress

from celery_reliable import operations
from celery_reliable.models import Job, Phase

from .feature_tasks import doomed, fragile
from .journal import note
from .models import Repair


def cancel_some(until):
    """The latest, whatever its state, and any that is found running before that time."""
    ids = Job.objects.filter(task=doomed.name).values_list("id", flat=True)
    _cancel(ids.order_by("-enqueued_at")[:1])
    while time.monotonic() < until:
        _cancel(ids.filter(phase=Phase.RUNNING))
        time.sleep(min(max(until - time.monotonic(), 0), 0.3))


def _cancel(job_ids):
    for job_id in job_ids:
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
