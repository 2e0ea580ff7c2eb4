"""Breaking off a call to the database that gets no answer.

TCP notices a peer that is gone, but not a proxy that has stopped forwarding, nor a frozen server.
"""

import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db.utils import DatabaseErrorWrapper

from ..forks import at_fork
from ..threads import Ticker, real_lock
from .support import dialect_of

_TICK = 0.1
#: Seconds without a call after which the thread ends.
_IDLE = 3


class Deadline(DatabaseErrorWrapper):
    """Takes the place of ``wrap_database_errors``, which Django puts around each driver call."""

    def __init__(self, wrapper: Any, seconds: float) -> None:
        super().__init__(wrapper)
        self.wrapper, self.seconds, self.depth = wrapper, seconds, 0
        self.began = math.inf
        #: A call has taken `seconds` or more, and failed.
        self.was_missed = False

    def __enter__(self) -> None:
        self.depth += 1
        self.began = time.monotonic()
        _watch.add(self)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.depth -= 1
        is_connected = self.wrapper.connection is not None  # connecting has its own limit
        if error and is_connected and time.monotonic() - self.began >= self.seconds:
            self.was_missed = True
        if not self.depth:
            self.began = math.inf
            _watch.calls.discard(self)
        super().__exit__(kind, error, traceback)

    def enforce(self, now: float) -> None:
        if now - (began := self.began) < self.seconds:
            return
        with suppress(Exception):  # it is still connecting, or has just been closed
            number = dialect_of(self.wrapper).socket_of(self.wrapper)
            with socket.socket(fileno=os.dup(number)) as copy:
                if self.began == began:  # or the number may be another socket's by now
                    copy.shutdown(socket.SHUT_RDWR)


@contextmanager
def within(wrapper: Any, seconds: float) -> Iterator[None]:
    """A deadline for each call that this block makes on one of Django's own connections."""
    before, wrapper.wrap_database_errors = wrapper.wrap_database_errors, Deadline(wrapper, seconds)
    try:
        yield
    finally:
        wrapper.wrap_database_errors = before


class _Watch:
    def __init__(self) -> None:
        self.calls: set[Deadline] = set()
        self.lock = real_lock()
        self.ticker: Ticker | None = None
        self.used_at = 0.0

    def add(self, call: Deadline) -> None:
        with self.lock:
            self.calls.add(call)
            self.used_at = call.began
            self.ticker = self.ticker or Ticker("reliable-deadlines", self._tick)

    def _tick(self) -> float | None:
        now = time.monotonic()
        with self.lock:
            if not self.calls and now - self.used_at > _IDLE:
                self.ticker = None
                return None
        for call in list(self.calls):
            call.enforce(now)
        return _TICK


_watch = _Watch()


def stop_watching() -> None:
    with _watch.lock:
        if _watch.calls or not (ticker := _watch.ticker):
            return
        _watch.ticker = None
    ticker.stop()


def _start_afresh() -> None:
    global _watch
    _watch = _Watch()


at_fork(after_in_child=_start_afresh)
