"""Work that the consumer's thread must not wait for."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from ..db.connections import close_djangos
from ..integrations.protocols import App

logger = logging.getLogger("celery_reliable")

#: Returns true to be called again shortly.
BackgroundTask = Callable[[], object]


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
            except Exception as error:
                logger.warning("Leaving this to the sweeper: %r", error, exc_info=True)
        close_djangos()
