"""Blocking calls from inside a running event loop, where Django refuses to query."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from django.db import connections

from ..conf import settings
from ..integrations.sync_threads import for_blocked_loop, sync_thread
from .loop_threads import SyncWork

T = TypeVar("T")

#: Seconds for the request's thread to take a call. It may itself be waiting for the blocked loop.
_PATIENCE = 10
#: A body's thread may well be busy with a long step.
_PATIENCE_IN_BODY = 600


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


def in_event_loop() -> bool:
    return running_loop() is not None


def blocking(call: Callable[[], T]) -> T:
    """Make the call on the thread that has the caller's transaction and tenant, and wait for it."""
    future = None
    if executor := sync_thread():
        with suppress(RuntimeError):  # the coroutine has outlived its request
            future = executor.submit(contextvars.copy_context().run, for_blocked_loop, call)
    if future is None:
        return _on_this_thread(call)
    patience = _PATIENCE_IN_BODY if isinstance(executor, SyncWork) else _PATIENCE
    wait([future], patience)
    if future.cancel():  # on any other thread, it would be outside that transaction and tenant
        raise RuntimeError(
            f"This call has blocked its event loop for {patience} s, waiting for the thread that "
            "runs this coroutine's queries. Use: await task.adelay(...)"
        )
    return future.result()


def outside_loop(call: Callable[[], T]) -> T:
    return blocking(call) if in_event_loop() else call()


def _on_this_thread(call: Callable[[], T]) -> T:
    """With the loop out of sight, Django uses the connection of the code that started the loop."""
    with loop_hidden():
        connection = connections[settings().database]
        was_closed = connection.connection is None
        try:
            return call()
        finally:
            # No request ends on a loop's thread, so nothing else would ever close it.
            if was_closed and connection.settings_dict["AUTOCOMMIT"]:
                connection.close()


@contextmanager
def loop_hidden() -> Iterator[None]:
    loop = running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
