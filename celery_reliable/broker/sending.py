"""From the ledger to the broker."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ..db.connections import is_private
from ..ledger import due, lines
from ..ledger.dispatch import Outgoing
from ..models import Job, Phase, Reason
from .message import FORMAT, MARK, Message, NewerFormat, blank
from .publisher import publisher

logger = logging.getLogger("celery_reliable")


def send_due(app: Any, ids: Collection[str] | None = None) -> int:
    """Publish a batch of due jobs, or those of `ids` that are due. Returns how many were due."""
    if not publisher(app).usable:
        return 0
    taken = due.take(ids)
    publish(app, taken.outgoing)
    promoted = [lines.advance(line, arrivals) for line, arrivals in taken.arrivals.items()]
    if any(promoted):
        publish(app, due.take([job_id for job_id in promoted if job_id]).outgoing)
    return taken.count


def pass_turn(app: Any, line: str) -> None:
    if promoted := lines.advance(line):
        send_due(app, [promoted])


def after_change(app: Any, job: Job | None) -> None:
    """Do at once what a committed change calls for. The sweeper would, a little later."""
    if job and job.turn_over:
        pass_turn(app, job.turn_over)
    if job and job.phase == Phase.WAITING and job.wake_at <= job.now:
        send_due(app, [job.pk])


def publish(app: Any, jobs: Sequence[Outgoing], built: Sequence[Message] | None = None) -> None:
    """Publish jobs that are marked as sent, and tell the ledger of any that did not go."""
    if built is None:
        readable = [(job, message) for job in jobs if (message := load(app, job))]
        jobs, built = [job for job, _ in readable], [message for _, message in readable]
    if not jobs:
        return
    for job, message in zip(jobs, built, strict=True):
        if not job.plain:
            message.headers[MARK] = mark(job)
    offered, failed = publisher(app).publish(built, patient=is_private())
    if offered < len(jobs):
        due.unsent([job.id for job in jobs[offered:]])
    for index, error in failed.items():
        logger.warning("The broker did not take job %r: %r", jobs[index].id, error)
        due.postpone(jobs[index].id, Reason.UNDELIVERABLE, f"{due.NOT_TAKEN}: {error!r}")
    if plain := [job for i, job in enumerate(jobs[:offered]) if job.plain and i not in failed]:
        due.forwarded(plain)


def mark(job: Outgoing) -> dict[str, Any]:
    """What a worker needs to know of a job before it has claimed it."""
    found: dict[str, Any] = {"format": FORMAT, "queue": job.queue, "revision": job.revision}
    if job.sent_at:
        found["sent_at"] = job.sent_at.isoformat()
    if job.follow_up:
        found["follow_up"] = True
    if job.retried:
        found["retried"] = True
    return found


def load(app: Any, job: Outgoing) -> Message | None:
    """The message to publish. None if the ledger has been told that there is none."""
    if job.follow_up and job.refused:  # its own route may be the very reason that the job ended
        return blank(job.id, job.task, app.conf.task_default_queue)
    try:
        message = Message.load(job.message)
    except NewerFormat as error:
        due.postpone(job.id, Reason.UNKNOWN_TASK, str(error))
        return None
    except ValueError as error:
        if job.follow_up:
            return blank(job.id, job.task, job.queue)
        due.corrupt(job.id, str(error))
        return None
    if job.follow_up:
        route: dict[str, Any] = {"exchange": message.exchange, "routing_key": message.routing_key}
        route |= {"declare": message.declare, "properties": message.properties}
        return replace(blank(job.id, job.task, job.queue), **route)
    return message
