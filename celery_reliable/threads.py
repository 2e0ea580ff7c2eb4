"""Threads that keep running under gevent, where a busy body would starve a greenlet."""

import _thread
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any


def _unpatched(name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


def is_green() -> bool:
    """Whether sockets have been patched to switch greenlets."""
    return socket.socket.__module__ != "socket"


def real_lock() -> Any:
    """A greenlet must not wait for anything while it holds this."""
    return _unpatched("allocate_lock")()


class Ticker:
    """Calls `tick`, and again after the seconds that it returns, until that is None."""

    def __init__(
        self, name: str, tick: Callable[[], float | None], at_end: Callable[[], None] | None = None
    ) -> None:
        self.tick, self.at_end = tick, at_end
        self.green = _unpatched("get_ident") is not _thread.get_ident
        #: Each is held until that happens.
        self.told_to_stop, self.ended = real_lock(), real_lock()
        self.told_to_stop.acquire()
        self.ended.acquire()
        if self.green:
            _unpatched("start_new_thread")(self._run, ())
        else:
            self.thread = threading.Thread(target=self._run, name=name, daemon=True)
            self.thread.start()

    def stop(self) -> None:
        self.told_to_stop.release()
        if self.ended.acquire(timeout=2) and not self.green:
            self.thread.join()

    def _run(self) -> None:
        while (pause := self.tick()) is not None:
            if self.told_to_stop.acquire(timeout=pause):
                break
        if self.at_end:
            self.at_end()
        self.ended.release()
