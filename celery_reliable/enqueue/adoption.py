"""A message for a reliable task that has no job gets one on arrival."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..broker.message import ETA, Message, blank, round_trip
from ..broker.recording import destination
from ..calls import redaction, secrets
from ..calls.canvas import derived_id
from ..db.base import BRIEF_LOCK_WAIT
from ..db.connections import UNAVAILABLE, is_private
from ..db.retries import retry_while_down
from ..db.statements import require_room
from ..db.transactions import limit_lock_wait, transaction
from ..integrations.protocols import App, Task
from ..ledger.new_job import NewJob
from ..models.base import MAX_ID
from ..policy.ids import first_revision
from ..policy.nesting import require_shallow
from ..policy.text import Failure
from . import bad_calls, calls, conflicts, repeats
from .calls import Call

_PROPERTIES = ("priority", "reply_to", "correlation_id", "delivery_mode")


def adopt(
    task: Task, received: Any, headers: dict[str, Any], payload: Any, *, reencode: bool
) -> NewJob | None:
    """Store the message's job. Returns it, if this very message may go on to run it."""
    with redaction.hiding(lambda: secrets.of_payload(task.app, headers, payload)):
        return _adopt(task, received, headers, payload, reencode)


def _adopt(
    task: Task, received: Any, headers: dict[str, Any], payload: Any, reencode: bool
) -> NewJob | None:
    message = as_message(task.app, received, headers)
    message.headers[ETA] = message.headers.pop("eta", None)
    try:
        require_shallow(task.name, *payload[:2])
        call = _call(task, message.with_payload(*payload) if reencode else message, payload)
        _read_options(task, call, payload)
        call.job.sent = call.job.may_go_at_once and not reencode
    except UNAVAILABLE:
        raise
    except Exception as error:  # it must not run without its job or its keys
        whole = [] if reencode else [partial(_call, task, message, payload)]
        bare = [partial(_bare_call, task, message, kept) for kept in (payload, None)]
        call = bad_calls.first_that_works([*whole, *bare], error)
    return _store(task.app, call, received)


def refuse(task: Task, received: Any, failure: Failure) -> None:
    """Store a job that has given up, for a message whose body must not be read."""
    call = _bare_call(task, as_message(task.app, received, received.headers), None)
    call.failure = failure
    _store(task.app, call, received)


def _store(app: App, call: Call, received: Any) -> NewJob | None:
    """Raises soon if the database is away, or an open transaction has the call's key."""

    def store() -> None:
        with transaction():
            if is_private():
                limit_lock_wait(BRIEF_LOCK_WAIT)
            conflicts.settle(app, call, conflicts.add(call))

    call.redelivered = bool(received.delivery_info.get("redelivered"))
    retry_while_down(store, patience=0)
    if call.hides_failure:
        conflicts.forget_failure(app, call)
    return call.job if call.job.sent else None


def as_message(app: App, received: Any, headers: dict[str, Any]) -> Message:
    """What would send a received call to its queue again. kombu has decompressed its body."""
    content_type, encoding, body = received.content_type, received.content_encoding, received.body
    body = body.encode(encoding) if isinstance(body, str) else bytes(body)
    headers = {k: v for k, v in headers.items() if k != "compression" and "-death" not in k}
    properties = {
        name: received.properties[name] for name in _PROPERTIES if received.properties.get(name)
    }
    queue = queue_of(app, received)
    return Message(body, content_type, encoding, headers, properties, "", queue, [queue])


def _call(task: Task, message: Message, payload: Any) -> Call:
    canvas = payload[2] or {}
    in_canvas = any(canvas.values())
    job = calls.new_job(task.app, task, message, payload, message.routing_key, in_canvas=in_canvas)
    retry_while_down(lambda: require_room(job.message), patience=0)
    job.revision = first_revision()
    return Call(job, message, None, [], in_canvas, chose_id=True, unattended=True)


def _read_options(task: Task, call: Call, payload: Any) -> None:
    job, headers = call.job, call.message.headers
    job.due = headers[ETA] and calls.moment(task.app, headers[ETA], "its eta")
    job.expires = headers.get("expires") and calls.moment(task.app, headers["expires"], "expires")
    if task.reliable.has_keys:  # else wrong arguments fail in the body, where a deploy can help
        calls.set_keys(job, task, call.message, *payload[:2])
    if headers.get("retries"):
        job.rules = replace(job.rules, is_retry=True)
        job.arguments_digest = repeats.content(call.message)


def _bare_call(task: Task, message: Message, payload: Any) -> Call:
    """The call without what made it unstorable, under an id that follows from its own."""
    given = message.headers.get("id")
    job_id = str(given) if calls.is_usable(given, MAX_ID) else derived_id(repr(given))
    bare = blank(job_id, task.name, message.routing_key)
    unmaskable = () if payload else secrets.REPRS
    for name in message.headers.keys() - {"id", "task", "expires", ETA, *unmaskable}:
        with suppress(ValueError):  # the others have its tenant, and its place in a chord
            bare.headers[name] = round_trip(message.headers[name], "json")
    if payload:
        bare = replace(bare, content_type=message.content_type).with_payload(*payload)
    return _call(task, bare, payload or ((), {}, {}))


def queue_of(app: App, received: Any) -> str:
    info = received.delivery_info
    queue = destination(app, info.get("exchange") or "", info.get("routing_key") or "", [])
    consumed = app.amqp.queues.consume_from
    return queue if queue in app.amqp.queues or not consumed else str(next(iter(consumed)))
