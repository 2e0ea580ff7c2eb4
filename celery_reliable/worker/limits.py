"""A worker's part in limits: its code's quotas, its bodies' starts, and places it cannot use."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from functools import partial

from ..broker import sending
from ..broker.publisher import publisher
from ..db.connections import close_djangos
from ..db.retries import retry_while_down
from ..db.statements import in_batches
from ..integrations.protocols import App, Task
from ..ledger import dispatch, gates
from ..ledger.claims import Claim
from ..ledger.limits import declared, starts
from ..ledger.limits.starts import Start
from ..maintenance.sweeper import Sweeper
from .holdings import Holding, Holdings

logger = logging.getLogger("celery_reliable")

_TICK, _IDLE_TICK, _FAILING_TICK = 0.025, 0.1, 0.5
#: Seconds after its slot's notice by which a body that is still running has surely begun.
_BEGUN_WITHIN = 0.03
#: Seconds that a job with places waits for a slot before others get a copy. It doubles each time.
_OFFER_AFTER = 0.2
#: Seconds that a starting worker waits for its quotas to be in force.
_START_PATIENCE = 15
_STARTS_PER_WRITE = 50


class LimitWork:
    def __init__(self, app: App, holdings: Holdings, sweeper: Sweeper) -> None:
        self.app, self.holdings, self.sweeper = app, holdings, sweeper
        self.stopped, self.has_tried = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._run, name="reliable-limits", daemon=True)

    def start(self, tasks: Sequence[Task]) -> None:
        """Before the first message, which may be of a job that a lowered limit has no place for."""
        self.fixed = {s: q for task in tasks for s, q in task.reliable.limits.fixed().items()}
        #: Else it only looks now and then for jobs that have any.
        self.has_limits = bool(tasks)
        self.thread.start()
        self.has_tried.wait(_START_PATIENCE)

    def stop(self) -> None:
        self.stopped.set()
        if self.thread.is_alive():
            self.thread.join(2)

    def _run(self) -> None:
        self.app.set_current()
        pause, is_failing = 0.0, False
        while True:
            is_last = self.stopped.wait(pause)
            try:
                self._work()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("Limits cannot be brought up to date just now: %r", error)
                is_failing = True
            self.has_tried.set()
            if is_last:
                break
            is_busy = self.has_limits and self.holdings.all
            pause = _FAILING_TICK if is_failing else _TICK if is_busy else _IDLE_TICK
        close_djangos()

    def _work(self) -> None:
        if self.fixed:
            retry_while_down(partial(declared.declare, self.fixed), patience=0)
            self.fixed = {}
        self._record_starts()
        self._offer_again()

    def _record_starts(self) -> None:
        now, begun = time.monotonic(), self.holdings.begun
        self.holdings.read()
        self.has_limits |= bool(begun)
        known = []
        for _ in range(len(begun)):
            holding, claim, at = entry = begun.popleft()
            if (by := holding.body_ended_at or at + _BEGUN_WITHIN) <= now:
                known.append((claim, by))
            else:
                begun.append(entry)

        def record(some: Sequence[tuple[Claim, float]]) -> None:
            woken = starts.record([Start(c.number, c.token, time.monotonic() - t) for c, t in some])
            if woken is not None:
                self.sweeper.wake()  # the next place may be free sooner than it means to look
                sending.send_woken(self.app, woken)

        # One that is not recorded counts as a start at the end of its first lease.
        for some in in_batches(known, _STARTS_PER_WRITE):
            retry_while_down(partial(record, some), patience=0)

    def _offer_again(self) -> None:
        """Celery prefetches for slots that are busy, while another worker's may be free."""
        now, depths = time.monotonic(), {}
        for holding in list(self.holdings.queued.values()):
            if not gates.is_shared(holding.claim_request.kinds) or holding.mark.get("follow_up"):
                continue
            offers = holding.mark.get("offers", 0)
            if holding.offer_again_at:
                if holding.offer_again_at > now or not publisher(self.app).usable:
                    continue
                if (route := _route(holding)) not in depths:
                    depths[route] = publisher(self.app).depth(*route)
                if not depths[route]:  # or no worker is idle
                    holding.offer_again_at = math.inf
                    retry_while_down(partial(self._send_copy, holding, offers + 1), patience=0)
                    continue
            holding.offer_again_at = now + _OFFER_AFTER * 2 ** min(offers, 20)

    def _send_copy(self, holding: Holding, offers: int) -> None:
        request = holding.claim_request
        sending.publish(self.app, dispatch.copy_if_sent(request.job_id, request.revision, offers))


def _route(holding: Holding) -> tuple[str, int]:
    info = request.delivery_info if (request := holding.request()) else {}
    return holding.mark["queue"], int(info.get("priority") or 0)
