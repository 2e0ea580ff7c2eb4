"""Which connection the ledger uses.

Callers use their own, so that a job joins their transaction. Workers and beats borrow private
ones: Celery closes Django's connections around every task, and forks break Django's pool.
"""

import copy
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from billiard.exceptions import SoftTimeLimitExceeded
from django import db
from django.db import connections

from ..conf import settings
from .base import Dialect
from .support import dialect_of, require_supported_vendor

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

PRIVATE_ALIAS = "celery_reliable_private"
POOL_SIZE = 4
#: Errors that say nothing about the statement, so that it is worth trying again.
UNAVAILABLE = (db.OperationalError, db.InterfaceError, db.InternalError)


class _Scope(threading.local):
    private: "PrivateConnection | None" = None
    #: The one that this thread's ORM knows by `PRIVATE_ALIAS`.
    registered: "PrivateConnection | None" = None
    #: Tests run workers' code inside their own transaction.
    shared = False


_scope = _Scope()


def alias() -> str:
    return PRIVATE_ALIAS if _scope.private else settings().database


def connection() -> Any:
    return _scope.private.wrapper if _scope.private else _djangos_connection()


def _djangos_connection() -> Any:
    wrapper = connections[settings().database]
    require_supported_vendor(wrapper)
    return wrapper


def _private_config(dialect: Dialect) -> dict[str, Any]:
    """The project's settings as they are now, with what the ledger needs laid over them."""
    # Not a deep copy, which an option such as an SSLContext does not allow.
    config: dict[str, Any] = copy.copy(connections.settings[settings().database])
    options = dialect.private_options(config["OPTIONS"])
    config.update(OPTIONS=options, AUTOCOMMIT=True, CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=False)
    return config


class PrivateConnection:
    """A connection that Django and Celery do not know of. ``with`` makes it the ledger's."""

    def __init__(self) -> None:
        source = _djangos_connection()
        self.dialect = dialect_of(source)
        self.wrapper: Any = type(source)(_private_config(self.dialect), PRIVATE_ALIAS)
        self.wrapper.connect = self._connect
        self.wrapper.inc_thread_sharing()
        # With DEBUG on, Django would log every query.
        self.wrapper.make_debug_cursor = self.wrapper.make_cursor
        self.in_use = threading.RLock()
        self.dialect.set_up_private(self.wrapper)
        self.deferred: list[Callable[[], object]] = []
        _pool.everyone.append(self)

    def _connect(self) -> None:
        # A password may have been rotated, or a test database put in place, since the last time.
        self.wrapper.settings_dict.update(_private_config(self.dialect))
        try:
            type(self.wrapper).connect(self.wrapper)
        except BaseException:
            self.close()  # or a session that is half set up would be used
            raise

    def __enter__(self) -> None:
        if _scope.registered is not self:
            connections[PRIVATE_ALIAS], _scope.registered = self.wrapper, self
        self.in_use.acquire()
        _scope.private = self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if error is not None:
                self.close()
        finally:
            _scope.private = None
            self.in_use.release()

    def close(self) -> None:
        wrapper = self.wrapper
        with suppress(db.Error):
            wrapper.close()
        # An interruption, such as a soft time limit, can leave an atomic block half left.
        wrapper.connection, wrapper.in_atomic_block = None, False

    def discard(self) -> None:
        """Close it for good. Not for one of the pool's."""
        with self.in_use:
            self.close()
            _pool.everyone.remove(self)


class _Pool:
    def __init__(self) -> None:
        self.slots: queue.SimpleQueue[None] = queue.SimpleQueue()  # a cheaper semaphore
        for _ in range(POOL_SIZE):
            self.slots.put(None)
        self.idle: list[PrivateConnection] = []
        self.everyone: list[PrivateConnection] = []
        self.paused: list[PrivateConnection] = []

    def borrow(self) -> PrivateConnection:
        self.slots.get()
        try:
            try:
                return self.idle.pop()
            except IndexError:
                return PrivateConnection()
        except BaseException:
            self.slots.put(None)
            raise

    def give_back(self, borrowed: PrivateConnection) -> None:
        self.idle.append(borrowed)
        self.slots.put(None)


_pool = _Pool()
_inherited: list[_Pool] = []


def _before_fork() -> None:
    for private in list(_pool.everyone):
        if not private.dialect.survives_fork and private is not _scope.private:
            private.in_use.acquire()
            _pool.paused.append(private)
            private.close()


def _after_fork_in_parent() -> None:
    while _pool.paused:
        _pool.paused.pop().in_use.release()


def _after_fork_in_child() -> None:
    global _pool
    _inherited.append(_pool)  # collecting them would close the parent's sessions
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )


class private:
    """Do the ledger's work in this block on one of a few kept connections."""

    borrowed: PrivateConnection | None = None

    def __enter__(self) -> None:
        if not (_scope.private or _scope.shared):
            self.pool = _pool
            self.borrowed = self.pool.borrow()
            try:
                self.borrowed.__enter__()
            except BaseException:
                self.pool.give_back(self.borrowed)
                raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if borrowed := self.borrowed:
            deferred, borrowed.deferred = borrowed.deferred, []
            try:
                borrowed.__exit__(kind, error, traceback)
            finally:
                self.pool.give_back(borrowed)
            for callback in deferred:
                callback()


@contextmanager
def shared() -> Iterator[None]:
    """Keep all work in this block on the caller's connection."""
    before, _scope.shared = _scope.shared, True
    try:
        yield
    finally:
        _scope.shared = before


def is_private() -> bool:
    return _scope.private is not None


def is_shared() -> bool:
    return _scope.shared


def close_private() -> None:
    for idle in list(_pool.idle):
        with idle.in_use:
            idle.close()


def close_djangos() -> None:
    """Close what a thread that is ending opened through Django, for a result backend or a hook."""
    for wrapper in connections.all(initialized_only=True):
        if not wrapper.in_atomic_block:
            with suppress(db.Error):
                wrapper.close()


def close_stale() -> None:
    """Do for user code outside a task what Celery does around one."""
    if not _scope.shared:
        db.close_old_connections()


def after_commit(callback: Callable[[], object]) -> None:
    """Call back once the ledger's transaction has committed, and off any private connection."""
    if borrowed := _scope.private:
        connection().on_commit(lambda: borrowed.deferred.append(callback))
    else:
        connection().on_commit(callback)


def retry_while_down(step: Callable[[], T], *, patience: float = math.inf) -> T:
    """Run `step` on a private connection, again and again while the database is away."""
    deadline = time.monotonic() + patience
    failures = 0
    while True:
        try:
            with private():
                return step()
        except (*UNAVAILABLE, SoftTimeLimitExceeded) as error:
            if _scope.shared or _scope.private or (failures and time.monotonic() > deadline):
                raise
            if failures == POOL_SIZE:
                logger.warning("Waiting for the database: %r", error)
            time.sleep(min(0.02 * failures, 0.25))
            failures += 1
