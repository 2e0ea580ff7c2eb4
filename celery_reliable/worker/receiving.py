"""What a worker does with a message before the pool sees it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from celery.exceptions import InvalidTaskError
from celery.worker import strategy as celery_strategy
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils.imports import symbol_by_name

from ..broker import sending
from ..broker.message import FORMAT, MARK
from ..calls.kinds import is_reliable
from ..db.connections import UNAVAILABLE
from ..enqueue import adoption
from ..integrations import worker
from ..integrations.messages import set_payload
from ..integrations.protocols import App, Task
from ..integrations.redis import acknowledge_jobs_in_memory
from ..ledger.dispatch import Outgoing
from .request import ReliableRequest

logger = logging.getLogger("celery_reliable")

Handler = Callable[[Any, Any, Any, Any, Any], Any]


def mark_of(message: Any) -> dict[str, Any] | None:
    mark = (message.headers or {}).get(MARK)
    return mark if isinstance(mark, dict) and "format" in mark else None


def strategy(task: Task, app: App, consumer: Any, **options: Any) -> Handler:
    """Celery's strategy for a reliable task."""
    runtime = consumer.controller.reliable
    theirs = symbol_by_name(cast(Any, type(task)).Request)
    bases = (ReliableRequest,) if issubclass(ReliableRequest, theirs) else (ReliableRequest, theirs)
    task.Request = type("Request", bases, {"runtime": runtime})
    handle = celery_strategy.default(task, app, consumer, **options)

    def receive(message: Any, body: Any, ack: Any, reject: Any, callbacks: Any) -> None:
        acknowledge = partial(ack, logger, consumer.connection_errors)
        mark = mark_of(message)
        if mark is None:
            runtime.sweeper.lost.saw(adoption.queue_of(app, message), message)
            try:
                run_now = _adopt(runtime, task, message, body)
            except (ContentDisallowed, DecodeError):
                raise  # for Celery to report
            except Exception as error:  # it stays unacknowledged, and so safe, until it is stored
                wait = 1 if isinstance(error, UNAVAILABLE) else 30
                if wait > 1:
                    logger.exception("A message for %s cannot be stored yet", task.name)
                consumer.timer.call_after(wait, receive, (message, body, ack, reject, callbacks))
                return
            if run_now:
                handle(message, body, ack, reject, callbacks)
            else:
                acknowledge()
            return
        runtime.sweeper.lost.saw(mark.get("queue", ""), message, mark)
        if mark["format"] > FORMAT:
            runtime.postpone(
                message, f"its message has format {mark['format']}, which needs an upgrade"
            )
            acknowledge()
            return
        if mark.get("follow_up"):
            set_payload(message, ([], {}, {}))
        try:
            handle(message, body, ack, reject, callbacks)
        except (ContentDisallowed, DecodeError, InvalidTaskError) as error:
            runtime.postpone(message, f"a worker could not read its message: {error!r}")
            acknowledge()

    return receive


def _adopt(runtime: Any, task: Task, message: Any, body: Any) -> bool:
    """Give a message a job. Returns whether this very message should go on to the pool."""
    old_protocol = body is not None or "args" in message.payload
    if old_protocol:
        payload, headers, *_ = celery_strategy.hybrid_to_proto2(message, body or message.payload)
    else:
        payload, headers = message.payload, message.headers
    if job := adoption.adopt(task, message, headers, payload, reencode=old_protocol):
        message.headers[MARK] = sending.mark(Outgoing.first(job))
        return True
    runtime.sweeper.wake()
    return False


def intercept(runtime: Any, consumer: Any) -> None:
    """Keep Celery from failing, or running unclaimed, a job whose task it does not know as ours."""

    def postponed(message: Any) -> bool:
        if mark_of(message) is None:
            return False
        runtime.postpone(message, "no worker that received it knows its task as a reliable one")
        message.ack_log_error(logger, consumer.connection_errors)
        return True

    def guarded(handle: Handler, message: Any, body: Any, *rest: Any) -> None:
        if not postponed(message):
            runtime.sweeper.lost.saw(message.delivery_info.get("routing_key"), message)
            handle(message, body, *rest)

    def connected() -> None:
        if consumer.connection and consumer.connection.transport.driver_type == "redis":
            acknowledge_jobs_in_memory(consumer.connection.default_channel, MARK)

    def connection_lost() -> None:
        for request in runtime.holdings.started():
            request.acknowledged = True  # or Celery may kill it, expecting a redelivery

    worker.intercept_unknown_tasks(consumer, postponed)
    worker.after_strategies_update(consumer, connected)
    worker.wrap_strategies(
        consumer, lambda task, handle: handle if is_reliable(task) else partial(guarded, handle)
    )
    worker.before_connection_loss_is_handled(consumer, connection_lost)
