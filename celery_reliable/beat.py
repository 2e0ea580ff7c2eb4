"""The beat scheduler. There is no leader, so run as many beats as you like."""

import logging
import os
import time
from contextlib import suppress
from typing import Any

from celery.beat import Scheduler
from celery.utils.nodenames import gethostname

from .broker.publisher import publisher
from .checks import require_ready
from .db.connections import UNAVAILABLE, close_private, private
from .ledger import processes, schedules
from .maintenance.sweeper import Sweeper
from .models import Process
from .policy.grace import Grace
from .scheduling import ticking
from .scheduling.asking import Asker
from .scheduling.declared import Declared
from .scheduling.entries import read_entries
from .scheduling.fires import Fire

logger = logging.getLogger("celery_reliable")

#: Seconds between looks at the table. The shortest is also the pace while a due row is locked.
SHORTEST_SLEEP, LONGEST_SLEEP = 0.1, 1.0
_RECONCILE_EVERY = 3


class DatabaseScheduler(Scheduler):  # type: ignore[misc]
    max_interval = LONGEST_SLEEP
    sweeper: Sweeper | None = None
    closed = ticking = False

    def setup_schedule(self) -> None:
        """Not called on the lazy scheduler that Celery builds for its banner."""
        self.entries = read_entries(self.app)
        self.declared = Declared(self.app, self.entries)
        self.asker = Asker(self.app, self.entries, self.apply_entry)
        require_ready(self.app)
        self.id = os.urandom(16).hex()
        self.name = f"beat-{os.getpid()}@{gethostname()}"
        self.reconciled_at = -float("inf")
        self.grace = Grace(time.monotonic())
        self.sweeper = Sweeper(self.app, self.name, Process.BEAT)
        self.sweeper.start()

    def tick(self, *args: Any, **kwargs: Any) -> float:
        if self.closed:  # the signal handler's SystemExit was lost in a rollback
            raise SystemExit
        self.ticking = True
        try:
            with private():
                pause = self._tick()
            self.grace.contact(time.monotonic())
        except Exception as error:  # it would end beat
            if not self.grace.failed:
                outage = isinstance(error, UNAVAILABLE)
                logger.warning("Beat is waiting: %r", error, exc_info=not outage)
            self.grace.failure()
            return LONGEST_SLEEP / 2
        finally:
            self.ticking = False
        return pause

    def _tick(self) -> float:
        self.app.set_current()  # rows take its zone, and any Celery() that is made takes its place
        if time.monotonic() - self.reconciled_at >= _RECONCILE_EVERY:
            holding = self.declared.holding
            processes.report(self.id, Process.BEAT, self.name, holding, {"role": Process.BEAT})
            settled = self.grace.allows(processes.silence_limit(), time.monotonic())
            self.declared.reconcile(may_retire=settled)
            self.reconciled_at = time.monotonic()
        outlook = schedules.outlook(list(self.entries))
        read_at = time.monotonic()
        wait = LONGEST_SLEEP
        if outlook.next_fire_at:
            wait = min(wait, (outlook.next_fire_at - outlook.now).total_seconds())
        worked = (
            ticking.fire_due(self.app, self.entries, None, self.apply_entry) if wait <= 0 else 0
        )
        worked += self.asker.fire_due() if wait <= 0 or self.asker.answers else 0
        worked += ticking.review_edited(self.app) if outlook.any_edited else 0
        if worked:
            return 0
        return max(wait - (time.monotonic() - read_at), 0) if wait > 0 else SHORTEST_SLEEP

    def apply_async(self, entry: Any, *args: Any, **kwargs: Any) -> Any:
        """Where ``apply_entry`` leads. The job is stored with the claim of its fire."""
        if isinstance(entry, Fire):
            return entry.build()
        return super().apply_async(entry, *args, **kwargs)

    def close(self) -> None:
        # Celery calls this from its signal handler, where a tick may hold any lock, and then again.
        self.closed = True
        if self.sweeper and not self.ticking:
            self.sweeper.stop()
            with suppress(*UNAVAILABLE), private():
                processes.leave(self.id)
            publisher(self.app).close()
            close_private()

    @property
    def info(self) -> str:
        return "    . schedules -> the celery_reliable_schedule table"
