"""Which connection the ledger uses.

Callers use their own, so that a job joins their transaction. Workers and beats borrow private
ones: Celery closes Django's connections around every task, and forks break Django's pool.
"""

import copy
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from django import db
from django.db import connections

from ..conf import settings
from ..forks import at_fork
from .base import LOCK_WAIT, Dialect
from .deadlines import Deadline, stop_watching
from .support import dialect_of, require_supported_vendor

PRIVATE_ALIAS = "celery_reliable_private"
POOL_SIZE = 3
#: Seconds that a deadline grows to, and for which a thread's missed ones count.
_LONGEST_DEADLINE, _MISSES_COUNT_FOR = 120, 600
#: Errors that say nothing about the statement, so that it is worth trying again.
UNAVAILABLE = (db.OperationalError, db.InterfaceError, db.InternalError)


class _Scope(threading.local):
    private: "PrivateConnection | None" = None
    #: The one that this thread's ORM knows by `PRIVATE_ALIAS`.
    registered: "PrivateConnection | None" = None
    #: Tests run workers' code inside their own transaction.
    shared = False
    #: Deadlines that this thread's work has missed, and when it last did.
    misses, missed_at = 0, -math.inf

    def __init__(self) -> None:
        #: The locks that this thread holds while it forks.
        self.paused = ExitStack()


_scope = _Scope()


def alias() -> str:
    return PRIVATE_ALIAS if _scope.private else settings().database


def connection() -> Any:
    return _scope.private.wrapper if _scope.private else _djangos_connection()


def _djangos_connection() -> Any:
    wrapper = connections[settings().database]
    require_supported_vendor(wrapper)
    return wrapper


def usual_deadline() -> float:
    """Seconds for an answer. It is over `LOCK_WAIT`, or sessions would pile up behind a lock."""
    return min(max(settings().lease / 3, 2), 5)


def _private_config(dialect: Dialect, deadline: float) -> dict[str, Any]:
    """The project's settings as they are now, with what the ledger needs laid over them."""
    # Not a deep copy, which an option such as an SSLContext does not allow.
    config: dict[str, Any] = copy.copy(connections.settings[settings().database])
    options = dialect.private_options(config["OPTIONS"], deadline)
    config.update(OPTIONS=options, AUTOCOMMIT=True, CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=False)
    return config


class PrivateConnection:
    """A connection that Django and Celery do not know of. ``with`` makes it the ledger's."""

    is_pooled = False
    #: The deadline that the driver was given.
    connected_for = math.inf

    def __init__(self, deadline: float | None = None, lock_wait: float = LOCK_WAIT) -> None:
        source = _djangos_connection()
        self.dialect = dialect_of(source)
        self.usual_deadline = deadline or usual_deadline()
        config = _private_config(self.dialect, self.usual_deadline)
        self.wrapper: Any = type(source)(config, PRIVATE_ALIAS)
        self.wrapper.connect = self._connect
        self.deadline = Deadline(self.wrapper, self.usual_deadline)
        self.wrapper.wrap_database_errors = self.deadline
        self.wrapper.inc_thread_sharing()
        # With DEBUG on, Django would log every query.
        self.wrapper.make_debug_cursor = self.wrapper.make_cursor
        self.in_use = threading.RLock()
        self.dialect.set_up_private(self.wrapper, lock_wait)
        self.deferred: list[Callable[[], object]] = []
        with nullcontext() if self.dialect.survives_fork else _pool.growing:
            _pool.everyone.append(self)

    def _connect(self) -> None:
        # A password may have been rotated, or a test database put in place, since the last time.
        self.wrapper.settings_dict.update(_private_config(self.dialect, self.deadline.seconds))
        self.connected_for = self.deadline.seconds
        try:
            type(self.wrapper).connect(self.wrapper)
        except BaseException:
            self.close()  # or a session that is half set up would be used
            raise

    @property
    def is_open(self) -> bool:
        return self.wrapper.connection is not None

    def __enter__(self) -> None:
        if _scope.registered is not self:
            connections[PRIVATE_ALIAS], _scope.registered = self.wrapper, self
        self.in_use.acquire()
        _scope.private = self
        if _scope.misses or self.deadline.seconds != self.usual_deadline:
            self._allow_for_misses()

    def _allow_for_misses(self) -> None:
        """The first may have been a stalled link. After that, the work itself may be slow."""
        if time.monotonic() - _scope.missed_at > _MISSES_COUNT_FOR:
            _scope.misses = 0
        seconds = min(self.usual_deadline * 2 ** max(_scope.misses - 1, 0), _LONGEST_DEADLINE)
        self.deadline.seconds = seconds
        if seconds > self.connected_for and not self.dialect.can_be_broken_off:
            self.close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self.deadline.was_missed:
                _scope.misses, _scope.missed_at = min(_scope.misses + 1, 10), time.monotonic()
                self.deadline.was_missed = False
                self.close()
            elif error is None:
                if not self.is_pooled:  # on which quick work comes between the tries of the slow
                    _scope.misses = 0
            elif not self._outlives(error):
                self.close()
        finally:
            _scope.private = None
            self.in_use.release()

    def _outlives(self, error: BaseException) -> bool:
        """A server that is at its limit of connections may not give us another."""
        is_sound = isinstance(error, db.IntegrityError) or self.dialect.is_locked_out(error)
        return is_sound and not self.wrapper.in_atomic_block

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
        #: Held during a fork, so that no connection is added which it would have had to close.
        self.growing = threading.RLock()

    def borrow(self) -> PrivateConnection:
        self.slots.get()
        try:
            try:
                return self.idle.pop()
            except IndexError:
                new = PrivateConnection()
                new.is_pooled = True
                return new
        except BaseException:
            self.slots.put(None)
            raise

    def close_idle(self) -> None:
        for each in list(self.idle):
            if each.in_use.acquire(blocking=False):
                each.close()
                each.in_use.release()

    def give_back(self, borrowed: PrivateConnection) -> None:
        # An open one is borrowed first, as the server may refuse another.
        self.idle.insert(POOL_SIZE if borrowed.is_open else 0, borrowed)
        self.slots.put(None)


_pool = _Pool()
_inherited: list[_Pool] = []


def _before_fork() -> None:
    _scope.paused.enter_context(_pool.growing)
    for private in list(_pool.everyone):
        if not private.dialect.survives_fork and private is not _scope.private:
            _scope.paused.enter_context(private.in_use)
            private.close()


def _after_fork_in_parent() -> None:
    _scope.paused.close()


def _after_fork_in_child() -> None:
    global _pool
    _inherited.append(_pool)  # collecting them would close the parent's sessions
    _pool, _scope.paused = _Pool(), ExitStack()


at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)


class private:
    """Do the ledger's work in this block on one of a few kept connections, or on one's `own`."""

    used: PrivateConnection | None = None

    def __init__(self, own: PrivateConnection | None = None) -> None:
        self.own = own

    def __enter__(self) -> None:
        if not (_scope.private or _scope.shared):
            self.pool = _pool
            self.used = self.own or self.pool.borrow()
            try:
                self.used.__enter__()
            except BaseException:
                self._give_back(self.used)
                raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if used := self.used:
            deferred, used.deferred = used.deferred, []
            try:
                if used.deadline.was_missed and used.is_pooled:
                    self.pool.close_idle()  # their links have most likely stalled too
                used.__exit__(kind, error, traceback)
            finally:
                self._give_back(used)
            for callback in deferred:
                callback()

    def _give_back(self, used: PrivateConnection) -> None:
        if used is not self.own:
            self.pool.give_back(used)


def connect(own: PrivateConnection | None = None) -> None:
    """Open a connection before it is needed, by when the server may have none left."""
    with suppress(*UNAVAILABLE), private(own):
        connection().ensure_connection()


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
    stop_watching()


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
