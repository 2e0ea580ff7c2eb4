"""Celery's current app and current task."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery import _state, current_app

from .protocols import App, Request, Task


def get_current_app() -> App:
    """The app itself, and not a proxy that follows later changes."""
    app: App = current_app._get_current_object()
    return app


def get_current_task() -> Task | None:
    task: Task | None = _state.get_current_task()
    return task


def get_current_worker_task() -> Task | None:
    """The innermost task that was not called directly."""
    task: Task | None = _state.get_current_worker_task()
    return task


@contextmanager
def as_current_task(task: Task, request: Request) -> Iterator[None]:
    _state._task_stack.push(task)
    task.request_stack.push(request)
    try:
        yield
    finally:
        task.request_stack.pop()
        _state._task_stack.pop()
