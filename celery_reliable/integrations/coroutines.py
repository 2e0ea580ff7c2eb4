"""What Celery keeps for each thread and wraps around a body, where a coroutine needs it."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CellType
from typing import Any

from celery import _state

from .state import as_current_task, get_current_app


def current_calls() -> Callable[[], ExitStack]:
    """Gives a block in which another thread has this one's current app, tasks and requests."""
    app = get_current_app()
    calls = [(task, task.request) for task in _state._task_stack.stack]

    def enter() -> ExitStack:
        _state._set_current_app(app)
        stack = ExitStack()
        for call in calls:
            stack.enter_context(as_current_task(*call))
        return stack

    return enter


def body_under_pydantic(run: Any) -> CellType | None:
    """Where the wrapper of ``pydantic=True`` keeps the function whose return value it dumps."""
    if not (inspect.isfunction(run) and run.__globals__.get("__name__") == "celery.app.base"):
        return None
    return dict(zip(run.__code__.co_freevars, run.__closure__ or (), strict=True)).get("task_fun")
