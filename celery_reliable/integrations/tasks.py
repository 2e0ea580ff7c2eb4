"""Celery's task classes, their requests, and the import of task modules."""

import functools
import logging
from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

from celery import signals
from celery.app import task as celery_task
from celery.app.task import Context
from celery.fixups.django import DjangoWorkerFixup

from .protocols import App, Task

_VALIDATE_MODELS = DjangoWorkerFixup.validate_models
_LOGGERS = (
    "celery_reliable",
    # A task's retry, failure and success, and a chord's.
    *("celery.app.trace", "celery.backends.base", "celery.backends.redis"),
    # The failure of a Django task, of a receiver of that, and of a coroutine that nothing awaits.
    *("django.tasks", "django_tasks", "django.dispatch", "asyncio"),
)


def add_request_attributes(*names: str) -> None:
    """As class attributes they have a default, and Celery does not take them for custom headers."""
    for name in names:
        setattr(Context, name, None)


def filter_task_logs(log_filter: Callable[[logging.LogRecord], bool]) -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(log_filter)


def wrap_tracers(cls: Any, wrap: Callable[[Task, Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap the tracer that a worker stores on each task of `cls`, which is a class of ours."""

    def store(task: Task, tracer: Callable[..., Any] | None) -> None:
        vars(task)["reliable_tracer"] = tracer and wrap(task, tracer)

    cls.reliable_tracer = None
    cls.__trace__ = property(attrgetter("reliable_tracer"), store)


def is_success_watched(task: Task, ours: type | None = None) -> bool:
    """Whether Celery's tracer will tell any of the project's code that the task has succeeded.

    The ``on_success`` of the class that is `ours` does not count.
    """
    cls, plain = cast(Any, type(task)), celery_task.Task
    if cls.after_return is not plain.after_return or (
        cls.on_success is not plain.on_success
        and any("on_success" in vars(base) for base in cls.__mro__ if base not in (plain, ours))
    ):
        return True
    receivers = signals.task_postrun._live_receivers(task)
    return bool(signals.task_success.receivers) or any(
        not isinstance(getattr(each, "__self__", None), DjangoWorkerFixup) for each in receivers
    )


def before_connections_are_closed(handled: Callable[[], bool]) -> None:
    """Around a task, Celery closes all of Django's connections, unless `handled` says not to."""
    original = DjangoWorkerFixup.close_database

    @functools.wraps(original)
    def close_database(fixup: Any, **options: Any) -> None:
        if fixup.db_reuse_max or not handled():
            original(fixup, **options)

    DjangoWorkerFixup.close_database = close_database


def app_of_new_class(cls: Any) -> App | None:
    """None if the class has no app yet, or is the app's own task class being made."""
    app: App | None = vars(cls).get("app") or cls._app
    return None if "_app" in vars(cls) else app


def is_made_by_decorator(cls: type) -> bool:
    return bool(vars(cls).get("_decorated"))


def celery_checks_arguments(task: Task) -> bool:
    """It does so for decorated tasks only."""
    return hasattr(task, "__header__")


def routing_options(task: Task) -> dict[str, Any]:
    options: dict[str, Any] = cast(Any, task)._get_exec_options()
    return options


@functools.cache
def load_tasks(app: App) -> Any:
    """Outside workers and beats, Celery imports task modules only when asked."""
    # Celery would also set Django up again, which disables loggers and resets the script prefix.
    DjangoWorkerFixup.validate_models = lambda self: None
    try:
        app.loader.import_default_modules()
    finally:
        DjangoWorkerFixup.validate_models = _VALIDATE_MODELS
    return app.tasks
