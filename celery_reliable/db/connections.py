"""Which connection the ledger uses.

Callers use their own, so that a job joins their transaction. Workers and beats borrow private
ones: Celery closes Django's connections around every task, and forks break Django's pool.
"""

import copy
import logging
import math
import os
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

_NETWORK_OPTIONS: dict[str, dict[str, int]] = {
    "postgresql": {"connect_timeout": 5, "keepalives_idle": 5, "tcp_user_timeout": 10_000},
    "mysql": {"connect_timeout": 5, "read_timeout": 60, "write_timeout": 60},
    "sqlite": {},
}


class _Scope(threading.local):
    private: "PrivateConnection | None" = None
    #: Tests run workers' code inside their own transaction.
    shared = False


_scope = _Scope()


def alias() -> str:
    return PRIVATE_ALIAS if _scope.private else settings().database


def connection() -> Any:
    return _scope.private.wrapper if _scope.private else connections[settings().database]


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
        self.deferred: list[Callable[[], object]] = []
        _pool.everyone.append(self)

    def __enter__(self) -> None:
        self.in_use.acquire()
        _scope.private = self
        connections[PRIVATE_ALIAS] = self.wrapper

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
        self.slots = threading.BoundedSemaphore(POOL_SIZE)
        self.idle: list[PrivateConnection] = []
        self.everyone: list[PrivateConnection] = []
        self.paused: list[PrivateConnection] = []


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


@contextmanager
def private() -> Iterator[None]:
    """Do the ledger's work in this block on one of a few kept connections."""
    if _scope.private or _scope.shared:
        yield
        return
    pool = _pool
    deferred: list[Callable[[], object]] = []
    try:
        with pool.slots:
            try:
                borrowed = pool.idle.pop()
            except IndexError:
                borrowed = PrivateConnection()
            borrowed.deferred = deferred
            try:
                with borrowed:
                    yield
            finally:
                pool.idle.append(borrowed)
    finally:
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
