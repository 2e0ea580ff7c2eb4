"""Doing a step of the ledger's work, however long the database is away.

A worker's pool processes have no connections, and pass their steps to the main process.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from billiard.exceptions import SoftTimeLimitExceeded

from ..forks import at_fork
from .connections import POOL_SIZE, UNAVAILABLE, connection, is_private, is_shared, private
from .support import dialect_of

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

#: In a pool process: has the main process do what `retry_while_down` is asked to.
delegates: list[Callable[[Callable[[], Any], float], Any]] = []
#: Makes a block that is put around each wait for the ledger, to stop a time limit's clock.
while_waiting: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar(
    "while_waiting", default=nullcontext
)
#: While a thread works for another process: what is to be called there.
_for_caller: ContextVar[list[Callable[[], object]] | None] = ContextVar("for_caller", default=None)

at_fork(after_in_child=delegates.clear)


def in_caller(callback: Callable[[], object]) -> None:
    """Call it in the process that asked for the work at hand. It must be fit for pickling."""
    if (callbacks := _for_caller.get()) is None:
        callback()
    else:
        callbacks.append(callback)


@contextmanager
def for_another_process() -> Iterator[list[Callable[[], object]]]:
    """Collects what this block passes to `in_caller`."""
    callbacks: list[Callable[[], object]] = []
    token = _for_caller.set(callbacks)
    try:
        yield callbacks
    finally:
        _for_caller.reset(token)


def is_locked_out(error: BaseException) -> bool:
    return dialect_of(connection()).is_locked_out(error)


def retry_while_down(step: Callable[[], T], patience: float = math.inf) -> T:
    """Run `step` on a private connection, again and again while the database is away.

    In a pool process, `step` and what it returns are pickled. So make it a ``partial``.
    """
    if is_shared() or is_private():
        return step()
    with while_waiting.get()():
        result: T = (delegates[0] if delegates else _retry)(step, patience)
    return result


def pause_after(error: BaseException, earlier_failures: int) -> None:
    """Say so once, when stale connections no longer explain it."""
    if earlier_failures == POOL_SIZE:
        logger.warning("Waiting for the database: %r", error)
    time.sleep(min(0.02 * earlier_failures, 0.25))


def _retry(step: Callable[[], T], patience: float) -> T:
    give_up_at = time.monotonic() + patience
    failures = 0
    while True:
        try:
            with private():
                result = step()
        except (*UNAVAILABLE, SoftTimeLimitExceeded) as error:
            # The first failure may be only that of a connection which has gone stale.
            if (failures or is_locked_out(error)) and time.monotonic() > give_up_at:
                raise
            pause_after(error, failures)
            failures += 1
        else:
            if failures > POOL_SIZE:
                logger.info("The database is back")
            return result
