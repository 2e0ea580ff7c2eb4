"""Our own connections to the broker, on which nothing waits for much over a second."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

from amqp.exceptions import ChannelError, FrameError, FrameSyntaxError, MessageNacked
from kombu import Exchange, Producer, Queue

from ..integrations import redis
from ..integrations.messages import queue_size
from ..integrations.protocols import App
from .message import Message
from .transports import bounded_options, require_supported_broker

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

TIMEOUT = 1.0
_KEPT_LINKS = 8
_BYTES_PER_TIMEOUT = 2**18
#: The broker is there, and will not take this one message.
REFUSALS = (ChannelError, MessageNacked, FrameError, FrameSyntaxError, TypeError, UnicodeError)


class BrokerUnreachable(Exception):
    pass


class Receipt(NamedTuple):
    #: How many messages were offered before the broker went away, or all of them.
    offered: int
    #: Those of them that it did not take, by index.
    failed: dict[int, BaseException]


class Link:
    """One open connection."""

    def __init__(self, app: App, connection: Any, timeout: float) -> None:
        self.app, self.connection, self.timeout = app, connection, timeout
        self.kind = connection.transport.driver_type
        self.channel = connection.default_channel
        self.producer = Producer(self.channel, auto_declare=False)
        if self.kind == "redis":
            self.client = self.target = redis.create_client(self.channel)
            redis.send_through(self.channel, lambda: self.target)

    def publish(self, messages: Sequence[Message]) -> None:
        for message in messages:
            for definition in message.declare:
                # In kombu's own record, but by name: to look a queue up there, it copies it.
                declared = self.connection.declared_entities
                if not (isinstance(definition, str) and definition in declared):
                    queue = self._queue(definition)
                    self.producer.maybe_declare(queue)
                    if queue and queue.can_cache_declaration:
                        declared.add(queue.name)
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

    def close(self) -> None:
        with suppress(Exception):
            if self.kind == "redis":
                redis.disconnect(self.channel)
            self.connection.collect(socket_timeout=0.01)  # no goodbye: the peer may be silent


class Publisher:
    """After one failure the broker counts as away, and calls fail at once until it answers."""

    _AWAY = "Cannot reach the broker, so jobs wait in the database: %r"

    def __init__(self, app: App) -> None:
        require_supported_broker(app)
        self.app = app
        self.pid = os.getpid()
        self.idle: list[Link] = []
        self.away = False
        #: Set by `celery_reliable.testing`.
        self.off = False
        self.failovers = 0
        #: The thread that waits for the broker to return, and what tells it to stop.
        self.watch: tuple[threading.Thread, threading.Event] | None = None
        with self._connection() as connection:
            self.kind: str = connection.transport.driver_type
        #: Where workers read, which is here unless something forwards messages to another broker.
        self.read_side = self._read_side()

    def _connection(self, **options: Any) -> Any:
        return self.app.connection_for_write(**options)

    def _read_side(self) -> "Publisher":
        conf = self.app.conf
        return self if conf.broker_read_url == conf.broker_write_url else _ReadSide(self.app)

    @property
    def usable(self) -> bool:
        return not (self.away or self.off)

    def publish(self, messages: Sequence[Message], *, patient: bool = False) -> Receipt:
        """With `patient`, a large message gets the time that it needs."""
        sizes = [len(message.body) for message in messages]
        if self.kind == "redis" and len(messages) > 1 and max(sizes) < _BYTES_PER_TIMEOUT:
            # If this fails, the loop below learns which message is refused, or that none went.
            with suppress(*REFUSALS, BrokerUnreachable):
                self.use(methodcaller("publish", messages))
                return Receipt(len(messages), {})
        failed: dict[int, BaseException] = {}
        for index, message in enumerate(messages):
            timeout = TIMEOUT * (1 + patient * (sizes[index] // _BYTES_PER_TIMEOUT))
            try:
                self.use(methodcaller("publish", [message]), timeout)
            except REFUSALS as error:
                failed[index] = error
            except BrokerUnreachable as away:
                if away.__cause__ is None:
                    return Receipt(index, failed)
                # It may be this message that breaks the connection, so it must not go first again.
                return Receipt(index + 1, failed | {index: away.__cause__})
        return Receipt(len(messages), failed)

    def depth(self, queue: str, priority: int) -> int:
        """Messages that no worker has yet.

        With two sides, one that moves meanwhile is counted twice and not missed, as is every one if
        both URLs lead to one broker. Counting too many only puts off a resend.
        """
        sides = [self] if self.read_side is self else [self, self.read_side]
        return sum(side.use(lambda link: link.depth(queue, priority)) for side in sides)

    def close(self) -> None:
        """Leave no connection or thread behind. The next use connects again."""
        if watch := self.watch:
            thread, stop = watch
            stop.set()
            thread.join(2 * TIMEOUT)
        self._close_idle()
        self.away = False
        if self.read_side is not self:
            self.read_side.close()

    def forget_declarations(self) -> None:
        """The broker lost messages, so it may have lost queues and bindings too."""
        for link in list(self.idle):
            link.connection.declared_entities.clear()

    def use(self, action: Callable[[Link], T], timeout: float = TIMEOUT) -> T:
        """Raises `BrokerUnreachable`, with a cause if it was `action` that failed."""
        started, pooled = time.monotonic(), timeout == TIMEOUT
        while self.usable:
            link = kept = None
            with suppress(IndexError):
                link = kept = self.idle.pop() if pooled else None
            try:
                link = link or self._connect(timeout)
                result = action(link)
            except BaseException as error:
                if link:
                    link.close()
                if (link and isinstance(error, REFUSALS)) or not isinstance(error, Exception):
                    raise
                if kept and time.monotonic() - started < TIMEOUT / 4:
                    continue  # it had only gone stale, which shows at once
                self._went_away(error)
                raise BrokerUnreachable from (error if link else None)
            if pooled and len(self.idle) < _KEPT_LINKS:
                self.idle.append(link)
            else:
                link.close()
            return result
        raise BrokerUnreachable

    def _connect(self, timeout: float = TIMEOUT) -> Link:
        options = bounded_options(self.app, self.kind, timeout, TIMEOUT)
        connection = self._connection(connect_timeout=TIMEOUT, transport_options=options)
        if connection.alt:
            connection.switch(connection.alt[self.failovers % len(connection.alt)])
        try:
            return Link(self.app, connection, timeout)
        except BaseException:
            with suppress(Exception):
                connection.collect(socket_timeout=0.01)
            raise

    def _went_away(self, error: Exception) -> None:
        if not self.away:
            self.away = True
            logger.warning(self._AWAY, error)
            stop = threading.Event()
            thread = threading.Thread(
                target=self._await_return, args=(stop,), name="reliable-broker", daemon=True
            )
            thread.start()
            self.watch = thread, stop

    def _await_return(self, stop: threading.Event) -> None:
        self._close_idle()
        while not stop.wait(0.5):
            try:
                self.idle.append(self._connect())
            except Exception:
                self.failovers += 1
            else:
                logger.info("The broker is back")
                break
        self.away = False

    def _close_idle(self) -> None:
        while self.idle:
            with suppress(IndexError):
                self.idle.pop().close()


class _ReadSide(Publisher):
    """Only measures queues. It is away by itself, so that publishing goes on without it."""

    _AWAY = "Cannot reach broker_read_url, so lost messages are not searched for: %r"

    def _connection(self, **options: Any) -> Any:
        return self.app.connection_for_read(**options)

    def _read_side(self) -> Publisher:
        return self


_inherited: list[Publisher] = []


def publisher(app: App) -> Publisher:
    found: Publisher | None = getattr(app, "reliable_publisher", None)
    if found is None or found.pid != os.getpid():
        if found:
            _inherited.append(found)  # collecting it would shut down the parent's sockets
        found = app.reliable_publisher = Publisher(app)
    return found


@contextmanager
def switched_off(app: App) -> Iterator[None]:
    current = publisher(app)
    before, current.off = current.off, True
    try:
        yield
    finally:
        current.off = before
