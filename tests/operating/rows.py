"""Jobs written straight to the ledger, as a worker would have left them."""

from datetime import UTC, datetime, timedelta

from celery_reliable.models import FollowUp, FormerId, Job, Key, Kind, Phase
from celery_reliable.policy.keys import digest
from celery_reliable.policy.rules import Rules


def ago(**amount):
    return datetime.now(UTC) - timedelta(**amount)


def add_jobs(*ids, owes=None, former_id=None, breaker=None, **columns):
    """`owes` has the columns of a follow-up, and `breaker` is the text of a key."""
    common = {"task": "shop.echo", "queue": "q", "message": b"", "stored_rules": Rules().stored}
    common["kinds"] = Kind.BREAKER if breaker else 0
    Job.objects.bulk_create([Job(id=job_id, **common | columns) for job_id in ids])
    for job in Job.objects.filter(id__in=ids) if owes or former_id or breaker else ():
        if owes:
            FollowUp.objects.create(job=job, queue=job.queue, **owes)
        if former_id:
            FormerId.objects.create(job=job, task_id=former_id)
        if breaker:
            key = {"text": breaker, "digest": digest(breaker), "gate": digest(breaker)}
            position = job.number if job.phase == Phase.HELD else None
            Key.objects.create(job=job, kind=Kind.BREAKER, position=position, **key)


def numbered(prefix, count):
    return [f"{prefix}{number:04}" for number in range(count)]


def ended_as(state, at=None):
    """The columns of a job that was enqueued long ago, and has ended."""
    at = at or ago(seconds=1)
    times = {"enqueued_at": ago(days=9), "finished_at": at, "wake_at": at}
    return {"state": state, "phase": Phase[state.upper()], **times}
