"""Patches that last for a block of a test."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from celery.backends.cache import CacheBackend

from .backends import counts_chords_in_database
from .protocols import App


@contextmanager
def running_in_process(
    app: App, send_task: Callable[..., Any], wait: Callable[..., Any]
) -> Iterator[None]:
    """`send_task` replaces the app's. Each wait for a result becomes ``wait(original, ...)``."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(app.conf), task_always_eager=False))
        stack.enter_context(mock.patch.object(app, "send_task", send_task))
        if not counts_chords_in_database(app.backend):
            # An eager result needs no backend, so a suite has none, or none that is running.
            memory = CacheBackend(app, url="memory://", backend="memory")
            stack.enter_context(mock.patch.object(app, "_backend_cache", memory))
        for name in ("wait_for_pending", "iter_native"):
            waiting = functools.partial(wait, getattr(app.backend, name))
            stack.enter_context(mock.patch.object(app.backend, name, waiting))
        yield
