"""What a worker does with a message before the pool sees it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from celery.exceptions import InvalidTaskError
from celery.worker import state
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils.imports import symbol_by_name

from ..broker.message import FORMAT, MARK
from ..calls.kinds import is_reliable
from ..enqueue import adoption
from ..integrations import pools, worker
from ..integrations.messages import set_payload
from ..integrations.protocols import App, Task
from ..integrations.redis import acknowledge_jobs_in_memory, fetch_jobs_in_bulk
from .intake import Arrival, mark_of
from .request import ReliableRequest

logger = logging.getLogger("celery_reliable")

Handler = Callable[[Any, Any, Any, Any, Any], Any]

#: A flush of the broker sends every job twice, and counting each of those would slow the drain.
_SUSPECT_AFTER = 3


def strategy(task: Task, app: App, consumer: Any, **options: Any) -> Handler:
    """Celery's strategy for a reliable task."""
    if (runtime := consumer.controller.reliable) is None:  # `without_database` gets its messages
        return lambda *_: None
    theirs = symbol_by_name(cast(Any, type(task)).Request)
    bases = (ReliableRequest,) if issubclass(ReliableRequest, theirs) else (ReliableRequest, theirs)
    task.Request = type("Request", bases, {"runtime": runtime})

    def queued(request: ReliableRequest) -> None:
        runtime.client.queue(request, partial(consumer.on_task_request, request))

    handle = pools.strategy_with(task, app, consumer, queued, runtime.hand_to_pool, **options)

    def proceed(message: Any, body: Any, ack: Any, *rest: Any) -> None:
        try:
            handle(message, body, ack, *rest)
        except (ContentDisallowed, DecodeError, InvalidTaskError) as error:
            runtime.intake.postpone(message, f"a worker could not read its message: {error!r}")
            ack(logger, consumer.connection_errors)

    def receive(message: Any, body: Any, ack: Any, *rest: Any) -> None:
        is_repeat = bool(message.delivery_info.get("redelivered")) and body is None
        if mark := mark_of(message):
            runtime.sweeper.lost.saw(mark.get("queue", ""), message, mark)
            if mark["format"] > FORMAT:
                why = f"its message has format {mark['format']}, which needs an upgrade"
                runtime.intake.postpone(message, why)
                ack(logger, consumer.connection_errors)
                return
            if mark.get("follow_up"):
                set_payload(message, ([], {}, {}))
            is_repeat = is_repeat or mark.get("sends", 1) >= _SUSPECT_AFTER
            if mark.get("follow_up") or not is_repeat:
                proceed(message, body, ack, *rest)
                return
        else:
            runtime.sweeper.lost.saw(adoption.queue_of(app, message), message)
        go_on = partial(proceed, message, body, ack, *rest)
        acknowledge = partial(ack, logger, consumer.connection_errors)
        runtime.intake.add(Arrival(task, message, body, go_on, acknowledge, is_repeat))

    return receive


def intercept(runtime: Any, consumer: Any) -> None:
    """Keep Celery from failing, or running unclaimed, a job whose task it does not know as ours."""

    def postponed(message: Any) -> bool:
        if mark_of(message) is None:
            return False
        why = "no worker that received it knows its task as a reliable one"
        runtime.intake.postpone(message, why)
        message.ack_log_error(logger, consumer.connection_errors)
        return True

    def guarded(handle: Handler, message: Any, body: Any, *rest: Any) -> None:
        if not postponed(message):
            runtime.sweeper.lost.saw(message.delivery_info.get("routing_key"), message)
            handle(message, body, *rest)

    def connected() -> None:
        if consumer.connection and consumer.connection.transport.driver_type == "redis":
            channel = consumer.connection.default_channel
            acknowledge_jobs_in_memory(channel, MARK)
            if not consumer.app.conf.get("worker_disable_prefetch"):
                fetch_jobs_in_bulk(channel, MARK, runtime.holdings.in_hand)

    def connection_lost() -> None:
        runtime.holdings.clear_queue()  # Celery forgets them
        for request in list(state.active_requests):
            if isinstance(request, ReliableRequest):
                request.acknowledged = True  # or Celery may kill it, expecting a redelivery

    worker.intercept_unknown_tasks(consumer, postponed)
    worker.after_strategies_update(consumer, connected)
    worker.wrap_strategies(
        consumer, lambda task, handle: handle if is_reliable(task) else partial(guarded, handle)
    )
    worker.before_connection_loss_is_handled(consumer, connection_lost)
