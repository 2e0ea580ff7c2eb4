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

T = TypeVar("T")
logger = logging.getLogger("celery_reliable")

PRIVATE_ALIAS = "celery_reliable_private"
POOL_SIZE = 4
#: Errors that say nothing about the statement, so that it is worth trying again.
UNAVAILABLE = (db.OperationalError, db.InterfaceError, db.InternalError)

#: Seconds after which the server ends a transaction whose client has gone quiet.
IDLE_TIMEOUT = 5
# Every query has an index, and a queue's statistics are always out of date. So order only by what
# that index has: even the order by id that Django's first() adds can make a query walk the table.
_SESSION = f"""
    SET enable_seqscan = off; SET enable_sort = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan;
    SET idle_in_transaction_session_timeout = {IDLE_TIMEOUT * 1000}
"""
_NETWORK_OPTIONS: dict[str, dict[str, int]] = {
    "postgresql": {"connect_timeout": 5, "keepalives_idle": 5, "tcp_user_timeout": 10_000},
    "mysql": {"connect_timeout": 5, "read_timeout": 60, "write_timeout": 60},
    "sqlite": {},
}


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
    return _scope.private.wrapper if _scope.private else connections[settings().database]


def is_direct(wrapper: Any) -> bool:
    """Whether a PostgreSQL connection has a session to itself, with psycopg 3 and no pooler."""
    raw = wrapper.connection
    if not hasattr(raw, "pgconn"):
        return False
    if not hasattr(raw, "reliable_direct"):
        with wrapper.wrap_database_errors:
            (process,) = raw.execute("SELECT pg_backend_pid()").fetchone()
        raw.reliable_direct = process == raw.info.backend_pid  # a pooler announces a made-up one
    return bool(raw.reliable_direct)


class PrivateConnection:
    """A connection that Django and Celery do not know of. ``with`` makes it the ledger's."""

    def __init__(self) -> None:
        source: Any = connections[settings().database]
        config = copy.deepcopy(source.settings_dict)
        config.update(AUTOCOMMIT=True, CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=False)
        config["OPTIONS"] = _NETWORK_OPTIONS[source.vendor] | config["OPTIONS"]
        config["OPTIONS"].pop("pool", None)
        if source.vendor != "sqlite":
            config["OPTIONS"]["isolation_level"] = (
                "read committed" if source.vendor == "mysql" else 2  # psycopg's READ_COMMITTED
            )
        self.wrapper: Any = type(source)(config, PRIVATE_ALIAS)
        self.wrapper.inc_thread_sharing()
        # With DEBUG on, Django would log every query.
        self.wrapper.make_debug_cursor = self.wrapper.make_cursor
        self.in_use = threading.RLock()
        if source.vendor == "postgresql":
            self.wrapper.init_connection_state = self._tune_session
        self.deferred: list[Callable[[], object]] = []
        _pool.everyone.append(self)

    def _tune_session(self) -> None:
        type(self.wrapper).init_connection_state(self.wrapper)
        if is_direct(self.wrapper):
            with self.wrapper.wrap_database_errors:
                self.wrapper.connection.cursor().execute(_SESSION)

    def __enter__(self) -> None:
        self.in_use.acquire()
        _scope.private = self
        if _scope.registered is not self:
            connections[PRIVATE_ALIAS], _scope.registered = self.wrapper, self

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
            return self.idle.pop()
        except IndexError:
            return PrivateConnection()

    def give_back(self, borrowed: PrivateConnection) -> None:
        self.idle.append(borrowed)
        self.slots.put(None)


_pool = _Pool()
_inherited: list[_Pool] = []


def _before_fork() -> None:
    # A child inherits SQLite's record of this process's file locks, but not the locks.
    for private in _pool.everyone:
        if private.wrapper.vendor == "sqlite" and private is not _scope.private:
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
            self.borrowed.__enter__()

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


def insist(step: Callable[[], T], *, patience: float = math.inf) -> T:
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
