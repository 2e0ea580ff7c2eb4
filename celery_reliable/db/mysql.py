"""MySQL and MariaDB."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error

from ..exceptions import MessageTooLarge
from .base import IDLE_TIMEOUT, Dialect, run

# MariaDB has SKIP LOCKED from 10.6. MySQL has our collation from 8.0.17, but until 8.0.24 it
# cannot add an index to a table in which a time defaults to an expression.
_OLDEST_MARIADB, _OLDEST_MYSQL = (10, 6), (8, 0, 24)
_LOCK_WAIT_TIMEOUT, _DEADLOCK, _NO_TABLE = 1205, 1213, 1146


class MySQL(Dialect):
    clock = "UTC_TIMESTAMP(6)"
    literal = "TIMESTAMP '{}'"
    later = "({} + INTERVAL ROUND(%s * 1000000) MICROSECOND)"
    network_options = {"connect_timeout": 5}
    serialises_inserts = locks_skipped_entries = True

    def seconds_between(self, start: str, end: str) -> str:
        return f"(TIMESTAMPDIFF(MICROSECOND, {start}, {end}) / 1e6)"

    def exact_text(self, connection: Any, length: int | None) -> str:
        # For "varchar", Django would warn of a limit on key length that only old row formats have.
        collation = "utf8mb4_nopad_bin" if connection.mysql_is_mariadb else "utf8mb4_0900_bin"
        return f"character varying({length}) CHARACTER SET utf8mb4 COLLATE {collation}"

    def any_text(self) -> tuple[str, str]:
        # Django knows by the exact first word that MySQL takes a default only as an expression.
        return "longtext", "longtext CHARACTER SET utf8mb4"

    def snapshot(self, columns: Sequence[tuple[str, Any]]) -> str:
        parts = ", ".join(f"COALESCE(CAST({sql} AS BINARY), '')" for sql, _ in columns)
        return f"SHA2(CONCAT_WS('|', {parts}), 256)"

    def start_of(self, sql: str, length: int) -> str:
        # The connection's character set may lack some characters.
        return f"CAST({super().start_of(sql, length)} AS BINARY)"

    def delete_by_id(self, table: str, ids: Sequence[int]) -> str:
        # With IN, it would read the whole of a small table.
        wanted = " UNION ALL ".join(f"SELECT {each} AS wanted" for each in ids)
        joined = f"({wanted}) found STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON id = wanted"
        return f"DELETE {table} FROM {joined}"

    def can_return(self, connection: Any) -> bool:
        return False  # MariaDB can, but not from an UPDATE

    def updates_from_own_table(self, connection: Any) -> bool:
        return bool(connection.mysql_is_mariadb)

    def insert_ignoring(self, into: str) -> str:
        return f"INSERT IGNORE {into}"

    def update_matching(self, table: str, assignments: str, column: str, values: str) -> str:
        # With IN, it would read the whole table.
        joined = f"({values}) found STRAIGHT_JOIN {table} ON {table}.{column} = found.wanted"
        return f"UPDATE {joined} SET {assignments} WHERE 1 = 1"

    def private_options(self, options: dict[str, Any], deadline: float) -> dict[str, Any]:
        limits = dict.fromkeys(("read_timeout", "write_timeout"), math.ceil(deadline))
        own = limits | {"isolation_level": "read committed"}
        return super().private_options(options, deadline) | own

    def begin(self, connection: Any, *, outermost: bool, private: bool) -> None:
        if outermost and private:
            self.limit_idle_time(connection)

    def begin_at_gates(self, connection: Any, *, private: bool) -> None:
        if not private:  # its transaction begins only with the first statement that reads a table
            run(connection, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def limit_idle_time(self, connection: Any) -> None:
        """The limit belongs to the session. A commit lifts it, and a rollback does not."""
        if not _is_limited(connection):
            name = _timeout(connection)
            run(
                connection,
                f"SET @reliable_timeout = @@SESSION.{name}, SESSION {name} = {IDLE_TIMEOUT}",
            )
            connection.connection.reliable_limit = True
        if connection.in_atomic_block and not _keeps_limit(connection):
            # First of the hooks: a slow one would lose the session, and with it those that follow.
            connection.on_commit(lambda: self.lift_idle_limit(connection), robust=True)
            connection.run_on_commit.insert(0, connection.run_on_commit.pop())

    def lift_idle_limit(self, connection: Any) -> None:
        if _is_limited(connection) and not _keeps_limit(connection):
            connection.connection.reliable_limit = (
                False  # first: if this fails, the session is gone
            )
            run(connection, f"SET SESSION {_timeout(connection)} = @reliable_timeout")

    def set_up_private(self, connection: Any, lock_wait: float) -> None:
        def set_up_session() -> None:
            type(connection).init_connection_state(connection)
            wait = math.ceil(lock_wait)  # it counts in whole seconds
            run(connection, f"SET innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}")

        connection.reliable_private = True
        connection.init_connection_state = set_up_session

    def sees_latest(self, connection: Any) -> bool:
        return bool(connection.isolation_level == "read committed")

    def is_locked_out(self, error: BaseException) -> bool:
        return error.args[:1] in ((_LOCK_WAIT_TIMEOUT,), (_DEADLOCK,))

    @contextmanager
    def named_transaction(self, connection: Any, name: str) -> Iterator[None]:
        run(connection, "SELECT GET_LOCK(%s, 0)", name)
        session = connection.connection
        try:
            yield
        finally:
            if connection.connection is session:
                with suppress(Error):  # then the lock has gone with the session
                    run(connection, "SELECT RELEASE_LOCK(%s)", name)

    def end_named_transaction(self, connection: Any, name: str) -> bool:
        (session,) = run(connection, "SELECT IS_USED_LOCK(%s)", name)
        if session:
            run(connection, f"KILL CONNECTION {int(session)}")
        return bool(session)

    @contextmanager
    def one_inserter(self, connection: Any, key: str) -> Iterator[None]:
        """InnoDB deadlocks two sessions that wait on a unique key when its holder rolls back.

        And a deadlock undoes the caller's whole transaction.
        """
        name, ask = f"celery_reliable:{key}", partial(run, connection)
        ask("SELECT GET_LOCK(%s, @@innodb_lock_wait_timeout)", name)
        try:
            yield
        finally:
            if not connection.needs_rollback:
                ask("SELECT RELEASE_LOCK(%s)", name)

    def require_room(self, connection: Any, value: bytes) -> None:
        """The server answers a statement that is too large by dropping the connection."""
        (limit,) = run(connection, "SELECT @@max_allowed_packet")
        if connection.Database.__name__ == "pymysql":  # which sends bytes as hex
            needed = 2 * len(value) + 2**16
        else:
            needed = len(value) + sum(map(value.count, b"\0\n\r\x1a\\'\"")) + 2**16
        if needed > limit:
            raise MessageTooLarge(f"This needs a max_allowed_packet of {needed:,}, not {limit:,}")

    def require_version(self, connection: Any) -> None:
        oldest = _OLDEST_MARIADB if connection.mysql_is_mariadb else _OLDEST_MYSQL
        if connection.mysql_version < oldest:
            needed, found = (".".join(map(str, v)) for v in (oldest, connection.mysql_version))
            raise ImproperlyConfigured(
                f"celery_reliable needs {connection.display_name} {needed} or later, not {found}."
            )

    def is_missing_table(self, error: Exception) -> bool:
        return error.args[:1] == (_NO_TABLE,)


def _is_limited(connection: Any) -> bool:
    return getattr(connection.connection, "reliable_limit", False)


def _keeps_limit(connection: Any) -> bool:
    """MariaDB's limit applies only in a transaction. MySQL's would end a session that is unused."""
    return hasattr(connection, "reliable_private") and bool(connection.mysql_is_mariadb)


def _timeout(connection: Any) -> str:
    return "idle_transaction_timeout" if connection.mysql_is_mariadb else "wait_timeout"
