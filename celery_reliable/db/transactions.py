"""Short transactions that a frozen process cannot hold for long."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from django.db import Error
from django.db.transaction import atomic

from .connections import PRIVATE_ALIAS, alias, connection
from .support import dialect_of


@contextmanager
def transaction(*, savepoint: bool = False, may_be_lost: bool = False) -> Iterator[None]:
    """With `may_be_lost` it need not wait for the disk, unless it is part of another.

    That is for work which is found and done again if a crash undoes it. Any later commit that does
    wait, such as a claim's, takes it to the disk too.
    """
    current = connection()
    outermost, private = not in_transaction(), current.alias == PRIVATE_ALIAS
    try:
        with atomic(using=alias(), savepoint=savepoint):
            dialect_of(current).begin(current, outermost=outermost, private=private)
            if may_be_lost and outermost:
                dialect_of(current).commit_without_waiting(current)
            yield
    except BaseException:
        if outermost and private:
            with suppress(Error):
                lift_idle_limit()
        raise


def in_transaction() -> bool:
    current = connection()
    return bool(current.in_atomic_block or not current.get_autocommit())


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
    """For the rest of this transaction, which is on a private connection."""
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
