"""Short transactions that a frozen process cannot hold for long."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from django.db import Error
from django.db.transaction import atomic

from .connections import PRIVATE_ALIAS, alias, connection
from .support import dialect_of


@contextmanager
def transaction(*, savepoint: bool = False, at_gates: bool = False) -> Iterator[None]:
    """One that lets jobs through `at_gates` reads the latest rows, whatever the project's level.

    And it need not wait for the disk: if a crash undoes it, its work is found and done again. Any
    later commit that does wait, such as a claim's, takes it to the disk too.
    """
    current = connection()
    outermost, private = not in_transaction(), current.alias == PRIVATE_ALIAS
    try:
        with atomic(using=alias(), savepoint=savepoint):
            dialect_of(current).begin(current, outermost=outermost, private=private)
            if at_gates and outermost:
                dialect_of(current).begin_at_gates(current, private=private)
            yield
    except BaseException:
        if outermost and private:
            with suppress(Error):
                lift_idle_limit()
        raise


def in_transaction() -> bool:
    current = connection()
    return bool(current.in_atomic_block or not current.get_autocommit())


def will_hear_of_commit() -> bool:
    current = connection()
    return bool(current.get_autocommit() or (current.in_atomic_block and current.commit_on_exit))


def lock_for_writing() -> None:
    """Where there is one lock for all writers, take it now."""
    dialect_of(connection()).lock_for_writing(connection())


def limiting_idle_time() -> str:
    """A condition for the next statement, from which on the server frees our locks if we freeze.

    After a rollback, the caller must call `lift_idle_limit`.
    """
    return dialect_of(connection()).limiting_idle_time(connection())


def lift_idle_limit() -> None:
    """Undo `limiting_idle_time`, if it is still in force."""
    dialect_of(connection()).lift_idle_limit(connection())


def limit_lock_wait(seconds: float) -> None:
    """For the rest of this transaction, which must be the ledger's own."""
    dialect_of(connection()).limit_lock_wait(connection(), seconds)


def named_for(token: str) -> AbstractContextManager[None]:
    """Let others find the transaction that has just begun, until this block is left."""
    return dialect_of(connection()).named_transaction(connection(), _name(token))


def end_transaction_of(token: str) -> bool:
    """End the session that is still in the transaction of a claim. False if there is none."""
    with transaction(savepoint=True):
        return dialect_of(connection()).end_named_transaction(connection(), _name(token))


def _name(token: str) -> str:
    return f"celery_reliable {token}"
