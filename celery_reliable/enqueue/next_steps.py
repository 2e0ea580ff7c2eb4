"""Telling a canvas's next step from a call that someone makes.

A next step has no caller. So it belongs to no caller's transaction, nobody would hear of an error
in it, and it may be sent twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..calls.canvas import step_with_id, task_names
from ..integrations.protocols import Request, Task
from ..integrations.state import get_current_task


class _Sending(NamedTuple):
    request: Request | None
    #: The task that was current at the start.
    task: Task | None
    in_transaction: bool


#: Not Celery's current task, which a helper task or ``sync_to_async`` hides.
running_attempt: ContextVar[Any] = ContextVar("running_attempt", default=None)
_sending: ContextVar[_Sending | None] = ContextVar("sending", default=None)


@contextmanager
def sending(request: Request | None, *, in_transaction: bool = False) -> Iterator[None]:
    """Calls in this block follow `request`, or with None are user code's own.

    With `in_transaction` they join the transaction that we have opened.
    """
    token = _sending.set(_Sending(request, get_current_task(), in_transaction))
    try:
        yield
    finally:
        _sending.reset(token)


def in_follow_up() -> bool:
    return _sending.get() is not None


def joins_transaction() -> bool:
    return bool((ours := _sending.get()) and ours.in_transaction)


def predecessor(name: str, task_id: str | None, parent_id: str | None) -> Any:
    """The request that this call follows, or None if the call is someone's own."""
    task = get_current_task()
    if (ours := _sending.get()) and ours.task is task:  # else it comes from an errback's code
        return ours.request
    if task is None or getattr(task.request, "reliable_attempt", None) or task.request.is_eager:
        return None
    request = task.request  # a plain task's, whose next steps Celery's tracer sends
    if task_id and step_with_id(request.chord, task_id):
        return request
    if not parent_id or parent_id != request.id:  # a body's calls leave the parent to Celery
        return None
    in_chain = task_id and request.chain is not None  # before 5.7, this step is already off it
    return (
        request if in_chain or name in task_names([request.callbacks, request.errbacks]) else None
    )
