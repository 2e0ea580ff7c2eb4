"""A slot's side of its talk with the main process. It is the same on every pool."""

import math
import os
import select
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from ..broker.after_commit import may_free_others
from ..calls.errors import describe
from ..execution.slot import Claimed, Slot
from ..integrations import pools
from ..ledger import gates
from ..ledger.attempts import Success
from ..ledger.claims import Claim
from ..policy import pace
from ..policy.rules import load_rules
from . import channel
from .holdings import Notice, Offer

#: Bytes of result that a notice can carry.
_SMALL = getattr(select, "PIPE_BUF", 512) - 212
#: A body's beginning is told again, so many times at most, if that took longer than this.
_TELLS, _PROMPT = 5, 0.01


class Line(Protocol):
    @property
    def stopping(self) -> bool: ...

    def tell(self, notice: tuple[Any, ...]) -> None: ...

    def ask(self, question: str, *arguments: Any) -> Any: ...


class WorkerSlot(Slot):
    """With no `line`, it is on its way to a pool process, which has its own."""

    is_finished = is_waiting = False
    began = math.inf

    def __init__(
        self,
        key: str,
        offer: Offer | None,
        is_timed: bool,
        is_watched: bool,
        line: Line | None = None,
        is_green: bool = False,
    ) -> None:
        self.key, self.offer, self.is_timed, self.is_green = key, offer, is_timed, is_green
        #: The worker sends an event when the slot is done, so the success must be on disk by then.
        self.is_watched = is_watched
        self.own_line = line

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain values, which are quicker to pickle."""
        offer, claim = self.offer, self.offer and self.offer.claimed
        parts = None
        if offer and isinstance(claim, Claim):
            parts = (claim[:-2], claim.rules.stored, claim.asked, offer.start_by)
        return _unpickled, (self.key, parts, self.is_timed, self.is_watched)

    @property
    def line(self) -> Line:
        return self.own_line or channel.to_main_process()

    def _tell(self, kind: Notice, *more: Any) -> None:
        self.line.tell((int(kind), self.key, time.monotonic(), *more))

    def claim(self) -> Claimed | None:
        offer, self.offer = self.offer, None
        runner = pools.current_greenlet() if self.is_green else os.getpid()
        while offer := offer or self.line.ask("claim", self.key):
            self._tell(Notice.STARTED, offer.token, runner)
            if time.monotonic() < offer.start_by:  # in this order: see `Holdings.withdraw`
                return offer.claimed
            offer = None
        return None

    def succeed(self, success: Success, *, wait: bool) -> bool:
        is_long = time.monotonic() - self.began > pace.LONG
        if wait or is_long or self.is_watched or len(success.result or b"") > _SMALL:
            self.body_ended(succeeded=True)
            with self.waiting():
                return bool(self.line.ask("finish", self.key, success[1:]))
        self._tell(Notice.FINISHED, success.result, success.reason, None, success.brief)
        self.is_finished = True
        return True

    def succeeded(self, claim: Claim) -> None:
        if may_free_others(claim):
            self._tell(Notice.SUCCEEDED)

    def body_begins(self, claim: Claim) -> None:
        self.began = time.monotonic()
        # Telling wakes the main process, which may take this one's processor for long.
        for _ in range(_TELLS if gates.counts_starts(claim.kinds) else 0):
            before = time.monotonic()
            self._tell(Notice.BODY_BEGINS)
            if time.monotonic() - before < _PROMPT:
                return

    def is_worker_stopping(self) -> bool:
        return self.line.stopping

    def body_ended(self, *, succeeded: bool) -> None:
        self._tell(Notice.BODY_ENDED, succeeded)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_timed and not self.is_waiting:
                if not self.own_line and threading.current_thread() is threading.main_thread():
                    stack.callback(pools.ignore_soft_limit())  # its signal may be on its way
                self.is_waiting = True
                self._tell(Notice.PAUSED)
                stack.callback(self._resume)
            yield

    def _resume(self) -> None:
        self.is_waiting = False
        self._tell(Notice.RESUMED)

    def abandon(self, error: BaseException) -> bool:
        if isinstance(error, Exception):
            return bool(self.line.ask("crash", self.key, describe(error)))
        # A pool process is about to end, which the main process will see for itself.
        return bool(self.own_line and self.own_line.ask("interrupted", self.key))

    def close(self) -> None:
        if self.is_timed or not self.is_finished:
            self._tell(Notice.DONE)


def _unpickled(key: str, parts: Any, is_timed: bool, is_watched: bool) -> WorkerSlot:
    offer = None
    if parts:
        fields, rules, asked, start_by = parts
        claim = Claim._make((*fields, load_rules(rules), asked))
        offer = Offer(claim, claim.token, start_by)
    return WorkerSlot(key, offer, is_timed, is_watched)
