"""Calling back on the thread that reads a worker's messages. Celery's own calls may not wake it."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Waker:
    """A socket that `wake` makes readable."""

    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair()
        for end in (self.reader, self.writer):
            end.setblocking(False)

    def wake(self) -> None:
        with suppress(OSError):  # it is full, or closed
            self.writer.send(b".")

    def clear(self) -> None:
        with suppress(OSError):
            self.reader.recv(4096)

    def close(self) -> None:
        self.reader.close()
        self.writer.close()


class ConsumerThread:
    def __init__(self, worker: Any) -> None:
        self.worker, self.waker = worker, Waker()
        self.calls: deque[Callable[[], object]] = deque()
        self.pending: Any = None

    def register_with_event_loop(self, hub: Any) -> None:
        hub.add_reader(self.waker.reader, self._run)

    @property
    def is_easily_woken(self) -> bool:
        """Without an event loop, a call may have to wait for seconds."""
        return bool(self.worker.consumer.hub)

    def after_this_batch(self, callback: Callable[[], object]) -> None:
        """On the consumer's thread: once it has passed on the messages that it has read."""
        if self.pending is None or self.pending.ready:
            self.pending = self.worker.consumer.hub.call_soon(callback)

    def call(self, callback: Callable[[], object]) -> None:
        self.calls.append(callback)
        consumer = self.worker.consumer
        if consumer.hub:
            self.waker.wake()
        elif consumer.pool.is_green:  # any greenlet will do
            consumer.timer.call_after(0, self._run)
        else:
            consumer.call_soon(self._run)

    def _run(self) -> None:
        self.waker.clear()
        try:
            while self.calls:
                self.calls.popleft()()
        finally:
            if self.calls:  # one has lost the connection
                self.waker.wake()
