"""Celery's settings object, whose own attributes come before its sources."""

from collections.abc import Iterator
from contextlib import contextmanager

from .protocols import App

_READ_PER_CALL = (
    "task_always_eager",
    "task_send_sent_event",
    "task_repr_maxlevels",
    "task_default_queue",
    "broker_pool_acquire_timeout",
)


@contextmanager
def settled_config(app: App) -> Iterator[None]:
    """For a batch of calls. Looking these up in Django's settings is a third of a call's cost."""
    pinned = vars(app.conf)
    values = {name: app.conf.get(name) for name in _READ_PER_CALL if name not in pinned}
    pinned.update(values)
    try:
        yield
    finally:
        for name in values:
            pinned.pop(name, None)
