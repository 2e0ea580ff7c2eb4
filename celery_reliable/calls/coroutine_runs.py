"""Running a coroutine to its end from a body's thread.

As under asgiref's ``async_to_sync``, the loop has a thread of its own, and ``sync_to_async`` comes
back to the body's. But time limits are raised in the body's thread, and there ``async_to_sync``
would return and leave the coroutine running.
"""

import asyncio
import contextvars
import math
import sys
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from celery import exceptions

from ..exceptions import GiveUp, RetryAfter, Snooze
from ..integrations.coroutines import current_calls
from ..integrations.sync_threads import outer_thread, set_outer_thread
from ..integrations.worker import is_process_told_to_exit
from .errors import FINAL
from .loop_threads import SyncWork, close_connections_of_helpers, start_real_thread

AnyCoroutine = Coroutine[Any, Any, Any]

#: Seconds that a coroutine has to clean up when its process is ending.
_AT_EXIT = 1.0
_STEERING = (exceptions.TaskPredicate, exceptions.SoftTimeLimitExceeded, GiveUp, RetryAfter, Snooze)


class _SoftLimit(exceptions.SoftTimeLimitExceeded, asyncio.CancelledError):  # type: ignore[misc]
    """A body catches it as usual, and asyncio stops whatever the body was waiting for."""


class CoroutineRun:
    asyncio_task: "asyncio.Task[Any] | None" = None
    value: Any = None
    error: BaseException | None = None
    #: What was raised in the body's thread. The coroutine may get over the first, not the second.
    soft_limit: BaseException | None = None
    stop: BaseException | None = None
    has_ended = is_limit_due = False
    leave_at = math.inf

    def __init__(self, coroutine: AnyCoroutine) -> None:
        self.coroutine, self.work, self.calls = coroutine, SyncWork(), current_calls()

    def result(self) -> Any:
        start = [partial(contextvars.copy_context().run, self._run_loop)]
        outer = outer_thread()
        try:
            while start or self._goes_on():
                try:
                    if start:
                        start_real_thread(start.pop())
                    while self._goes_on():
                        self._serve()
                except BaseException as error:
                    if isinstance(error, RuntimeError) and self.asyncio_task is None:
                        raise  # there is no thread to be had
                    self._interrupt(error)
        finally:
            self.work.is_closed = True
            set_outer_thread(outer)  # asgiref 3.8 shares it with the loop's context
        if (ending := self.stop or self.error) is None:
            return self.value
        if isinstance(ending := _out_of_group(ending), _SoftLimit) and self.soft_limit:
            raise self.soft_limit.with_traceback(ending.__traceback__)
        raise ending

    def _goes_on(self) -> bool:
        return not self.has_ended and time.monotonic() < self.leave_at

    def _serve(self) -> None:
        if not self.work.calls:
            self.work.wait()
            return
        future, call = self.work.calls[0]  # it stays there, for `_interrupt` to answer
        if future.set_running_or_notify_cancel():
            try:
                value = call()
            except BaseException as error:
                if _is_exit(error) or _ends_greenlet(error):
                    raise
                future.set_exception(error)
            else:
                future.set_result(value)
        self.work.calls.popleft()

    def _interrupt(self, error: BaseException) -> None:
        if isinstance(error, exceptions.SoftTimeLimitExceeded):
            self.soft_limit, self.is_limit_due = error, True
        else:
            self.stop = self.stop or error
        if _is_exit(error):
            self.leave_at = min(self.leave_at, time.monotonic() + _AT_EXIT)
        if running := self.asyncio_task:
            with suppress(RuntimeError):  # its loop has closed
                running.get_loop().call_soon_threadsafe(running.cancel)
        calls = self.work.calls
        if calls and (calls[0][0].running() or calls[0][0].done()):
            future, _ = calls.popleft()
            if not future.done():
                future.set_exception(asyncio.CancelledError())

    def _run_loop(self) -> None:
        try:
            with self.calls():
                asyncio.run(self.run_body())
        except BaseException as error:  # a SystemExit in any of its tasks ends the loop
            self.error = error
        finally:
            self.has_ended = True
            self.work.wake()

    async def run_body(self) -> None:
        set_outer_thread(self.work)
        close_connections_of_helpers()
        try:
            # On its way back, this makes asgiref's locals, such as the language, this thread's.
            await sync_to_async(lambda: None)()
            self.asyncio_task = asyncio.current_task()
            if self.stop or self.soft_limit:
                raise self.stop or _SoftLimit()
            self.value = await stepped(self.coroutine, translate=self._as_soft_limit)
        except BaseException as error:
            self.error = error
        finally:
            self.coroutine.close()

    def _as_soft_limit(self, error: BaseException) -> BaseException:
        if not (self.is_limit_due and isinstance(error, asyncio.CancelledError)) or self.stop:
            return error
        self.is_limit_due = False
        if self.asyncio_task:
            self.asyncio_task.uncancel()
        return _SoftLimit()


@types.coroutine
def stepped(
    coroutine: AnyCoroutine,
    around: Callable[[], AbstractContextManager[object]] = nullcontext,
    translate: Callable[[BaseException], BaseException] = lambda error: error,
) -> Generator[Any, Any, Any]:
    """Await it, with a block `around` each stretch between two of its waits."""
    resume = partial(coroutine.send, None)
    while True:
        try:
            with around():
                awaited = resume()
        except StopIteration as end:
            return end.value
        try:
            resume = partial(coroutine.send, (yield awaited))
        except BaseException as error:
            resume = partial(coroutine.throw, translate(error))


def _is_exit(error: BaseException) -> bool:
    orders = (KeyboardInterrupt, exceptions.WorkerShutdown, exceptions.WorkerTerminate)
    return isinstance(error, orders) or (
        isinstance(error, SystemExit) and is_process_told_to_exit()
    )


def _ends_greenlet(error: BaseException) -> bool:
    gevent = sys.modules.get("gevent")
    return bool(gevent and isinstance(error, gevent.Timeout | gevent.GreenletExit))


def _out_of_group(error: BaseException) -> BaseException:
    """A ``TaskGroup`` wraps what is raised in it, also what decides the course of the job."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    members = [_out_of_group(each) for each in error.exceptions]
    deciding = [each for each in members if not isinstance(each, Exception)] or [
        each for each in members if isinstance(each, _STEERING) or hasattr(each, FINAL)
    ]
    return deciding[0] if deciding else error
