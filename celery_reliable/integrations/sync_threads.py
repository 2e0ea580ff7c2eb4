"""What asgiref keeps about the thread on which a coroutine's queries run."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

import asgiref.sync
from asgiref.sync import AsyncToSync, SyncToAsync

T = TypeVar("T")


def outer_thread() -> Executor | None:
    """That of the sync code which has started this coroutine."""
    return getattr(AsyncToSync.executors, "current", None)


def set_outer_thread(executor: Executor | None) -> None:
    AsyncToSync.executors.current = executor


def sync_thread() -> Executor | None:
    """Where ``sync_to_async`` would run this coroutine's queries, if it has a thread of its own."""
    if outer := outer_thread():
        return outer
    request = SyncToAsync.thread_sensitive_context.get(None)
    return SyncToAsync.context_to_thread_executor.get(request) if request else None


def for_blocked_loop(call: Callable[[], T]) -> T:
    """On the `sync_thread`, in a copy of the coroutine's context."""
    # As sync_to_async does. asgiref's locals, such as a tenant, are each thread's own until then.
    asgiref.sync._restore_context(contextvars.copy_context())
    thread = SyncToAsync.threadlocal
    # Or an async_to_sync in the call, as for an async receiver, would wait for that loop.
    loop, thread.main_event_loop = getattr(thread, "main_event_loop", None), None
    try:
        return call()
    finally:
        thread.main_event_loop = loop
