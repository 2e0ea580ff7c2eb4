"""A message for a reliable task that has no job gets one on arrival."""

from contextlib import suppress
from typing import Any

from kombu import serialization

from ..broker.message import ETA, Message
from ..broker.recording import destination
from ..ledger import enqueue as ledger
from ..ledger.enqueue import NewJob
from ..policy.ids import first_revision
from . import calls
from .canvas import ahead_of
from .rivals import as_follower, settled

_PROPERTIES = ("priority", "reply_to", "correlation_id", "delivery_mode")


def to_job(
    task: Any, received: Any, headers: dict[str, Any], payload: Any, *, reencode: bool
) -> NewJob:
    app = task.app
    args, kwargs, canvas = payload
    canvas = dict(canvas or {})
    for kind in ("callbacks", "errbacks"):
        if canvas.get(kind):
            canvas[kind], reencode = [calls.frozen(app, link) for link in canvas[kind]], True
    content_type, encoding, body = received.content_type, received.content_encoding, received.body
    if reencode:
        serializer = serialization.registry.type_to_name[content_type]
        content_type, encoding, body = serialization.dumps((args, kwargs, canvas), serializer)
    body = body.encode(encoding) if isinstance(body, str) else bytes(body)
    headers = {k: v for k, v in headers.items() if k != "compression" and "-death" not in k}
    eta = headers[ETA] = headers.pop("eta", None)
    properties = {
        name: received.properties[name] for name in _PROPERTIES if received.properties.get(name)
    }
    queue = queue_of(app, received)
    message = Message(body, content_type, encoding, headers, properties, "", queue, [queue])
    job = calls.new_job(task, message, queue, in_canvas=any(canvas.values()))
    job.revision = first_revision()
    job.due = calls.moment(app, eta) if eta else None
    job.expires = calls.moment(app, headers["expires"]) if headers.get("expires") else None
    with suppress(Exception):  # there is no caller to tell: wrong arguments fail in the body
        calls.set_keys(job, task, args, kwargs)
    job.sent = job.unconditional and not reencode
    return job


def queue_of(app: Any, received: Any) -> str:
    info = received.delivery_info
    queue = destination(app, info.get("exchange") or "", info.get("routing_key") or "", [])
    consumed = app.amqp.queues.consume_from
    return queue if queue in app.amqp.queues or not consumed else str(next(iter(consumed)))


def adopt(job: NewJob, payload: Any) -> NewJob | None:
    """Store the job. Returns what was stored, or None if this message had a job already."""
    with settled(job, ledger.add(job), ahead_of(payload[2] or {})) as rival:
        if rival is None:
            return job
        if rival.pk == job.id:
            return None
        follower = as_follower(job, rival.duplicate_of or rival.pk)  # its sender may be waiting
        return None if ledger.add(follower) else follower
