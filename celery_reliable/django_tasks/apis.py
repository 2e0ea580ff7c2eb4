"""Django's tasks API and its backport. Each has its own classes, signals and backend instances."""

import functools
import inspect
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_PACKAGES = ("django.tasks", "django_tasks")


class Api:
    def __init__(self, package: str) -> None:
        self.backends: Any = import_module(package).task_backends
        self.base: Any = import_module(f"{package}.base")
        self.signals: Any = import_module(f"{package}.signals")
        self.exceptions: Any = import_module(f"{package}.exceptions")
        self.backend_class: Any = import_module(f"{package}.backends.base").BaseTaskBackend
        errors = vars(self.exceptions)
        self.invalid_task: type[Exception] = errors.get("InvalidTask") or errors["InvalidTaskError"]
        self.normalize_json = self.base.normalize_json

    def is_end_watched(self) -> bool:
        """Whether ``task_finished`` has a receiver other than the API's own, which only logs."""
        own = id(vars(self.signals).get("log_task_finished"))
        return any(key[0] != own for key, *_ in self.signals.task_finished.receivers)


_api = functools.cache(Api)


def preferred() -> Api:
    for package in _PACKAGES:
        if find_spec(package):
            return _api(package)
    raise ImportError("Before Django 6, its tasks API needs: pip install django-tasks")


def in_use() -> list[Api]:
    return [_api(package) for package in _PACKAGES if package in sys.modules]


def of_task(declared: object) -> Api:
    return next(api for api in in_use() if isinstance(declared, api.base.Task))


def of_caller() -> Api:
    """Both make their backends from the setting ``TASKS``, and neither says who is asking."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (module := frame.f_globals.get("__name__")) in _PACKAGES:
            return _api(module)
    return preferred()
