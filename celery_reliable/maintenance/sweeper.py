"""The sweeper runs in every worker and beat, and is safe in any number."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from celery.exceptions import WorkerLostError

from ..broker import sending
from ..broker.publisher import BrokerUnreachable, publisher
from ..conf import settings
from ..db.clock import Now
from ..db.connections import UNAVAILABLE, close_djangos, close_stale, private
from ..enqueue import calls
from ..enqueue.inbox import InboxReader
from ..integrations.protocols import App, Task
from ..ledger import processes
from ..ledger.dispatch import Outgoing
from ..ledger.pauses import SentSearch
from ..ledger.rows import rules_or_safest
from ..models import Job, Process, State
from ..policy.grace import Grace
from . import duties, full_broker
from .background import BackgroundTasks
from .duties import DueWork, Routine, Sweep
from .lost import LostSearch

logger = logging.getLogger("celery_reliable")

#: Seconds between looks at the ledger. The longest keeps an idle worker under two queries a second.
SHORTEST_SLEEP, LONGEST_SLEEP = 0.02, 0.65
#: The second is longer, because each look then passes over all the jobs that have no room.
_STUCK_SLEEP, _FULL_SLEEP = 0.1, 0.4
#: Seconds that a routine may take before the other duties have their turn again.
_SLICE = 0.1


class _Progress:
    """Of one routine."""

    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        self.next_at = time.monotonic() + (routine.period() if routine.waits_first else 0)
        self.running: Iterator[object] | None = None
        self.rounds = 0

    def advance(self, sweep: Sweep) -> bool:
        """Returns whether there is more to do now."""
        if self.running is None and time.monotonic() < self.next_at:
            return False
        running, self.running = self.running or self.routine.steps(sweep), None
        deadline = time.monotonic() + _SLICE
        try:
            for _ in running:
                if time.monotonic() > deadline:
                    self.running = running
                    return True
        finally:
            self.next_at = time.monotonic() + self.routine.period()
        self.rounds += 1
        return False


class Sweeper(Sweep):
    def __init__(self, app: App, name: str, role: str = "sweeper") -> None:
        self.app, self.name, self.role = app, name, role
        self.id = os.urandom(16).hex()
        self.lost = LostSearch(app)
        self.paused = SentSearch()
        self.inbox = InboxReader(app)
        self.grace = Grace(time.monotonic())
        self.woken = threading.Event()
        self.stopped = False
        self.described_at = -float("inf")
        self.routines = {routine.name: _Progress(routine) for routine in duties.ROUTINES}
        self.search = self.routines[duties.SEARCH.name]
        self.thread = threading.Thread(target=self.run, name="reliable-sweeper", daemon=True)
        #: A result backend that is down blocks for long, so it gets a thread of its own.
        self.backend_tasks = BackgroundTasks("reliable-backend", app)

    def running_jobs(self) -> list[str]:
        return []

    def about(self) -> processes.About:
        return {"role": self.role}

    def keep_leases(self) -> None:
        """In a worker, stands in for a heartbeat that has no connection."""

    def start(self) -> None:
        self.thread.start()

    def stop(self) -> None:
        self.stopped = True
        self.wake()
        self.thread.join(5)
        self.backend_tasks.finish(2)  # a follow-up that this cuts short is recovered

    def wake(self) -> None:
        self.woken.set()

    def run(self) -> None:
        self.app.set_current()
        self.grace = Grace(time.monotonic())
        while not self.stopped:
            self.woken.clear()
            pause = LONGEST_SLEEP
            try:
                pause = self.sweep()
            except Exception as error:
                if not self.grace.failed:
                    outage = isinstance(error, UNAVAILABLE)
                    logger.warning("The sweeper is waiting: %r", error, exc_info=not outage)
                self.grace.failure()
            if pause:
                time.sleep(SHORTEST_SLEEP)
                self.woken.wait(pause - SHORTEST_SLEEP)
        with suppress(*UNAVAILABLE), private():
            processes.leave(self.id)
        close_djangos()

    def sweep(self) -> float:
        """One bounded pass. Returns how long to sleep."""
        with private():
            self.keep_leases()
            work = duties.read_due_work()
            read_at = time.monotonic()
            self._report(work)
            done = duties.do_due(self, work)
            searching = work.any_sent or self.search.running
            unfinished = [
                self.guarded(partial(each.advance, self))
                for each in self.routines.values()
                if each.running or each.routine.is_needed(work)
            ]
        if done >= duties.BATCH or any(unfinished):
            return 0
        if done:  # which may have made more work due
            return SHORTEST_SLEEP
        now = time.monotonic()
        pause = min(
            LONGEST_SLEEP, max(self.search.next_at - now, 0) if searching else LONGEST_SLEEP
        )
        if (wait := work.seconds_to_next()) is not None:
            # What was due and is still undone is locked, or waits for the broker.
            stuck = _FULL_SLEEP if publisher(self.app).room.full else _STUCK_SLEEP
            pause = min(pause, wait - (now - read_at) if wait > 0 else stuck)
        return max(pause, SHORTEST_SLEEP)

    def _report(self, work: DueWork) -> None:
        # While jobs run, only a write proves that workers could have renewed their leases.
        is_due = time.monotonic() - self.described_at >= processes.REPORT_EVERY
        if work.any_claimed or is_due:
            about = self.guarded(self.about) if is_due else None
            processes.report(self.id, Process.SWEEPER, self.name, self.running_jobs(), about)
            if is_due:
                self.described_at = time.monotonic()
        self.grace.contact(time.monotonic())

    @property
    def can_send(self) -> bool:  # type: ignore[override]
        return publisher(self.app).usable

    def full_queues(self) -> set[str]:
        return publisher(self.app).full_queues()

    def make_room(self) -> Iterator[float]:
        return full_broker.make_room(self.app)

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        sending.publish(self.app, outgoing)

    def search_for_lost(self) -> Iterator[object]:
        return self.lost.search()

    def inbox_reader(self) -> InboxReader:
        return self.inbox

    def hold_paused(self) -> Iterator[object]:
        return self.paused.hold()

    def may_recover(self, lease: float) -> bool:
        return self.grace.allows(min(lease, settings().lease), time.monotonic())

    def recovered(self, job: Job | None) -> None:
        self.grace.contact(time.monotonic())
        self.crashed(job)

    def crashed(self, job: Job | None) -> None:
        """A job that now backs off should show RETRY, and no attempt is left to store that."""
        if job is None or job.state != State.PENDING or job.due_at <= job.now:
            return
        self.wake()
        task = self.app.tasks.get(job.task)
        if task and rules_or_safest(job).watched and calls.stores(task, None, errors=True):
            self.backend_tasks.add(partial(self._show_retry, task, job))

    def _show_retry(self, task: Task, job: Job) -> None:
        with private():
            waiting = Job.objects.filter(
                number=job.number, state=State.PENDING, due_at__gt=Now(1)
            ).exists()
        if waiting:
            task.backend.mark_as_retry(job.id, WorkerLostError(job.error))
            close_stale()

    def guarded(self, step: Callable[[], Any]) -> Any:
        """One bad row never stops the rest."""
        try:
            return step()
        except BrokerUnreachable:
            return None
        except UNAVAILABLE:
            raise
        except Exception:
            logger.exception("The sweeper skips a step")
            return None
