"""Our own connections to the broker, on which nothing waits for much over a second."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

from amqp.exceptions import ChannelError, FrameError, FrameSyntaxError, MessageNacked

from ..integrations import redis
from ..integrations.protocols import App
from .link import Link
from .message import MARK, Message
from .room import Room
from .transports import bounded_options, require_supported_broker

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

TIMEOUT = 1.0
_KEPT_LINKS = 8
_BYTES_PER_TIMEOUT = 2**18
#: The broker is there, and will not take this one message.
REFUSALS = (ChannelError, FrameError, FrameSyntaxError, TypeError, UnicodeError)


class BrokerUnreachable(Exception):
    pass


class BrokerFull(BrokerUnreachable):
    """It is out of memory, and still answers."""


class Receipt(NamedTuple):
    """By their index, the messages that the broker did not get."""

    #: It was away, or had no room for them.
    unsent: list[int]
    #: It would not take these.
    failed: dict[int, BaseException]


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
        #: Several messages have failed together. Only single tries tell which of them is at fault.
        self.goes_singly = False
        self.failovers = 0
        self.room = Room(self.use)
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
        """A `patient` caller gives a large message the time that it needs, and gets more room."""
        fitting, receipt = list(range(len(messages))), Receipt([], {})
        try:
            if self.kind == "redis":
                fitting = self.room.choose(messages, patient=patient)
        except BrokerUnreachable:
            return Receipt(fitting, {})
        receipt.unsent.extend(sorted(set(range(len(messages))) - set(fitting)))
        self._publish({index: messages[index] for index in fitting}, patient, receipt)
        return receipt

    def _publish(self, messages: dict[int, Message], patient: bool, receipt: Receipt) -> None:
        sizes = {index: len(message.body) for index, message in messages.items()}
        if self._may_go_together(messages.values()) and max(sizes.values()) < _BYTES_PER_TIMEOUT:
            with suppress(*REFUSALS, BrokerUnreachable):
                self._send(messages, receipt)
                return
            self.goes_singly = True
        for index, message in messages.items():
            timeout = TIMEOUT * (1 + patient * (sizes[index] // _BYTES_PER_TIMEOUT))
            try:
                self._send({index: message}, receipt, timeout)
            except REFUSALS as error:
                receipt.failed[index] = error
            except BrokerUnreachable as away:
                if isinstance(away, BrokerFull):
                    self.room.was_refused(message)
                elif away.__cause__:
                    # It may be this message that breaks the connection, so it must not go first.
                    receipt.failed[index] = away.__cause__
                receipt.unsent.extend(i for i in messages if i >= index and i not in receipt.failed)
                return
        self.goes_singly &= len(messages) < 2

    def _may_go_together(self, messages: Collection[Message]) -> bool:
        if len(messages) < 2 or self.goes_singly:
            return False
        # If that fails, RabbitMQ may get some twice, which only a job's claim makes harmless. And
        # all count as unsent, so one that has been refused before would lose its backoff.
        marks = (message.headers.get(MARK) for message in messages)
        are_new_jobs = self.kind == "amqp" and all(mark and "sends" not in mark for mark in marks)
        return self.kind == "redis" or are_new_jobs

    def _send(
        self, messages: dict[int, Message], receipt: Receipt, timeout: float = TIMEOUT
    ) -> None:
        for index in self.use(methodcaller("publish", messages), timeout):
            receipt.failed[index] = MessageNacked()

    def full_queues(self) -> set[str]:
        """Those that have had no room for a job, and have too little to be worth a try."""
        if self.room.full:
            with suppress(BrokerUnreachable):
                self.room.look_again()
        return {queue for queue, _ in self.room.full}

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
                if redis.is_out_of_memory(error):
                    raise BrokerFull from None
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
                self._probe(stop)
            except Exception:
                self.failovers += 1
            else:
                logger.info("The broker is back")
                break
        self.away = False

    def _probe(self, stop: threading.Event) -> None:
        link = self._connect()
        try:
            link.probe(stop)
        except BaseException as error:
            link.close()
            if not redis.is_out_of_memory(error):  # which `Room` sees to
                raise
        else:
            self.idle.append(link)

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

    def _probe(self, stop: threading.Event) -> None:
        self.idle.append(self._connect())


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
