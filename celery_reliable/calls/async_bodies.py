"""``async def`` bodies. Celery, and all that wraps ``run``, get a plain function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction
from celery.app.task import Context

from ..integrations.coroutines import body_under_pydantic
from ..integrations.protocols import Task
from ..integrations.state import as_current_task
from .bodies import Body, running_body
from .coroutine_runs import AnyCoroutine, CoroutineRun, stepped
from .event_loops import loop_hidden, running_loop

#: On a bridge: the function that it calls.
_BRIDGED = "reliable_bridged"


def is_bridged(run: Any) -> bool:
    return hasattr(inspect.unwrap(run, stop=lambda each: hasattr(each, _BRIDGED)), _BRIDGED)


def is_async(run: Any) -> bool:
    """Not if a decorator comes between, which may run the coroutine itself."""
    if cell := body_under_pydantic(run):
        run = cell.cell_contents
    return bool(iscoroutinefunction(getattr(run, _BRIDGED, run)))


def bridge_run(cls: Any) -> None:
    """Does nothing to a class whose ``run`` is plain, or has its bridge."""
    declared = inspect.getattr_static(cls, "run")
    is_unbound = isinstance(declared, staticmethod | classmethod)
    run = declared.__func__ if is_unbound else declared
    innermost = inspect.unwrap(run, stop=iscoroutinefunction)
    if not iscoroutinefunction(innermost) or (innermost is not run and is_bridged(run)):
        return
    if cell := body_under_pydantic(run):
        cell.cell_contents = run.__wrapped__ = _bridge(cell.cell_contents)
    else:
        cls.run = type(declared)(_bridge(run)) if is_unbound else _bridge(run)


def _bridge(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())  # or it might be marked as a coroutine function too
    def run(*args: Any, **kwargs: Any) -> Any:
        return finished(function(*args, **kwargs))

    setattr(run, _BRIDGED, function)
    return run


def finished(value: Any) -> Any:
    """What a coroutine returns. In an event loop, it is left for the caller to await."""
    if not inspect.iscoroutine(value):
        return value
    body = running_body.get()
    if running_loop() not in (None, body and body.loop_around):
        return value
    with loop_hidden():
        return CoroutineRun(value).result()


async def direct_call(
    task: Task, args: Any, kwargs: Any, make_job: Callable[[], Any], coroutine: AnyCoroutine
) -> Any:
    """Celery's ``__call__`` has returned by the time that the body runs."""
    request = Context(args=args, kwargs=kwargs)
    with Body(make_job, is_direct=True, is_async=True):
        return await stepped(coroutine, functools.partial(as_current_task, task, request))
