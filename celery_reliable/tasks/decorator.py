"""``reliable_task``."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload

from celery import shared_task
from django.core.exceptions import ImproperlyConfigured

from .base import ReliableTask
from .option_types import TaskOptions

P = ParamSpec("P")
R = TypeVar("R")
_Async = Coroutine[Any, Any, Any]


# A direct call of an async task gives its value, or in an event loop an awaitable. Hence Any.
class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, _Async], /) -> ReliableTask[P, Any]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> ReliableTask[P, R]: ...


class _BindingDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], _Async], /
    ) -> ReliableTask[P, Any]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> ReliableTask[P, R]: ...


@overload
def reliable_task(function: Callable[P, _Async], /) -> ReliableTask[P, Any]: ...
@overload
def reliable_task(function: Callable[P, R], /) -> ReliableTask[P, R]: ...
@overload
def reliable_task(*, bind: Literal[True], **options: Unpack[TaskOptions]) -> _BindingDecorator: ...
@overload
def reliable_task(
    *, bind: Literal[False] = False, **options: Unpack[TaskOptions]
) -> _Decorator: ...


def reliable_task(function: Any = None, /, **options: Any) -> Any:
    """Declare a task whose calls are stored as jobs, and survive crashes.

    Use it as you would Celery's `shared_task`, bare or with options. It builds on your app's own
    `task_cls`. A bare one retries every `Exception`, five times over about nine hours.

    It takes the options of `TaskOptions`, which include Celery's, and `bind`. A wrong value for
    one of ours raises `ImproperlyConfigured` when the task is defined.
    """
    base = options.pop("base", ReliableTask)

    def decorate(function: Any) -> Any:
        name = options.get("name") or f"{function.__module__}.{function.__name__}"
        if not (isinstance(base, type) and issubclass(base, ReliableTask)):
            raise ImproperlyConfigured(f"Task {name}, option base: {base!r} is not a ReliableTask")
        # Celery builds the class later. Building one now reports a wrong option at its definition.
        run = function if options.get("bind") else staticmethod(function)
        own = {"name": name, "run": run, "__module__": function.__module__}
        type(function.__name__, (base,), {k: v for k, v in options.items() if k != "bind"} | own)
        return shared_task(base=base, converted=False, **options)(function)

    if function is not None and not callable(function):
        raise ImproperlyConfigured(f"reliable_task takes options by name, not {function!r}")
    return decorate if function is None else decorate(function)
