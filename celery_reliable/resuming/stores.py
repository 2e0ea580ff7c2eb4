"""Where a body's records go: to the ledger, or nowhere in a direct or eager call."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import NoReturn, TypeVar

from django.db import DatabaseError, Error

from ..calls.errors import final
from ..calls.event_loops import outside_loop
from ..db.connections import UNAVAILABLE, connection, is_shared
from ..db.retries import retry_while_down, while_waiting
from ..db.statements import dialect
from ..db.transactions import lock_for_writing, named_for
from ..ledger import reporting, steps
from ..ledger.claims import Claim
from ..ledger.gates import event
from ..ledger.steps import Fence, Record, Suspension
from ..models import Phase
from .transactions import Depths

T = TypeVar("T")

#: Seconds for which an answer about the claim is relied on. A lease is at least twice that.
_FRESH_FOR = 0.5


class Interruption(BaseException):
    """Ends an attempt without using it up. ``except Exception`` lets it pass."""

    def __init__(self, why: str, suspension: Suspension | None = None) -> None:
        super().__init__(why)
        self.suspension = suspension


class Store:
    """With no ledger. The records stay in memory, and nothing ever has to stop."""

    can_suspend = False
    #: It is on the connection of the thread that runs the body.
    is_on_one_thread = True
    #: The first that was raised. A body cannot get rid of it by catching it.
    interruption: Interruption | None = None

    def read(self) -> list[Record]:
        return []

    def enter_transaction(self) -> None:
        """The body has one open on the ledger's database, in which a step is about to run."""

    def save(self, record: Record, *, in_body: bool = False, patience: float = math.inf) -> None:
        pass

    def report(self, columns: Mapping[str, object], patience: float) -> None:
        pass

    def report_with_body(self, columns: Mapping[str, object]) -> bool:
        """For the last time, in the transaction that the job's success is about to commit."""
        return False

    def payload_of(self, gate: str) -> bytes | None:
        try:
            return event.payload_of(gate)
        except DatabaseError as error:
            if dialect().is_missing_table(error):  # eager tests need no ledger
                return None
            raise

    def is_worker_stopping(self) -> bool:
        return False

    def is_void(self, patience: float = math.inf) -> bool:
        """Whether the job has been cancelled or taken over."""
        return False

    def require_claim(self) -> None:
        if self.interruption or self.is_void():
            self.interrupt("it was cancelled or taken over")

    def interrupt(self, why: str, suspension: Suspension | None = None) -> NoReturn:
        self.interruption = self.interruption or Interruption(why, suspension)
        raise self.interruption

    def close(self) -> None:
        pass


class LedgerStore(Store):
    can_suspend = True

    def __init__(
        self,
        claim: Claim,
        is_stopping: Callable[[], bool],
        *,
        is_named: bool,
        test_depths: Depths | None = None,
    ) -> None:
        self.fence, self.lease = Fence(claim.number, claim.token), claim.lease
        self.is_stopping, self.is_on_one_thread = is_stopping, test_depths is not None
        #: The job exists only in a test's transaction.
        self.is_uncommitted = bool(test_depths and test_depths.get(connection()))
        #: The connection whose transaction a sweeper can find without our help.
        self.named = connection() if is_named else None
        #: By connection, as each of the body's threads has its own.
        self.namings: dict[object, ExitStack] = {}
        self.phase: int | None = Phase.RUNNING
        #: When the latest question about the claim began: any, an unanswered one, an answered one.
        self.asked_at = self.unanswered_at = -math.inf
        self.answered_at = time.monotonic()

    def _look(self, step: Callable[[], T], patience: float = math.inf) -> T:
        """A body in a transaction never waits long for a second connection.

        With one writer, or behind a pooler whose connections all have such bodies, none would come.
        """
        if not _is_in_transaction() or connection().needs_rollback:
            return self._ask(step, patience)
        if not dialect().sees_latest(connection()):
            with suppress(*UNAVAILABLE):
                return self._ask(step, 0)
        if patience:  # a record is to follow, and on SQLite a transaction must not read first
            lock_for_writing()
        return step()

    def _ask(self, step: Callable[[], T], patience: float) -> T:
        # This is the body's own time. A soft limit that came during a pause would be dropped.
        clock = while_waiting.set(nullcontext)
        try:
            return retry_while_down(step, patience)
        finally:
            while_waiting.reset(clock)

    def _learn_phase(self, ask: Callable[[], int | None]) -> None:
        if self.is_uncommitted and not is_shared():
            advice = "Test a body that passes its job to threads in a TransactionTestCase."
            raise final(RuntimeError(f"This thread cannot see the test's transaction. {advice}"))
        self.asked_at = now = time.monotonic()
        try:
            phase = ask()
        except BaseException:
            self.unanswered_at = now
            raise
        self.phase, self.answered_at = self.phase and phase, max(now, self.answered_at)

    def _check_claim(self, patience: float = math.inf) -> None:
        self._learn_phase(partial(self._look, partial(steps.phase_under, self.fence), patience))

    def read(self) -> list[Record]:
        return self._look(partial(steps.read, self.fence.number))

    def enter_transaction(self) -> None:
        lock_for_writing()
        if not (self.is_on_one_thread or connection() is self.named):
            # On MySQL the name belongs to the session, and is counted.
            with self.namings.pop(connection(), nullcontext()):
                self.namings[connection()] = naming = ExitStack()
                naming.enter_context(named_for(self.fence.token))

    def save(self, record: Record, *, in_body: bool = False, patience: float = math.inf) -> None:
        if not in_body or is_shared():
            self._learn_phase(partial(self._ask, partial(steps.save, self.fence, record), patience))
        else:
            self.enter_transaction()  # from here on, the loss of the claim ends the transaction
            is_saved = steps.save_in_body(self.fence, record)
            self._check_claim()
            if not (is_saved and self.phase):
                self.phase = None
                if connection().in_atomic_block:
                    connection().set_rollback(True)
        if self.phase is None:
            self.interrupt("another attempt has taken over")

    def report(self, columns: Mapping[str, object], patience: float) -> None:
        save, is_open = partial(reporting.save, self.fence, columns), _is_in_transaction()
        if is_open and dialect().has_one_writer:
            save()
        else:
            self._ask(save, 0 if is_open else patience)

    def report_with_body(self, columns: Mapping[str, object]) -> bool:
        is_sound = _is_in_transaction() and not connection().needs_rollback
        if may := is_sound and connection().in_atomic_block and dialect().sees_latest(connection()):
            reporting.save(self.fence, {**columns, "closed_by": self.fence.token})
        return bool(may)

    def payload_of(self, gate: str) -> bytes | None:
        return self._look(partial(event.payload_of, gate))

    def is_worker_stopping(self) -> bool:
        return self.is_stopping()

    def is_void(self, patience: float = math.inf) -> bool:
        since = min(self.answered_at, self.asked_at) if patience else self.asked_at
        if self.phase == Phase.RUNNING and time.monotonic() - since >= _FRESH_FOR:
            with suppress(*() if patience else UNAVAILABLE):
                outside_loop(partial(self._check_claim, patience))
        return self.phase != Phase.RUNNING or self.unanswered_at - self.answered_at > self.lease

    def close(self) -> None:
        if self.namings:  # those of other threads end with their connections
            with suppress(Error):
                self.namings.pop(connection(), ExitStack()).close()


def _is_in_transaction() -> bool:
    return dialect().is_in_transaction(connection())
