"""Whether a call that has a job's id is that job's own call again, or another."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..broker.message import HEIR, MEMBER, Message, NewerFormat
from ..calls.canvas import heir_mark, place_of, step_ids
from ..calls.chords import counted_in, waiting_for
from ..integrations.protocols import App
from ..ledger import chords, replacements
from ..ledger.rows import rules_or_safest
from ..models import Job, Reason
from ..policy.keys import digest
from .calls import Call


def is_heir(call: Call, existing: Job) -> bool:
    """Whether the call is what the existing job stands in for, and not some call sent twice."""
    headers = call.message.headers
    if existing.reason != Reason.REPLACED:
        return True
    if HEIR in headers:
        return heir_mark(existing.id, existing.revision) in headers[HEIR]
    # A plain heir that replaces itself on a worker without this package passes no mark on.
    return _replacements_before(headers) > _replacements_before(
        Message.load(existing.message).headers
    )


def _replacements_before(headers: dict[str, Any]) -> int:
    return int(headers.get("replaced_task_nesting") or 0)


def is_further_retry(call: Call, existing: Job) -> bool:
    """A plain task sends all of its retries under its one id, which nobody chose."""
    job = call.job
    return (
        job.rules.is_retry
        and job.task == existing.task
        and job.arguments_digest != rules_or_safest(existing).arguments
    )


def was_sent_before(call: Call, existing: Job) -> bool:
    """Whether this is the very call that made the existing job, sent again after a crash."""
    if not call.unattended:
        return False
    if call.redelivered or existing.schedule_id:
        return True
    parent = call.message.headers.get("parent_id")
    return bool(parent) and any(m.headers.get("parent_id") == parent for m in _messages(existing))


def was_in_group(job: Job) -> bool:
    return any(message.headers.get("group") for message in _messages(job))


def content(message: Message) -> str:
    sender = (str(message.headers.get(name)) for name in ("parent_id", "group_index", "retries"))
    return digest(hashlib.sha256(message.body).hexdigest(), *sender)


def waiting_canvas(app: App, call: Call, existing: Job) -> str | None:
    """Names the canvas that waits on a dropped call, unless the existing job notifies it."""
    canvas = call.canvas
    place = place_of(call.message.headers, canvas)
    if place is None:
        return None
    if place not in list(_places(app, existing)):
        return place
    if was_sent_before(call, existing):
        return None
    reasons = _failures_ahead(app, canvas) + _uncounted(call, canvas, existing)
    return digest(place, *reasons) if reasons else None


def _uncounted(call: Call, canvas: dict[str, Any], existing: Job) -> list[str]:
    """A chord that is started again may wait for what has already been."""
    member_id = call.message.headers.get(MEMBER, call.job.id)
    waiting = waiting_for(member_id, canvas.get("chord"), canvas.get("chain"))
    ids = [existing.id, *step_ids(canvas.get("chain"))]
    # In this order, because a job is counted before it is settled.
    if not waiting or Job.objects.unsettled().filter(id__in=ids).exists():
        return []
    if Job.objects.filter(id__in=ids, reason=Reason.REPLACED).exists():  # its heir is to come
        return []
    return [str(pk) for each, ids in waiting for pk in chords.awaiting(counted_in(each) or "", ids)]


def _failures_ahead(app: App, canvas: dict[str, Any]) -> list[str]:
    """A canvas with chosen ids that has failed is run again from there."""
    ahead = Job.objects.filter(id__in=step_ids([canvas.get("chord"), canvas.get("chain")]))
    failures = [
        str(job.finished_at)
        for job in ahead.only("state", "finished_at")
        if replacements.has_failed(job)
    ]
    for callback in step_ids(canvas.get("chord"))[:1]:  # if a member failed, it never became a job
        with suppress(Exception):  # the backend may be down, or disabled
            meta = app.backend.get_task_meta(callback)
            failures += [str(meta["date_done"])] if meta["status"] == "FAILURE" else []
    return sorted(failures)


def _places(app: App, job: Job) -> Iterator[str | None]:
    """Of the job, and of those that it replaced."""
    for row in (job, *replacements.records(job)):
        if (rules := rules_or_safest(row)).secrets or rules.place:
            yield rules.place
        else:
            with suppress(ValueError, NewerFormat):
                message = Message.load(row.message)
                yield place_of(message.headers, message.canvas(app.conf.accept_content))


def _messages(job: Job) -> list[Message]:
    """Of the job, and of those that it replaced."""
    found = []
    for row in (job, *replacements.records(job)):
        with suppress(ValueError, NewerFormat):
            found.append(Message.load(row.message))
    return found
