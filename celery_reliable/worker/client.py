"""The worker's client of the ledger. It records the finishes and claims of all slots in one commit.

A commit must not wait for any one job. So a job about which a gate has to be asked, and each job
of a commit that fails, is dealt with alone, on another thread and connection.
"""

import logging
import math
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from ..broker.after_commit import after_success, may_free_others
from ..db.base import BRIEF_LOCK_WAIT
from ..db.connections import POOL_SIZE, UNAVAILABLE, PrivateConnection, connect, private
from ..db.transactions import transaction
from ..execution.slot import succeed_alone
from ..integrations.consumer_thread import ConsumerThread, Waker
from ..integrations.protocols import App, WorkerRequest
from ..integrations.shutdown import is_cold_shutdown
from ..ledger import attempts, claims, gates
from ..ledger.attempts import Success
from ..ledger.claims import Claim
from ..maintenance.background import BackgroundTasks
from ..policy import pace
from .heartbeat import Heartbeat
from .holdings import Holding, Holdings, Offer
from .offers import Offers

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

#: Claims, and finishes, in one commit.
_MOST = 64


class _Finish(NamedTuple):
    holding: Holding
    success: Success
    #: If a slot waits: is told whether the commit has recorded it.
    answer: Future[bool] | None
    at: float


class Client:
    def __init__(
        self,
        app: App,
        holdings: Holdings,
        heartbeat: Heartbeat,
        consumer: ConsumerThread,
        notices: int | None,
    ) -> None:
        self.consumer = consumer
        self.app, self.holdings, self.heartbeat = app, holdings, heartbeat
        self.alone = BackgroundTasks("reliable-alone", app)
        self.offers = Offers(app, holdings, self.alone)
        self.asks: deque[tuple[Holding, Future[None]]] = deque()
        self.finishes: deque[_Finish] = deque()
        #: Successes that are recorded, and whose gates have yet to be looked at.
        self.passed: deque[Claim] = deque()
        self.to_look_at: deque[Claim] = deque()
        self.is_idle = self.is_closed = False
        #: While jobs wait for each other's finishes, none is put off.
        self.hurry_until = 0.0
        self.free_connections = threading.Semaphore(POOL_SIZE)
        self.waker = Waker()
        self.urgent, self.any_news = selectors.DefaultSelector(), selectors.DefaultSelector()
        self.urgent.register(self.waker.reader, selectors.EVENT_READ)
        self.any_news.register(self.waker.reader, selectors.EVENT_READ)
        if notices is not None:
            self.any_news.register(notices, selectors.EVENT_READ)
        holdings.on_success = self._told_of_success
        self.thread = threading.Thread(target=self._run, name="reliable-client", daemon=True)
        self.thread.start()

    @cached_property
    def connection(self) -> PrivateConnection:
        return PrivateConnection(lock_wait=BRIEF_LOCK_WAIT)

    def queue(self, request: WorkerRequest, go_on: Callable[[], None]) -> None:
        """On the consumer's thread. `go_on` passes it to the pool."""
        holdings, can_wait = self.holdings, self.consumer.is_easily_woken
        if holdings.queue(request.holding, go_on if can_wait else None):
            request.release_message()  # so that the broker sends more during the claim
            if not holdings.has_stock():
                self.consumer.after_this_batch(self.waker.wake)
            return
        if self.is_idle and holdings.pace.allowance(time.monotonic()):
            self._wake_from_idle()
        if not can_wait and not is_cold_shutdown():  # or its message goes back to the broker
            go_on()

    def claim(self, key: str) -> Offer | None:
        """For a slot that waits."""
        holding = self.holdings.ask_for(key)
        return self.offers.get(holding, self._claim_with_others) if holding else None

    def _claim_with_others(self, holding: Holding) -> None:
        self.asks.append((holding, tried := Future[None]()))
        self.waker.wake()
        tried.result()

    def finish(self, key: str, fields: Sequence[Any]) -> bool:
        """For a slot that waits. False if the claim is lost."""
        holding = self.holdings.all.get(key)
        if not (holding and holding.claim):
            return False
        success = Success(holding.claim, *fields)
        # A commit of its own is sooner than the next of ours, for as long as it need not queue.
        if self.free_connections.acquire(blocking=False):
            try:
                return succeed_alone(self.app, success)
            finally:
                self.free_connections.release()
        if not success.claim.asked:
            self.finishes.append(_Finish(holding, success, answer := Future[bool](), -math.inf))
            self.waker.wake()
            if answer.result():
                return True
        return succeed_alone(self.app, success)

    def _told_of_success(self, holding: Holding, fields: Sequence[Any] | None) -> None:
        if (claim := holding.claim) is None:
            return
        if fields is None:
            self.passed.append(claim)
        else:
            self.finishes.append(_Finish(holding, Success(claim, *fields), None, time.monotonic()))
        if self.is_idle:
            self._wake_from_idle()

    def _wake_from_idle(self) -> None:
        self.is_idle = False
        self.waker.wake()

    def _run(self) -> None:
        self.app.set_current()
        self.heartbeat.wait_until_tried()
        with suppress(Exception):  # it is tried again, and reported, when there is work
            connect()
            connect(self.connection)
        while not self.is_closed:
            try:
                self._work()
                self._wait()
            except Exception:
                logger.exception("The worker's client of the ledger skips a turn")
                time.sleep(0.1)
        if "connection" in vars(self):
            self.connection.discard()

    def _work(self) -> None:
        now = time.monotonic()
        self.holdings.read()
        self.offers.give_back_unstarted(now)
        asks, finishes = _some(self.asks), [] if self._gathering(now) else _some(self.finishes)
        ahead = self.holdings.next_to_claim(now, _MOST)
        done: set[int] = set()
        try:
            grouped = [each.success for each in finishes if not each.success.claim.asked]
            if grouped or asks or ahead:
                done = self._commit(grouped, [holding for holding, _ in asks], ahead)
        finally:
            for holding in ahead:
                holding.is_kept_back = False
                holding.turn.release()
            if ahead and self.consumer.is_easily_woken:
                self.consumer.call(partial(self._pass_on, ahead))
            for _, tried in asks:
                tried.set_result(None)
            for finish in finishes:
                self._finished(finish, finish.success.claim.number in done)
        if passed := _some(self.passed):
            self.to_look_at += passed
            self.alone.add(self._look_at_gates)
        if self.heartbeat.is_failing:
            with suppress(Exception), private(self.connection):
                self.heartbeat.beat()

    def _gathering(self, now: float) -> float:
        """Seconds for which finishes wait for more. A limit's places pass on fastest together."""
        if not (
            0 < len(self.finishes) < _MOST and gates.is_shared(self.finishes[0].success.claim.kinds)
        ):
            return 0
        left = min(each.at for each in list(self.finishes)) + pace.GATHER - now
        return left if left > 0 and self.holdings.has_short_job_under_way() else 0

    def _look_at_gates(self) -> None:
        """For all that have come since the last look, as that takes no longer than for one."""
        if (passed := _some(self.to_look_at)) and after_success(self.app, passed):
            self.hurry_until = time.monotonic() + pace.WINDOW

    def _pass_on(self, ahead: list[Holding]) -> None:
        """On the consumer's thread."""
        for holding in ahead:
            if holding.claim and (request := holding.request()):
                request.release_message()
        self.holdings.let_go()

    def _commit(
        self, successes: list[Success], asked: list[Holding], ahead: list[Holding]
    ) -> set[int]:
        """Returns the jobs whose success it has recorded."""
        requests = [each.claim_request for each in asked]
        requests += [each.claim_request._replace(ahead=True) for each in ahead]
        statements = bool(successes) + len({(each.kinds, each.ahead) for each in requests})
        began, found, done = time.monotonic(), None, set()
        try:
            with private(self.connection), transaction() if statements > 1 else nullcontext():
                ended = attempts.succeed(successes) if successes else set()
                claimed = claims.claim_if_open(requests)
            found, done = claimed, ended
        except Exception as error:
            logger.debug("A commit for several jobs has failed: %r", error)
        for holding, request in zip((*asked, *ahead), requests, strict=True):
            if found is None:
                self.offers.may_have_claimed(holding)
            elif isinstance(claim := found.get(request.token), Claim):
                self.offers.claimed(holding, claim, began, ahead=request.ahead)
        return done

    def _finished(self, finish: _Finish, recorded: bool) -> None:
        holding, success, answer, _ = finish
        if recorded and may_free_others(success.claim):
            self.passed.append(success.claim)
        if answer:
            answer.set_result(recorded)
        elif recorded:
            self.holdings.release(holding, is_finishing=False)
        else:
            self.alone.add(partial(self._finish_alone, holding, success))

    def _finish_alone(self, holding: Holding, success: Success) -> bool:
        try:
            succeed_alone(self.app, success, patience=0)
        except UNAVAILABLE:
            return True
        except Exception:  # its lease will run out
            logger.exception("The success of job %r cannot be recorded", success.claim.job_id)
        self.holdings.release(holding, is_finishing=False)
        return False

    def _wait(self) -> None:
        if self.asks or len(self.finishes) >= _MOST:
            return
        self.holdings.read()
        if self.holdings.has_stock() and time.monotonic() > self.hurry_until:
            events = self.urgent.select(pace.LINGER)
        else:
            self.is_idle = True
            gathering = self._gathering(now := time.monotonic())
            has_finishes = self.finishes and not gathering
            has_work = has_finishes or self.passed or self.holdings.has_one_to_claim(now)
            pause = gathering or (pace.LIFE / 5 if self.holdings.offered else self.heartbeat.period)
            events = [] if has_work else self.any_news.select(pause)
            self.is_idle = False
        if events:
            self.waker.clear()

    def close(self, *, patience: float) -> None:
        """Record what has finished and give back the rest. Leases cover what is left undone."""
        give_up_at = time.monotonic() + patience
        while True:
            self.offers.give_back_unstarted(math.inf)
            is_finishing = any(each.is_finishing for each in self.holdings.started())
            has_more = is_finishing or self.holdings.in_hand() or self.passed
            # A warm shutdown waits for its finishes, as it does for its bodies.
            must_wait = is_finishing and not is_cold_shutdown()
            if not (must_wait or (has_more and time.monotonic() < give_up_at)):
                break
            time.sleep(0.01)
        self.is_closed = True
        self.waker.wake()
        self.thread.join(2)
        self.alone.finish(2)
        for closable in (self.urgent, self.any_news, self.waker):
            closable.close()


def _some(waiting: deque[T]) -> list[T]:
    return [waiting.popleft() for _ in range(min(len(waiting), _MOST))]
