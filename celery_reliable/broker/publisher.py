"""Our own connections to the broker, on which nothing waits for much over a second."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from amqp.exceptions import ChannelError, FrameSyntaxError, MessageNacked
from kombu import Exchange, Producer, Queue

from .message import Message

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

TIMEOUT = 1.0
_KEPT_LINKS = 8
_OPTIONS: dict[str, dict[str, Any]] = {
    "redis": {
        "socket_timeout": TIMEOUT,
        "socket_connect_timeout": TIMEOUT,
        "retry_on_timeout": False,
    },
    "amqp": {"confirm_publish": True, "read_timeout": TIMEOUT, "write_timeout": TIMEOUT},
}
#: The broker is there, and will not take this one message.
_REFUSALS = (ChannelError, MessageNacked, FrameSyntaxError, TypeError, UnicodeError)


class BrokerAway(Exception):
    def __init__(self, done: int = 0) -> None:
        #: How many messages of the batch were dealt with first.
        self.done = done


class Link:
    """One open connection."""

    def __init__(self, app: Any, connection: Any) -> None:
        self.app, self.connection = app, connection
        self.kind = connection.transport.driver_type
        self.channel = connection.default_channel
        self.producer = Producer(self.channel, auto_declare=False)
        if self.kind == "redis":
            # kombu would build a client for each message, and cannot pipeline before 5.7.
            self.client = self.target = self.channel._create_client()
            self.channel.conn_or_acquire = lambda client=None: nullcontext(client or self.target)

    def publish(self, messages: Sequence[Message]) -> None:
        for message in messages:
            for definition in message.declare:
                self.producer.maybe_declare(self._queue(definition))
        pipelined = self.kind == "redis" and len(messages) > 1
        if pipelined and not any(message.exchange for message in messages):
            with self.client.pipeline(transaction=False) as self.target:
                try:
                    self._publish_each(messages)
                    self.target.execute()
                finally:
                    self.target = self.client
        else:
            self._publish_each(messages)

    def _publish_each(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self.producer.publish(
                message.body,
                content_type=message.content_type,
                content_encoding=message.content_encoding,
                headers=message.headers,
                exchange=message.exchange,
                routing_key=message.routing_key,
                timeout=TIMEOUT,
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
            step = self.channel._get_message_priority({"properties": {"priority": priority}})
            return int(self.client.llen(self.channel._q_for_pri(queue, step)))
        if self.kind != "amqp":
            return int(self.channel._size(queue))
        try:
            return int(self.channel.queue_declare(queue, passive=True).message_count)
        except ChannelError as error:
            if error.code != 404:
                raise
            return 0

    def close(self) -> None:
        with suppress(Exception):
            if self.kind == "redis":
                self.channel._disconnect_pools()
            self.connection.collect(socket_timeout=0.01)  # no goodbye: the peer may be silent


class Publisher:
    """After one failure the broker counts as away, and calls fail at once until it answers."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.pid = os.getpid()
        self.idle: list[Link] = []
        self.away = False
        #: Set by `celery_reliable.testing`.
        self.off = False
        self.failovers = 0
        with app.connection_for_write() as connection:
            self.kind: str = connection.transport.driver_type

    @property
    def usable(self) -> bool:
        return not (self.away or self.off)

    def publish(self, messages: Sequence[Message]) -> dict[int, Exception]:
        """Returns the messages that the broker refused, by index. Raises `BrokerAway`."""
        if self.kind == "redis" and len(messages) > 1:
            with suppress(*_REFUSALS):  # then one at a time, to learn which
                self.use(lambda link: link.publish(messages))
                return {}
        refused: dict[int, Exception] = {}
        for index, message in enumerate(messages):
            try:
                self.use(lambda link, message=message: link.publish([message]))  # type: ignore[misc]
            except BrokerAway:
                raise BrokerAway(min(refused, default=index)) from None
            except _REFUSALS as error:
                refused[index] = error
        return refused

    def depth(self, queue: str, priority: int) -> int:
        return self.use(lambda link: link.depth(queue, priority))

    def forget_declarations(self) -> None:
        """The broker lost messages, so it may have lost queues and bindings too."""
        for link in list(self.idle):
            link.connection.declared_entities.clear()

    def use(self, action: Callable[[Link], T]) -> T:
        started = time.monotonic()
        while self.usable:
            link = kept = None
            with suppress(IndexError):
                link = kept = self.idle.pop()
            try:
                link = link or self._connect()
                result = action(link)
            except BaseException as error:
                if link:
                    link.close()
                if isinstance(error, _REFUSALS) or not isinstance(error, Exception):
                    raise
                # A kept connection may only have gone stale, which shows at once.
                if not kept or time.monotonic() - started > TIMEOUT / 4:
                    self._went_away(error)
            else:
                if len(self.idle) < _KEPT_LINKS:
                    self.idle.append(link)
                else:
                    link.close()
                return result
        raise BrokerAway

    def _connect(self) -> Link:
        options = {**_OPTIONS.get(self.kind, {}), "max_retries": 0}
        connection = self.app.connection_for_write(
            connect_timeout=TIMEOUT, transport_options=options
        )
        if connection.alt:
            connection.switch(connection.alt[self.failovers % len(connection.alt)])
        try:
            return Link(self.app, connection)
        except BaseException:
            with suppress(Exception):
                connection.collect(socket_timeout=0.01)
            raise

    def _went_away(self, error: Exception) -> None:
        if not self.away:
            self.away = True
            logger.warning("The broker is away, so jobs wait in the database: %r", error)
            threading.Thread(target=self._await_return, name="reliable-broker", daemon=True).start()

    def _await_return(self) -> None:
        while self.idle:
            with suppress(IndexError):
                self.idle.pop().close()
        while True:
            time.sleep(0.5)
            try:
                self.idle.append(self._connect())
            except Exception:
                self.failovers += 1
            else:
                break
        self.away = False
        logger.info("The broker is back")


_inherited: list[Publisher] = []


def publisher(app: Any) -> Publisher:
    found: Publisher | None = getattr(app, "_reliable_publisher", None)
    if found is None or found.pid != os.getpid():
        if found:
            _inherited.append(found)  # collecting it would shut down the parent's sockets
        found = app._reliable_publisher = Publisher(app)
    return found


@contextmanager
def switched_off(app: Any) -> Iterator[None]:
    current = publisher(app)
    before, current.off = current.off, True
    try:
        yield
    finally:
        current.off = before
