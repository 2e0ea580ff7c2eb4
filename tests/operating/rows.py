"""Jobs written straight to the ledger, as a worker would have left them."""

from datetime import UTC, datetime, timedelta
from secrets import token_hex

from celery_reliable.models import Attempt, FollowUp, FormerId, Job, Key, Kind, Phase, Process
from celery_reliable.policy.errors import kind_of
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


def add_failures(task, error, count, at, job=None, place="", outcome="failed"):
    """Of the job with this id, or of none."""
    number = Job.objects.get(id=job).number if job else 0
    attempt = {"task": task, "number": 1, "outcome": outcome, "error": error, "finished_at": at}
    attempt |= {"error_class": kind_of(outcome, error, "")[0], "place": place}
    Attempt.objects.bulk_create([Attempt(job_id=number, **attempt) for _ in range(count)])


def add_worker(name, *queues, seen=None, holding=(), **about):
    about = {"role": "worker", "queues": queues, "slots": 2, "version": "9.9"} | about
    times = {"seen_at": seen or ago(hours=-1), "started_at": ago(days=1)}
    return Process.objects.create(
        id=token_hex(16), kind="sweeper", name=name, holding=holding, about=about, **times
    )


def running_on(worker):
    """The columns of a job that has a lease."""
    times = {"started_at": ago(minutes=2), "wake_at": ago(hours=-1)}
    return {"state": "running", "phase": Phase.RUNNING, "token": "t", "worker": worker, **times}
