"""One of our own connections to the broker."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from amqp.exceptions import ChannelError
from kombu import Exchange, Producer, Queue
from redis.exceptions import NoPermissionError

from ..integrations import redis
from ..integrations.messages import queue_size
from ..integrations.protocols import App
from .confirms import Confirms
from .message import Message

#: The name of no queue, so that what is published to it goes nowhere.
_NOWHERE = "celery_reliable.probe"
#: Not empty, because under an alarm RabbitMQ lets such a message through.
_PROBE = Message(b".", "application/data", "binary", {}, {}, "", _NOWHERE, [])


class Link:
    def __init__(self, app: App, connection: Any, timeout: float) -> None:
        self.app, self.connection, self.timeout = app, connection, timeout
        self.kind = connection.transport.driver_type
        self.channel = connection.default_channel
        self._producer = Producer(self.channel, auto_declare=False)
        if self.kind == "redis":
            self.client = self.target = redis.create_client(self.channel)
            redis.send_through(self.channel, lambda: self.target)
        self.confirms = Confirms(self.channel, timeout) if self.kind == "amqp" else None

    def publish(self, messages: Mapping[int, Message]) -> list[int]:
        """Returns the indexes of those that the broker has answered with a refusal."""
        for message in messages.values():
            self._declare_queues_of(message)
        if self.confirms:
            sends = {i: (len(each.body), partial(self._send, each)) for i, each in messages.items()}
            return self.confirms.publish(sends)
        pipelined = self.kind == "redis" and len(messages) > 1
        pipelined = pipelined and not any(message.exchange for message in messages.values())
        with self._pipeline() if pipelined else nullcontext():
            for message in messages.values():
                self._send(message)
        return []

    def publish_event(self, body: Any, options: dict[str, Any]) -> None:
        send = partial(self._producer.publish, body, **options | {"retry": False})
        if self.confirms:
            self.confirms.publish({0: (0, send)})
        else:
            send()

    def declare(self, queue: Queue | None) -> None:
        self._producer.maybe_declare(queue)

    def _declare_queues_of(self, message: Message) -> None:
        for definition in message.declare:
            # In kombu's own record, but by name: to look a queue up there, it copies it.
            declared = self.connection.declared_entities
            if not (isinstance(definition, str) and definition in declared):
                queue = self._queue(definition)
                self.declare(queue)
                if queue and queue.can_cache_declaration:
                    declared.add(queue.name)

    @contextmanager
    def _pipeline(self) -> Iterator[None]:
        with self.client.pipeline(transaction=False) as self.target:
            try:
                yield
                self.target.execute()
            finally:
                self.target = self.client

    def _send(self, message: Message) -> None:
        self._producer.publish(
            message.body,
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            headers=message.headers,
            exchange=message.exchange,
            routing_key=message.routing_key,
            timeout=self.timeout,
            **message.properties,
        )

    def _queue(self, definition: Any) -> Queue | None:
        if isinstance(definition, str):
            with suppress(KeyError):
                return self.app.amqp.queues[definition]
            return None
        exchange = definition["exchange"]
        return Queue(**definition | {"exchange": exchange and Exchange(**exchange)})

    def depth(self, queue: str, priority: int) -> int:
        """Messages that wait in a queue: on Redis of that priority, elsewhere of any."""
        if self.kind == "redis":
            return int(self.client.llen(redis.list_name(self.channel, queue, priority)))
        if self.kind != "amqp":
            return queue_size(self.channel, queue)
        try:
            return int(self.channel.queue_declare(queue, passive=True).message_count)
        except ChannelError as error:
            if error.code != 404:
                raise
            return 0

    def probe(self, stop: threading.Event) -> None:
        """Raises unless the broker takes a message. Accepting a connection does not show that."""
        with suppress(ChannelError, NoPermissionError):  # an answer, if only about this name
            if self.kind == "amqp":
                self._probe_amqp(stop)
            elif self.kind == "redis":
                redis.unprefixed(self.client).lpushx(self.channel.global_keyprefix + _NOWHERE, "")

    def _probe_amqp(self, stop: threading.Event) -> None:
        """Under an alarm, RabbitMQ stops reading a connection, and would never see it close.

        So keep this one until the alarm is over.
        """
        blocked, connection = threading.Event(), self.connection.connection
        connection.on_blocked, connection.on_unblocked = lambda _: blocked.set(), blocked.clear
        try:
            self.publish({0: _PROBE})
        except TimeoutError:
            while blocked.is_set() and not stop.is_set():
                with suppress(TimeoutError):
                    connection.drain_events(timeout=0.25)
            raise

    def close(self) -> None:
        with suppress(Exception):
            if self.kind == "redis":
                redis.disconnect(self.channel)
            self.connection.collect(socket_timeout=0.01)  # no goodbye: the peer may be silent
