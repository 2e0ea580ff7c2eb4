"""Stopping the bodies that must not go on. It never waits for the ledger or the broker."""

import logging
import time
from functools import partial
from typing import Any

from celery.exceptions import TimeLimitExceeded, WorkerLostError

from ..integrations import pools
from ..integrations.shutdown import is_shutting_down
from ..ledger import recovery
from ..threads import Ticker
from .abandoned import Abandoned, CutOff, Stopped
from .holdings import Holding, Holdings

logger = logging.getLogger("celery_reliable")

_TICK, _IDLE_TICK = 0.05, 0.2
#: Seconds that Celery has to report a process's end, which it does with its exit status.
_FOR_CELERY = 1.0
#: Seconds that a stopped greenlet has for its ``finally`` blocks.
_TO_CLEAN_UP = 3.0


class Watchdog:
    def __init__(self, pool: Any, holdings: Holdings, abandoned: Abandoned) -> None:
        self.pool, self.holdings, self.abandoned = pool, holdings, abandoned
        #: Since when the processes of these holdings have been gone.
        self.gone: dict[str, float] = {}
        self.ticker = Ticker("reliable-watchdog", self._tick)

    def stop(self) -> None:
        self.ticker.stop()

    def _tick(self) -> float:
        try:
            now = time.monotonic()  # first, so that the notices are at least as new
            running = [each for each in self.holdings.started() if not each.is_done]
            left = [each for each in running if self.abandoned.has_left(each)]
            self.gone = {each.key: self.gone.get(each.key, now) for each in left}
            for holding in running:
                self._check(holding, now)
        except Exception:
            logger.exception("The watchdog skips a turn")
        return _TICK if self.holdings.all else _IDLE_TICK

    def _check(self, holding: Holding, now: float) -> None:
        used = holding.time_used(now)
        if holding.key in self.gone:
            if now - self.gone[holding.key] > _FOR_CELERY:
                lost = WorkerLostError("its pool process has ended")
                self.abandoned.add(holding, Stopped() if is_shutting_down() else lost)
        elif holding.stopped:
            if pools.is_prefork(self.pool) and now - holding.stopped[1] >= pools.TERM_GRACE:
                pools.end_process(holding.runner, at_once=True)
            elif pools.is_gevent(self.pool) and now - holding.stopped[1] >= _TO_CLEAN_UP:
                self._stop_again(holding, holding.stopped[0], now)
        elif holding.in_body and holding.must_end:
            self._stop(holding, holding.must_end, now)
        elif holding.in_body and _may_pass_on(holding, now):
            self._stop(holding, CutOff(), now)
        elif holding.hard_limit and used >= holding.hard_limit:
            self._stop(holding, TimeLimitExceeded(holding.hard_limit), now)
        elif (limit := holding.soft_limit) and used >= limit:
            holding.soft_limit = None
            pools.signal_soft_limit(holding.runner)
            if request := holding.request():
                self.abandoned.background.add(partial(request.on_timeout, True, limit))

    def _stop_again(self, holding: Holding, why: BaseException, now: float) -> None:
        """A bare ``except`` swallows what ends a greenlet."""
        if holding.in_body and isinstance(why, Stopped):
            holding.stopped = (why, now)
            pools.raise_in(holding.runner, partial(_error_for, holding, False))

    def _stop(self, holding: Holding, why: Exception, now: float) -> None:
        is_late = isinstance(why, TimeLimitExceeded)
        self.holdings.read()  # or the signal might reach its process's next job
        if holding.is_done or (holding.paused_at if is_late else not holding.in_body):
            return
        holding.stopped, job_id = (why, now), holding.claim_request.job_id
        if pools.is_prefork(self.pool):
            # They would go on with the body's work, beside the job that gets its keys next.
            programs = [] if is_late else pools.descendants(holding.runner)
            pools.end_process(holding.runner, at_once=False)
            for pid in programs:
                pools.end_process(pid, at_once=True)
            self.abandoned.add(holding, why)
        elif pools.is_gevent(self.pool):
            pools.raise_in(holding.runner, partial(_error_for, holding, is_late))
        else:
            logger.error("This pool cannot stop the body of job %r, though %s", job_id, why)
            return
        if not is_late:
            logger.warning("The body of job %r is stopped, because %s", job_id, why)


def _error_for(holding: Holding, is_late: bool) -> BaseException | None:
    if is_late and not (holding.is_done or holding.paused_at):
        return pools.greenlet_error(holding.hard_limit)
    if not is_late and holding.in_body:
        return pools.greenlet_error(None)
    holding.stopped = None
    return None


def _may_pass_on(holding: Holding, now: float) -> bool:
    """Whether another job may soon get what this one has to itself."""
    if (claim := holding.claim) is None or not claim.kinds:
        return False
    time_to_stop = max(claim.lease / 5, 3 * pools.TERM_GRACE)
    is_overdue = now > holding.renewed_at + claim.lease - time_to_stop
    return is_overdue and recovery.must_stop_if_cut_off(claim.kinds)
