"""A worker that has no database. It runs plain tasks, and leaves reliable ones to other workers."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from ..broker.message import MARK
from ..broker.publisher import publisher
from ..broker.recording import destination
from ..calls.chords import ACCUMULATE
from ..calls.kinds import is_reliable
from ..conf import settings
from ..enqueue.adoption import as_message
from ..integrations import worker
from ..integrations.protocols import App, Task
from ..integrations.tasks import routing_options

logger = logging.getLogger("celery_reliable")


def require_only_plain_tasks(app: App) -> None:
    """Refuse to consume a queue to which the configuration sends a reliable task."""
    for name, queue in _routes(app):
        if queue in app.amqp.queues.consume_from:
            raise ImproperlyConfigured(
                f"This worker has no database, but its queue {queue!r} gets the reliable task "
                f"{name}. Set DATABASES, or route that task to a queue that this worker does not "
                "consume."
            )


def _routes(app: App) -> Iterator[tuple[str, str]]:
    # On a copy, because routing adds missing queues, and a worker without -Q consumes them all.
    router = app.amqp.Router(app.amqp.Queues(list(app.amqp.queues.values())))
    scheduled = [(e.get("task"), e.get("options") or {}) for e in app.conf.beat_schedule.values()]
    for name, options in (*((name, {}) for name in app.tasks), *scheduled):
        task = app.tasks.get(name)
        if not is_reliable(task) or name == ACCUMULATE:  # it goes where the job that it follows did
            continue
        try:
            route = router.route(routing_options(task) | options, name, (), {}, task)
        except Exception as error:  # a router may need the call's arguments
            logger.warning("Cannot tell which queue gets the reliable task %s: %r", name, error)
            continue
        queue = route.get("queue")
        exchange = route.get("exchange") or (queue and queue.exchange)
        if key := route.get("routing_key"):
            exchange = getattr(exchange, "name", exchange) or ""
            yield name, destination(app, exchange, key, [queue] if queue else [])
        elif queue:
            yield name, queue.name


def turn_away_reliable_calls(consumer: Any) -> None:
    """A caller can name any queue, so such a message may arrive whatever the routes say."""

    def left_to_the_ledger(message: Any) -> bool:
        if MARK not in (message.headers or {}):
            return False
        _leave_to_the_ledger(message)
        message.ack_log_error(logger, consumer.connection_errors)
        return True

    def receive(task: Task, handle: Any, message: Any, body: Any, ack: Any, *rest: Any) -> None:
        acknowledge = partial(ack, logger, consumer.connection_errors)
        if MARK in (message.headers or {}):
            _leave_to_the_ledger(message)
            acknowledge()
        elif is_reliable(task):
            logger.error(
                "This worker has no database, so a call of %s goes back to its queue", task.name
            )
            _send_back_later(consumer, message, acknowledge)
        else:
            handle(message, body, ack, *rest)

    worker.intercept_unknown_tasks(consumer, left_to_the_ledger)
    worker.wrap_strategies(consumer, lambda task, handle: partial(receive, task, handle))


def _leave_to_the_ledger(message: Any) -> None:
    """The job's row stays as it is, so a sweeper finds its message lost and sends another."""
    job_id, task = message.headers.get("id"), message.headers.get("task")
    logger.error("This worker has no database, so job %r of %s will be sent again", job_id, task)


def _send_back_later(consumer: Any, received: Any, acknowledge: Any) -> None:
    """This call has no row, so its message stays unacknowledged until a copy is in the queue.

    A copy, because a quorum queue drops a message that is requeued too often. Later, so that it
    does not spin. If both survive a crash, their task id makes them one job.
    """
    qos, pause = consumer.qos, settings().lease / 2
    copy = as_message(consumer.app, received, received.headers or {})

    def send() -> None:
        if consumer.qos is not qos:  # the connection was lost, and the broker took the message back
            return
        if not any(publisher(consumer.app).publish([copy])):
            acknowledge()
            qos.decrement_eventually()
        else:
            consumer.timer.call_after(pause, send)

    qos.increment_eventually()  # as Celery does for an ETA, so that plain tasks still get in
    consumer.timer.call_after(pause, send)
