"""Jobs written straight to the ledger, as a worker would have left them."""

from datetime import UTC, datetime, timedelta

from celery_reliable.models import Job, Phase
from celery_reliable.policy.rules import Rules


def ago(**amount):
    return datetime.now(UTC) - timedelta(**amount)


def add_jobs(*ids, **columns):
    common = {"task": "shop.echo", "queue": "q", "message": b"", "policy": Rules().stored}
    Job.objects.bulk_create([Job(id=job_id, **common | columns) for job_id in ids])


def numbered(prefix, count):
    return [f"{prefix}{number:04}" for number in range(count)]


def ended_as(state, at=None):
    """The columns of a job that was enqueued long ago, and has ended."""
    at = at or ago(seconds=1)
    times = {"enqueued_at": ago(days=9), "finished_at": at, "wake_at": at}
    return {"state": state, "phase": Phase[state.upper()], **times}
