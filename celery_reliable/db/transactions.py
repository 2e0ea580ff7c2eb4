"""Short transactions that a frozen process cannot hold for long."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db.transaction import atomic

from .connections import IDLE_TIMEOUT, PRIVATE_ALIAS, alias, connection, is_direct


@contextmanager
def transaction(*, savepoint: bool = False) -> Iterator[None]:
    current = connection()
    outermost = not current.in_atomic_block and current.get_autocommit()
    with atomic(using=alias(), savepoint=savepoint):
        if outermost or current.alias != PRIVATE_ALIAS:
            lock_sqlite()
        if outermost and (current.vendor == "postgresql" or current.alias == PRIVATE_ALIAS):
            limit_idle_time()
        yield


def lock_sqlite() -> None:
    """Take SQLite's write lock now. A transaction that reads first fails instead of waiting."""
    if connection().vendor == "sqlite":
        _run("UPDATE celery_reliable_tally SET count = count WHERE 0")


def limit_idle_time() -> None:
    """Have the server free this transaction's locks if we freeze. On MySQL it lasts the session."""
    current = connection()
    if current.vendor == "postgresql":
        if not (current.alias == PRIVATE_ALIAS and is_direct(current)):  # which has it already
            _run(f"SET LOCAL idle_in_transaction_session_timeout = {IDLE_TIMEOUT * 1000}")
    elif current.vendor == "mysql" and not getattr(current.connection, "reliable_limit", False):
        _run(f"SET SESSION {_mysql_timeout(current)} = {IDLE_TIMEOUT}")
        current.connection.reliable_limit = True


def lift_idle_limit() -> None:
    """Undo `limit_idle_time` on a connection that is not ours."""
    current = connection()
    if getattr(current.connection, "reliable_limit", False):
        _run(f"SET SESSION {_mysql_timeout(current)} = DEFAULT")
        current.connection.reliable_limit = False


def _mysql_timeout(current: Any) -> str:
    return "idle_transaction_timeout" if current.mysql_is_mariadb else "wait_timeout"


@contextmanager
def one_inserter(key: str) -> Iterator[None]:
    """Let one MySQL session at a time try to insert `key`.

    InnoDB deadlocks two sessions that wait on a unique key when its holder rolls back, and a
    deadlock undoes the caller's whole transaction.
    """
    _run("SELECT GET_LOCK(%s, @@innodb_lock_wait_timeout)", f"celery_reliable:{key}")
    try:
        yield
    finally:
        if not connection().needs_rollback:
            _run("SELECT RELEASE_LOCK(%s)", f"celery_reliable:{key}")


def _run(sql: str, *params: object) -> None:
    with connection().cursor() as cursor:
        cursor.execute(sql, params or None)
