"""What a worker knows of the jobs that it has, from their messages' arrival to their end."""

import math
import time
import weakref
from collections import deque
from collections.abc import Callable
from enum import IntEnum, auto
from itertools import islice, takewhile
from threading import Lock
from typing import Any, NamedTuple

from ..execution.slot import Claimed
from ..integrations.protocols import Task, WorkerRequest
from ..integrations.shutdown import is_shutting_down
from ..ledger.claims import Claim, ClaimRequest
from ..policy.pace import Pace
from ..threads import real_lock


class Offer(NamedTuple):
    """A claim that a slot may start on. Times are from the machine's monotonic clock."""

    claimed: Claimed | None
    token: str
    start_by: float


class Notice(IntEnum):
    """What a slot tells without waiting: a tuple of this, a holding's key, the time and more."""

    STARTED = auto()
    #: Only of a job whose start counts against a rate.
    BODY_BEGINS = auto()
    BODY_ENDED = auto()
    #: Record this success. Without a time limit to keep, it also stands for `DONE`.
    FINISHED = auto()
    #: The slot has recorded the success itself.
    SUCCEEDED = auto()
    PAUSED = auto()
    RESUMED = auto()
    DONE = auto()


class Holding:
    """One message of a job. A task id may stand for several."""

    #: Set while its token has a claim, or may have.
    offer: Offer | None = None
    #: A slot has it, so it is too late to claim it ahead.
    is_asked_for = False
    is_kept_back = False
    started_at: float | None = None
    #: The id of the process, or the greenlet, that runs it.
    runner: Any = None
    in_body = False
    body_ended_at: float | None = None
    #: When to see if other workers should get a copy of its message. Only once.
    offer_again_at = 0.0
    #: Its success is on its way to the ledger.
    is_finishing = False
    #: Its slot has nothing more to say.
    is_done = False
    #: It is for the main process to record how it ended.
    is_abandoned = False
    #: Why the ledger says that its body must not go on.
    must_end: Exception | None = None
    #: Why we have ended its body, or would like to, and since when.
    stopped: tuple[BaseException, float] | None = None
    is_timed = False
    soft_limit: float | None = None
    hard_limit: float | None = None
    #: Seconds that it has waited for the ledger, and since when it does so now.
    waited = 0.0
    paused_at: float | None = None

    def __init__(
        self, request: WorkerRequest, claim_request: ClaimRequest, mark: dict[str, Any]
    ) -> None:
        self.key, self.claim_request = claim_request.token, claim_request
        self.task: Task = request.task
        self.mark = mark
        #: Weak until it starts, because Celery drops a request without a word.
        self.request: Callable[[], WorkerRequest | None] = weakref.ref(request)
        #: When the statement was sent that last claimed or renewed it.
        self.renewed_at = time.monotonic()
        #: Held while its claim is being made or given back.
        self.turn = Lock()

    @property
    def claim(self) -> Claim | None:
        claimed = self.offer and self.offer.claimed
        return claimed if isinstance(claimed, Claim) else None

    def time_used(self, now: float) -> float:
        return (self.paused_at or now) - (self.started_at or now) - self.waited


class Holdings:
    def __init__(self) -> None:
        self.lock = real_lock()
        self.all: dict[str, Holding] = {}
        #: In the order in which the pool will get them, those that nobody has tried to claim.
        self.queued: dict[str, Holding] = {}
        #: Those that have an offer, and have not started.
        self.offered: dict[str, Holding] = {}
        #: Those that the next commit is to claim.
        self.chosen: deque[Holding] = deque()
        #: Those that the pool has not been given yet, each with the call that does so.
        self.on_their_way: deque[tuple[Holding, Callable[[], None]]] = deque()
        #: Bodies whose starts have yet to be recorded, each with its claim and when it began.
        self.begun: deque[tuple[Holding, Claim, float]] = deque()
        self.pace = Pace()
        #: Gives the notices that pool processes have sent.
        self.unread: Callable[[], list[Any]] = list
        #: Is given each holding's `FINISHED` and `SUCCEEDED`.
        self.on_success: Callable[[Holding, Any], None] = lambda *_: None

    def add(self, holding: Holding) -> None:
        self.all[holding.key] = holding

    def queue(self, holding: Holding, go_on: Callable[[], None] | None) -> bool:
        """Returns whether it is chosen to be claimed before `go_on` passes it to the pool.

        A slot that got it without its claim would have to ask for that, and wait. This takes no
        lock, because Celery does a cold shutdown in a signal handler, on top of this thread.
        """
        is_next = go_on and not self.queued and holding.mark.get("ahead")
        is_soon = self._room(time.monotonic()) and self.pace.is_short(holding.task.name)
        if is_chosen := bool(is_next and is_soon):
            holding.is_kept_back = True
            self.chosen.append(holding)
        else:
            self.queued[holding.key] = holding
        if go_on:
            self.on_their_way.append((holding, go_on))
        self.let_go()
        return is_chosen

    def let_go(self) -> None:
        """On the consumer's thread, pass on in their order those that are not kept back."""
        while self.on_their_way and not self.on_their_way[0][0].is_kept_back:
            if is_shutting_down():  # the solo pool runs each at once, outside Celery's own check
                return
            self.on_their_way.popleft()[1]()

    def in_hand(self) -> int:
        """How many are about to start."""
        return len(self.offered) + len(self.chosen)

    def clear_queue(self) -> None:
        with self.lock:
            self.queued.clear()

    def started(self) -> list[Holding]:
        self.read()
        return [each for each in list(self.all.values()) if each.started_at]

    def tokens(self) -> set[str]:
        """Of the claims that this worker will see to an end."""
        return {offer.token for each in list(self.all.values()) if (offer := each.offer)}

    def ask_for(self, key: str) -> Holding | None:
        self.read()
        with self.lock:
            self.queued.pop(key, None)
            if holding := self.all.get(key):
                holding.is_asked_for = True
        return holding

    def has_one_to_claim(self, now: float) -> bool:
        with self.lock:
            return bool(self.chosen or self._within_reach(now, 1))

    def next_to_claim(self, now: float, most: int) -> list[Holding]:
        """Those to claim ahead, each with its `turn` taken."""
        with self.lock:
            near = self._within_reach(now, max(most - len(self.chosen), 0))
            found = [self.chosen.popleft() for _ in range(min(len(self.chosen), most))]
            found += [self.queued.pop(each.key) for each in near]
            return [each for each in found if each.mark.get("ahead") and each.turn.acquire(False)]

    def _room(self, now: float) -> int:
        return max(self.pace.allowance(now) - self.in_hand(), 0)

    def _within_reach(self, now: float, most: int) -> list[Holding]:
        """Those that will start soon, and do not wait behind a long task."""
        room = self._room(now)
        if room < self.in_hand():  # several at a time make for fewer statements
            return []
        first = list(islice(self.queued.values(), min(room, most)))  # in one step
        return list(takewhile(lambda each: self.pace.is_short(each.task.name), first))

    def has_short_job_under_way(self) -> bool:
        unfinished = (each for each in list(self.all.values()) if not each.is_finishing)
        return any(self.pace.is_short(each.task.name) for each in unfinished)

    def has_stock(self) -> bool:
        """Whether enough claims are waiting for slots that the next commit can wait for more."""
        return len(self.offered) > 2 * len(self.chosen)

    def set_offer(self, holding: Holding, offer: Offer | None) -> None:
        with self.lock:
            holding.offer = offer
            if offer:
                self.offered[holding.key] = self.all[holding.key] = holding
            else:
                self.offered.pop(holding.key, None)
                self._release_if_over(holding)

    def withdraw(self, holding: Holding) -> bool:
        """Take back an offer whose time is up, or whose slot is gone. False if it has started.

        A slot looks at the clock after it has told of its start. So if no notice has come by the
        time that the offer is over, the slot will not start on it.
        """
        self.read()
        with self.lock:
            if holding.offer is None or holding.started_at:
                return False
            holding.offer = Offer(None, holding.offer.token, -math.inf)
            return True

    def release(self, holding: Holding, **changes: bool) -> None:
        """Forget it, if with these changes nothing is left to do."""
        with self.lock:
            vars(holding).update(changes)
            self._release_if_over(holding)

    def _release_if_over(self, holding: Holding) -> None:
        is_busy = holding.is_finishing or holding.is_abandoned or holding.key in self.offered
        if holding.is_done and not is_busy:
            self.all.pop(holding.key, None)
            self.queued.pop(holding.key, None)
            holding.request = _nothing  # the two refer to each other

    def read(self, *notices: Any) -> None:
        """Take in what the slots have told, and these."""
        with self.lock:
            for kind, key, at, *more in (*self.unread(), *notices):
                if holding := self.all.get(key):
                    self._note(holding, kind, at, more)

    def _note(self, holding: Holding, kind: int, at: float, more: list[Any]) -> None:
        if kind == Notice.STARTED:
            offer, (token, runner) = holding.offer, more
            is_in_time = offer and offer.claimed and offer.token == token and at < offer.start_by
            if is_in_time and not holding.started_at:
                request = holding.request()
                holding.request = lambda: request
                holding.started_at, holding.runner = at, runner
                holding.in_body = holding.claim is not None
                del self.offered[holding.key]
                self.pace.started(at)
        elif kind == Notice.FINISHED:
            self._end_body(holding, at, succeeded=True)
            holding.is_finishing = True
            holding.is_done = not holding.is_timed
            self.on_success(holding, more)
        elif kind == Notice.BODY_BEGINS:
            self.begun.extend((holding, claim, at) for claim in [holding.claim] if claim)
        elif kind == Notice.BODY_ENDED:
            self._end_body(holding, at, succeeded=more[0])
        elif kind == Notice.SUCCEEDED:
            self.on_success(holding, None)
        elif kind == Notice.PAUSED:
            holding.paused_at = at
        elif kind == Notice.RESUMED:
            holding.waited += at - (holding.paused_at or at)
            holding.paused_at = None
        else:
            holding.is_done = True
            self._release_if_over(holding)

    def _end_body(self, holding: Holding, at: float, *, succeeded: bool) -> None:
        if holding.in_body:
            holding.in_body, holding.body_ended_at = False, at
            self.pace.ended(holding.task.name, at - (holding.started_at or at), succeeded=succeeded)


def _nothing() -> None:
    return None
