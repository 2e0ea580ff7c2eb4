"""The sweeper runs in every worker and beat, and is safe in any number."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from celery.exceptions import WorkerLostError

from ..broker import dispatch
from ..broker.publisher import BrokerAway
from ..conf import settings
from ..db.clock import Now
from ..db.connections import UNAVAILABLE, close_djangos, close_stale, private
from ..enqueue import calls
from ..ledger import agenda, breakers, due, lines, processes, recovery, retention
from ..ledger.agenda import BATCH, Agenda
from ..ledger.rows import rules_or_safest
from ..models import Job, Process, State
from ..policy.grace import Grace
from .background import BackgroundTasks as Chores
from .lost import LostSearch

logger = logging.getLogger("celery_reliable")

#: Seconds between looks at the ledger. The longest keeps an idle worker under two queries a second.
SHORTEST_SLEEP, LONGEST_SLEEP = 0.02, 0.65
_STUCK_SLEEP = 0.1
_PURGE_EVERY = 300


class _Routine:
    """Long work that is done a step at a time, so that it never holds up what is due."""

    def __init__(
        self, steps: Callable[[], Iterator[object]], period: Callable[[], float], wait: float
    ) -> None:
        self.steps, self.period = steps, period
        self.next_at = time.monotonic() + wait
        self.running: Iterator[object] | None = None
        self.rounds = 0

    def step(self) -> bool:
        """Returns whether there is more to do now."""
        if self.running is None and time.monotonic() < self.next_at:
            return False
        running, self.running = self.running or self.steps(), None
        try:
            for _ in running:
                self.running = running
                return True
        finally:
            self.next_at = time.monotonic() + self.period()
        self.rounds += 1
        return False


class Sweeper:
    def __init__(self, app: Any, name: str, running_jobs: Callable[[], list[str]] = list) -> None:
        self.app, self.name, self.running_jobs = app, name, running_jobs
        self.id = os.urandom(16).hex()
        self.lost = LostSearch(app)
        self.grace = Grace(time.monotonic())
        self.woken = threading.Event()
        self.stopped = False
        self.reported_at = -float("inf")
        self.search = _Routine(self.lost.search, lambda: settings().lease / 2, 0)
        # At once, so that a process that lives for less than a period purges too.
        self.tidying = _Routine(self._tidy, self._tidy_period, 0)
        self.burying = _Routine(
            processes.remove_dead, processes.silence_limit, processes.silence_limit()
        )
        self.thread = threading.Thread(target=self.run, name="reliable-sweeper", daemon=True)
        #: A result backend that is down blocks for long, so it gets a thread of its own.
        self.backend_tasks = Chores("reliable-backend")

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
            plan = agenda.read()
            read_at = time.monotonic()
            self._report(plan)
            done = self._do(plan)
            searching = plan.any_sent or self.search.running
            routines = [self.tidying, self.burying, *([self.search] if searching else [])]
            unfinished = [self._guarded(routine.step) for routine in routines]
        if done >= BATCH or any(unfinished):
            return 0
        if done:
            return SHORTEST_SLEEP
        now = time.monotonic()
        pause = min(
            LONGEST_SLEEP, max(self.search.next_at - now, 0) if searching else LONGEST_SLEEP
        )
        if (wait := plan.seconds_to_next()) is not None:
            # What was due and is still undone is locked, or waits for the broker.
            pause = min(pause, wait - (now - read_at) if wait > 0 else _STUCK_SLEEP)
        return max(pause, SHORTEST_SLEEP)

    def _report(self, plan: Agenda) -> None:
        # While jobs run, only a write proves that workers could have renewed their leases.
        if plan.any_claimed or time.monotonic() - self.reported_at >= processes.REPORT_EVERY:
            processes.report(self.id, Process.SWEEPER, self.name, self.running_jobs())
            self.reported_at = time.monotonic()
        self.grace.contact(time.monotonic())

    def _do(self, plan: Agenda) -> int:
        """Returns how many jobs were moved."""
        done = 0
        if plan.any_lease_expired:
            done += self._each(self._recover, self._expired_claims())
        if plan.reached(plan.next_expiry):
            done += self._each(due.end_overdue, agenda.expired_jobs())
        if plan.reached(plan.next_max_wait):
            done += self._each(due.end_overdue, agenda.held_too_long())
        if plan.any_turn_over:
            done += self._each(lines.advance, lines.unpassed().order_by("turn_over")[:BATCH])
        if plan.reached(plan.next_breaker_check):
            self._each(breakers.tend, agenda.breakers_to_tend())
        elif not done and not plan.reached(plan.next_due):
            return 0
        return done + (self._guarded(partial(dispatch.send_due, self.app)) or 0)

    def _expired_claims(self) -> list[tuple[str, str]]:
        rows = list(
            recovery.expired().order_by("wake_at").values_list("pk", "token", "lease")[:BATCH]
        )
        return [(pk, token or "") for pk, token, lease in rows if self._may_recover(lease)]

    def _may_recover(self, lease: float) -> bool:
        return self.grace.allows(min(lease, settings().lease), time.monotonic())

    def _recover(self, claim: tuple[str, str]) -> Job | None:
        job = recovery.recover_expired(*claim)
        self.grace.contact(time.monotonic())
        self.crashed(job)
        return job

    def crashed(self, job: Job | None) -> None:
        """A job that now backs off should show RETRY, and no attempt is left to store that."""
        if job is None or job.state != State.PENDING or job.due_at <= job.now:
            return
        self.wake()
        task = self.app.tasks.get(job.task)
        if task and rules_or_safest(job).watched and calls.stores(task, None, errors=True):
            self.backend_tasks.add(partial(self._show_retry, task, job))

    def _show_retry(self, task: Any, job: Job) -> None:
        with private():
            waiting = Job.objects.filter(pk=job.pk, state=State.PENDING, due_at__gt=Now(1)).exists()
        if waiting:
            task.backend.mark_as_retry(job.pk, WorkerLostError(job.error))
            close_stale()

    def _each(self, action: Callable[[Any], object], items: Iterable[Any]) -> int:
        return sum(bool(self._guarded(partial(action, item))) for item in list(items))

    def _guarded(self, step: Callable[[], Any]) -> Any:
        """One bad row never stops the rest."""
        try:
            return step()
        except BrokerAway:
            return None
        except UNAVAILABLE:
            raise
        except Exception:
            logger.exception("The sweeper skips a step")
            return None

    def _tidy(self) -> Iterator[object]:
        config = settings()
        yield from retention.purge_jobs(retention.ages(config.retention, config.gave_up_retention))
        yield from retention.purge_the_rest()

    def _tidy_period(self) -> float:
        ages = retention.ages(settings().retention, settings().gave_up_retention)
        return max(min([_PURGE_EVERY, *ages.values()]), 1)
