"""Lets Celery build a message as it always does, and keeps it instead of sending it.

Routing, serializers and the publish signals thus run in the caller's context, which is where
tracing libraries expect them.
"""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kombu import Queue, compression
from kombu.entity import maybe_delivery_mode

from ..integrations.backends import skip_subscription
from ..integrations.protocols import App
from .message import MARK, Message, encode

# The ledger sees to expiry, and the publisher to retries and timeouts.
_NOT_STORED = ("expiration", "retry", "retry_policy", "timeout", "confirm_timeout", "immediate")


class Recorder:
    """Takes the place of the producer in ``apply_async`` and ``send_task``."""

    #: None if Celery published nothing, as when a test has patched it.
    message: Message | None = None
    queue: str
    #: The message's arguments, keyword arguments and canvas, before they were serialised.
    payload: Any
    closed = False

    def __init__(self, app: App) -> None:
        self.app = app
        self.connection = self
        #: Celery's task-sent event, as arguments for a real producer.
        self.events: list[tuple[Any, dict[str, Any]]] = []
        skip_subscription(app.backend, Recorder)

    def _reraise_as_library_errors(self) -> AbstractContextManager[None]:
        return nullcontext()

    def publish(self, body: Any, **options: Any) -> None:
        if self.closed:
            raise RuntimeError(
                "An override of apply_async put off a reliable task's call, which is then not "
                "stored. List that class before ReliableTask among the task's bases."
            )
        if self.message:
            self.events.append((body, options))
            return
        headers = options.pop("headers")
        if "task" not in headers:
            raise ValueError("reliable tasks need task_protocol = 2, which is Celery's default")
        headers.pop(MARK, None)
        content_type, encoding, data = encode(body, options.pop("serializer"))
        if method := options.pop("compression"):
            data, headers["compression"] = compression.compress(data, method)
        exchange = options.pop("exchange") or ""
        exchange = getattr(exchange, "name", exchange)
        routing_key = options.pop("routing_key") or ""
        queues = [entity for entity in options.pop("declare") or () if isinstance(entity, Queue)]
        options["delivery_mode"] = maybe_delivery_mode(options["delivery_mode"])
        properties = {k: v for k, v in options.items() if v is not None and k not in _NOT_STORED}
        declare = [self._definition(queue) for queue in queues]
        self.message = Message(
            data, content_type, encoding, headers, properties, exchange, routing_key, declare
        )
        self.payload = body
        self.queue = destination(self.app, exchange, routing_key, queues)

    def _definition(self, queue: Queue) -> Any:
        if self.app.amqp.queues.get(queue.name) is queue:
            return queue.name
        exchange = queue.exchange
        return {
            "name": queue.name,
            "routing_key": queue.routing_key,
            "durable": queue.durable,
            "auto_delete": queue.auto_delete,
            "queue_arguments": queue.queue_arguments,
            "max_priority": queue.max_priority,
            "exchange": exchange and {"name": exchange.name, "type": exchange.type},
        }


def destination(app: App, exchange: str, routing_key: str, declared: list[Queue]) -> str:
    """The queue in which a message lands, as far as the app's bindings tell."""
    if not exchange:
        return routing_key
    for queue in (*declared, *app.amqp.queues.values()):
        for binding in queue.bindings or (queue,):
            bound = binding.exchange
            if (
                bound
                and bound.name == exchange
                and _matches(bound.type, binding.routing_key, routing_key)
            ):
                return str(queue.name)
    return str(declared[0].name) if declared else routing_key


def _matches(kind: str, pattern: str | None, routing_key: str) -> bool:
    if kind != "topic":
        return kind == "fanout" or pattern == routing_key
    wild = {"*": r"\.[^.]+", "#": r"(\.[^.]+)*"}
    words = (wild.get(word, re.escape(f".{word}")) for word in (pattern or "").split("."))
    return bool(re.fullmatch("".join(words), f".{routing_key}"))
