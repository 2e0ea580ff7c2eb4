"""Which body is running, for `current_job()`."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from .event_loops import in_event_loop, running_loop


def running_coroutine() -> object:
    return asyncio.current_task() if in_event_loop() else None


class Body:
    """The block in which a body runs. Its job is made only if the body asks for it."""

    job: Any = None

    def __init__(
        self, make_job: Callable[[], Any], *, is_direct: bool = False, is_async: bool = False
    ) -> None:
        self.make_job = make_job
        #: The task was called as a function.
        self.is_direct = is_direct
        self.called_from = None if is_async else running_coroutine()
        #: A loop that the job's thread has, as under Playwright. It awaits nothing for the job.
        self.loop_around = None if is_direct else running_loop()

    def get_job(self) -> Any:
        if self.job is None:
            self.job = self.make_job()
            self.job.called_from = self.called_from
        return self.job

    def __enter__(self) -> None:
        self.token = running_body.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        running_body.reset(self.token)
        if self.job is not None:
            self.job.finish(error)


running_body: ContextVar[Body | None] = ContextVar("running_body", default=None)
