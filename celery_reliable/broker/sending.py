"""From the ledger to the broker."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ..db.connections import is_private
from ..db.naming import ledger_name
from ..integrations.protocols import App
from ..ledger import dispatch, follow_ups, gates, looks
from ..ledger.dispatch import Outgoing
from ..models import Job, Phase, Reason
from .message import FORMAT, MARK, Message, NewerFormat, blank
from .publisher import publisher

logger = logging.getLogger("celery_reliable")


def send_due(app: App, jobs: Collection[str] | Collection[int]) -> None:
    """Publish those of these jobs, by id or by number, that are due."""
    if jobs and publisher(app).usable:
        publish(app, dispatch.take(jobs))


def after_end(app: App, numbers: Collection[int], marks_left: int | None = None) -> bool:
    """Returns whether any job was waiting for these."""
    send_woken(app, woken := looks.after_end(numbers, marks_left))
    return bool(woken)


def send_woken(app: App, numbers: Sequence[int]) -> None:
    if numbers and publisher(app).usable:
        publish(app, dispatch.take_woken(numbers))


def after_change(app: App, *jobs: Job) -> None:
    """Do at once what a committed change calls for. The sweeper would, a little later."""
    send_due(app, [j.number for j in jobs if j.phase == Phase.WAITING and j.wake_at <= j.now])
    ended = {job.number: job.owed for job in jobs if job.phase >= Phase.SUCCEEDED}
    if keyed := [
        j.number for j in jobs if j.kinds and (j.number in ended or gates.is_shared(j.kinds))
    ]:
        after_end(app, keyed)
    owing = [number for number, owed in ended.items() if owed and owed.phase == Phase.WAITING]
    if owing and publisher(app).usable:
        publish(app, dispatch.take_follow_ups(owing)[1])


def publish(app: App, jobs: Sequence[Outgoing], built: Sequence[Message] | None = None) -> None:
    """Publish jobs that are marked as sent, and tell the ledger of any that did not go."""
    if built is None:
        readable = [(job, message) for job in jobs if (message := load(app, job))]
        jobs, built = [job for job, _ in readable], [message for _, message in readable]
    if not jobs:
        return
    for job, message in zip(jobs, built, strict=True):
        if not job.plain:
            message.headers[MARK] = mark(job)
    unsent, failed = publisher(app).publish(built, patient=is_private())
    if unsent:
        dispatch.unsent([jobs[index] for index in unsent])
    for index, error in failed.items():
        logger.warning("The broker did not take job %r: %r", jobs[index].id, error)
        _put_off(jobs[index], Reason.UNDELIVERABLE, f"the broker did not take it: {error!r}")
    left = {*unsent, *failed}
    if plain := [job for index, job in enumerate(jobs) if job.plain and index not in left]:
        dispatch.forwarded(plain)


def _put_off(job: Outgoing, reason: Reason, error: str) -> None:
    if job.follow_up:
        follow_ups.refused(job.number, error)
    else:
        dispatch.postpone(job.id, reason, error)


def mark(job: Outgoing) -> dict[str, Any]:
    """What a worker needs to know of a job before it has claimed it."""
    found: dict[str, Any] = {"format": FORMAT, "queue": job.queue, "revision": job.revision}
    found["ledger"] = ledger_name()
    if job.kinds:
        found["kinds"] = job.kinds
    if job.may_be_claimed_ahead and not job.follow_up:
        found["ahead"] = True
    if job.sends > 1 and not job.follow_up:
        found["sends"] = job.sends
    if job.offers:
        found["offers"] = job.offers
    if job.sent_at:
        found["sent_at"] = job.sent_at.isoformat()
    if job.follow_up:
        found["follow_up"] = True
    if job.retried:
        found["retried"] = True
    if job.reused:
        found["reused"] = True
    return found


def load(app: App, job: Outgoing) -> Message | None:
    """The message to publish. None if the ledger has been told that there is none."""
    if job.follow_up and job.refused:  # its own route may be the very reason that the job ended
        return blank(job.id, job.task, app.conf.task_default_queue)
    try:
        message = Message.load(job.message)
    except NewerFormat as error:
        _put_off(job, Reason.UNKNOWN_TASK, str(error))
        return None
    except ValueError as error:
        if job.follow_up:
            return blank(job.id, job.task, job.queue)
        dispatch.corrupt(job.id, str(error))
        return None
    if job.follow_up:
        route: dict[str, Any] = {"exchange": message.exchange, "routing_key": message.routing_key}
        route |= {"declare": message.declare, "properties": message.properties}
        return replace(blank(job.id, job.task, job.queue), **route)
    return message
