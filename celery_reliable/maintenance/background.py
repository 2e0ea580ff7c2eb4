"""Work that the consumer's thread must not wait for."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

from ..db.connections import UNAVAILABLE, close_djangos
from ..db.retries import is_locked_out, retry_while_down
from ..integrations.protocols import App

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

#: Returns true to be called again shortly, as it is if the database fails it.
BackgroundTask = Callable[[], object]


def unless_locked(step: Callable[[], T]) -> T:
    """`retry_while_down` for a background task. They keep their order through an outage."""
    while True:
        try:
            return retry_while_down(step, patience=0)
        except UNAVAILABLE as error:
            if is_locked_out(error):
                raise
            time.sleep(0.25)


class BackgroundTasks:
    def __init__(self, name: str, app: App) -> None:
        self.app = app
        self.queue: SimpleQueue[BackgroundTask | None] = SimpleQueue()  # safe in a signal handler
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def add(self, work: BackgroundTask) -> None:
        self.queue.put(work)

    def finish(self, timeout: float) -> None:
        self.queue.put(None)
        self.thread.join(timeout)

    def _run(self) -> None:
        self.app.set_current()
        closing = False
        while not (closing and self.queue.empty()):
            work = self.queue.get()
            if work is None:
                closing = True
                continue
            try:
                if work() is True:
                    time.sleep(0.01)
                    self.queue.put(work)
            except UNAVAILABLE:  # such as a locked row, which must not hold up the rest
                time.sleep(0.1)
                self.queue.put(work)
            except Exception as error:
                logger.warning("Leaving this to the sweeper: %r", error, exc_info=True)
        close_djangos()
