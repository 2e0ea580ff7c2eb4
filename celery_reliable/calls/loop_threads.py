"""A real thread for an event loop, and the queue by which it hands work back to its starter."""

import asyncio
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

from ..db.connections import close_djangos

T = TypeVar("T")

#: Seconds. A signal that another thread has received is handled only once this one wakes.
_LONGEST_WAIT = 0.2
#: The worker's concurrency is what limits its threads.
_NO_LIMIT = 1_000_000


def _gevent() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


def start_real_thread(run: Callable[[], None]) -> None:
    """Greenlets share one running loop, so Django would refuse the queries of all the others."""
    if gevent := _gevent():
        _threads_of(gevent.get_hub()).spawn(run)
    else:
        threading.Thread(target=run, name="reliable-event-loop", daemon=True).start()


@cache
def _threads_of(hub: Any) -> Any:
    """They are kept, as each gets a hub of its own, whose memory is never freed."""
    return import_module("gevent.threadpool").ThreadPool(_NO_LIMIT, hub=hub)


def close_connections_of_helpers() -> None:
    """The threads of ``to_thread`` end with the loop, and a connection pool would run dry."""
    if not _gevent():  # there they cannot query
        asyncio.get_running_loop().set_default_executor(_Helpers(thread_name_prefix="asyncio"))


class _Helpers(ThreadPoolExecutor):
    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def run() -> T:
            try:
                return call(*args, **kwargs)
            finally:
                close_djangos()

        return super().submit(run)


class SyncWork(Executor):
    """Calls for the thread or greenlet that made this, which waits for them."""

    is_closed = False

    def __init__(self) -> None:
        self.calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        if gevent := _gevent():
            self.woken: Any = import_module("gevent.queue").Queue()
            wake = gevent.get_hub().loop.run_callback_threadsafe
            self.wake: Callable[[], None] = partial(wake, self.woken.put, None)
        else:
            self.woken = queue.SimpleQueue()
            self.wake = partial(self.woken.put, None)

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self.is_closed:
            raise RuntimeError("The body that started this coroutine has ended")
        future: Future[T] = Future()
        self.calls.append((future, partial(call, *args, **kwargs)))
        self.wake()
        return future

    def wait(self) -> None:
        with suppress(queue.Empty):
            self.woken.get(timeout=_LONGEST_WAIT)
