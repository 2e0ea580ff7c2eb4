from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import partial
from typing import Any

from django.db import models

from ..threads import is_green
from . import libpq
from .base import IDLE_TIMEOUT, Dialect, run
from .libpq import Statements, numbered

# Every query has an index, and a queue's statistics are always out of date. So order only by what
# that index has: even the order by id that Django's first() adds can make a query walk the table.
_SESSION = f"""
    SET enable_seqscan = off; SET enable_sort = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan; SET datestyle = ISO; SET bytea_output = hex;
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = {IDLE_TIMEOUT * 1000}
"""
_LOCK_NOT_AVAILABLE, _DEADLOCK, _NO_TABLE = "55P03", "40P01", "42P01"
#: A connection that has run this many statements is likely to be kept, so preparing pays.
_PREPARE_AFTER = 5


class PostgreSQL(Dialect):
    clock = "statement_timestamp()"  # not now(), which stands still in a transaction
    literal = "'{}+00'::timestamptz"
    later = "({} + make_interval(secs => %s))"
    network_options = {"connect_timeout": 5, "keepalives_idle": 5, "tcp_user_timeout": 10_000}
    chains_writes = can_be_broken_off = True
    may_be_lost = "set_config('synchronous_commit', 'off', true) = 'off'"

    def to_database(self, utc: datetime) -> datetime:
        return utc

    def selected_time(self, sql: str) -> str:
        return f"({sql} AT TIME ZONE 'UTC')"

    def seconds_between(self, start: str, end: str) -> str:
        return f"date_part('epoch', {end} - {start})"  # EXTRACT gives a numeric, which is slow

    def clamped(self, sql: str, params: Any, least: object, most: object) -> tuple[str, Any]:
        # LEAST and GREATEST would turn NULL into a bound.
        cases = f"WHEN {sql} < '{least}' THEN '{least}' WHEN {sql} > '{most}' THEN '{most}'"
        return f"(CASE {cases} ELSE {sql} END)", tuple(params) * 3

    def exact_text(self, connection: Any, length: int | None) -> str:
        # For "varchar", Django would add an index to serve LIKE.
        return f'character varying({length}) COLLATE "C"'

    def snapshot(self, columns: Sequence[tuple[str, Any]]) -> str:
        def written(sql: str, field: Any) -> str:
            # A generated column may not depend on the session's time zone or styles.
            if isinstance(field, models.DateTimeField):
                sql = f"extract(epoch from {sql} - '1970-01-01 00:00+00'::timestamptz)"
            elif isinstance(field, models.DurationField):
                sql = f"extract(epoch from {sql})"
            return f"({sql})::text"

        return super().snapshot([(written(*column), None) for column in columns])

    def is_nth(self, column: str, place: str, words: Sequence[str]) -> str:
        return f"(({column} = ('{{{','.join(words)}}}'::text[])[{place}]) IS TRUE)"

    def as_text(self, sql: str) -> str:
        # A new session would read all its operators to find the one for "varchar".
        return f"({sql})::text"

    def first_of_each(self, table: str, where: str, group: str, column: str) -> str:
        # It hops along the index, where GROUP BY would read every row.
        def first(after: str) -> str:
            rows = f"SELECT {group}, {column} FROM {table} WHERE {where} {after}"
            return f"({rows} ORDER BY {group}, {column} LIMIT 1)"

        previous = ", ".join(f"hops.{name.strip()}" for name in group.split(","))
        return f"""
            WITH RECURSIVE hops AS ({first("")} UNION ALL
                SELECT next.* FROM hops, LATERAL {first(f"AND ({group}) > ({previous})")} next
            ) SELECT {group}, {self.selected_time(column)} AS least FROM hops
        """

    def update_matching(self, table: str, assignments: str, column: str, values: str) -> str:
        # With IN, the planner may walk the table and look each row up among the values.
        return f"UPDATE {table} SET {assignments} WHERE {column} = ANY(ARRAY({values}))"

    def private_options(self, options: dict[str, Any], deadline: float) -> dict[str, Any]:
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        options = super().private_options(options, deadline)
        options["isolation_level"] = IsolationLevel.READ_COMMITTED  # each driver has its own number
        options.pop("pool", None)
        # psycopg cannot prepare `_SESSION`, and after a rollback would deallocate our statements.
        options.pop("prepare_threshold", None)
        return options

    def set_up_private(self, connection: Any, lock_wait: float) -> None:
        connection.reliable_lock_wait = lock_wait
        connection.init_connection_state = partial(_tune_session, connection)

    def socket_of(self, connection: Any) -> int:
        return int(connection.connection.fileno())

    def is_limited_only_in_transactions(self, connection: Any) -> bool:
        if not _is_private(connection):
            return False
        connection.ensure_connection()
        return not connection.reliable_tuned

    def limit_lock_wait(self, connection: Any, seconds: float) -> None:
        run(connection, f"SET LOCAL {_lock_timeout(seconds)}")

    def sees_latest(self, connection: Any) -> bool:
        return bool(run(connection, "SHOW transaction_isolation")[0] == "read committed")

    def is_locked_out(self, error: BaseException) -> bool:
        return _code(error) in (_LOCK_NOT_AVAILABLE, _DEADLOCK)

    def named_transaction(self, connection: Any, name: str) -> AbstractContextManager[None]:
        # It ends with the transaction, also behind a pooler. Unlike an advisory lock it takes no
        # snapshot, so a body can still choose its isolation level.
        self._set_local(connection, f"application_name = '{name}'")
        return nullcontext()

    def end_named_transaction(self, connection: Any, name: str) -> bool:
        named = "pg_stat_activity WHERE application_name = %s AND datname = current_database()"
        return bool(run(connection, f"SELECT pg_terminate_backend(pid) FROM {named}", name))

    def execute(self, connection: Any, sql: str, params: Sequence[object], *, once: bool) -> Any:
        if once and hasattr(connection.Database, "RawCursor") and not connection.queries_logged:
            # psycopg is slow to find thousands of "%s".
            connection.cursor()
            cursor = connection._prepare_cursor(
                connection.Database.RawCursor(connection.connection)
            )
            cursor.execute(numbered(sql), params)
            return cursor
        if once or not _worth_preparing(connection):
            return super().execute(connection, sql, params, once=once)
        raw = connection.connection
        cursor = connection._prepare_cursor(connection.Database.Cursor(raw))
        threshold, raw.prepare_threshold = raw.prepare_threshold, 0  # Django leaves preparing off
        try:
            cursor.execute(sql, params)
        finally:
            raw.prepare_threshold = threshold
        return cursor

    def execute_hot(self, connection: Any, sql: str, params: Sequence[object]) -> Any:
        raw = connection.connection
        if not hasattr(raw, "reliable_statements"):
            if not (
                _can_use_libpq(connection) and _is_private(connection) and _is_direct(connection)
            ):
                return self.execute(connection, sql, params, once=False)
            raw.reliable_statements = Statements(raw)
        return raw.reliable_statements.execute(connection, sql, params)

    def begin(self, connection: Any, *, outermost: bool, private: bool) -> None:
        if outermost:
            self.limit_idle_time(connection)

    def begin_at_gates(self, connection: Any, *, private: bool) -> None:
        if not private:
            self._set_local(connection, "transaction_isolation = 'read committed'")
        self._set_local(connection, "synchronous_commit = off")

    def _set_local(self, connection: Any, setting: str) -> None:
        (libpq.run if _can_use_libpq(connection) else run)(connection, f"SET LOCAL {setting}")

    def limit_idle_time(self, connection: Any) -> None:
        limits = f"SET LOCAL idle_in_transaction_session_timeout = {IDLE_TIMEOUT * 1000}"
        if not _is_private(connection):
            run(connection, limits)
        elif self.is_limited_only_in_transactions(connection):
            run(connection, f"{limits}; SET LOCAL {_lock_timeout(connection.reliable_lock_wait)}")

    def limiting_idle_time(self, connection: Any) -> str:
        limit = f"set_config('idle_in_transaction_session_timeout', '{IDLE_TIMEOUT}s', true)"
        return f"{limit} IS NOT NULL"

    def is_missing_table(self, error: Exception) -> bool:
        return _code(error) == _NO_TABLE


def _can_use_libpq(connection: Any) -> bool:
    # libpq would block every greenlet.
    return hasattr(connection.connection, "pgconn") and not is_green()


def _code(error: BaseException) -> str | None:
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


def _lock_timeout(seconds: float) -> str:
    return f"lock_timeout = {round(seconds * 1000)}"


def _is_private(connection: Any) -> bool:
    return hasattr(connection, "reliable_lock_wait")


def _is_direct(connection: Any) -> bool:
    """Whether a connection has a session to itself, with psycopg 3 and no pooler."""
    raw = connection.connection
    if not hasattr(raw, "pgconn"):
        return False
    if not hasattr(raw, "reliable_direct"):
        raw.reliable_direct = _has_own_session(connection)
    return bool(raw.reliable_direct)


def _has_own_session(connection: Any) -> bool:
    raw = connection.connection
    with connection.wrap_database_errors, raw.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] == raw.info.backend_pid)  # a pooler makes one up


def _tune_session(connection: Any) -> None:
    type(connection).init_connection_state(connection)
    connection.reliable_tuned = _has_own_session(connection)
    if connection.reliable_tuned:
        with connection.wrap_database_errors:
            # With a level of its own, psycopg2 resets the session's at every transaction.
            connection.connection.isolation_level = None
            lock_timeout = _lock_timeout(connection.reliable_lock_wait)
            connection.connection.cursor().execute(f"{_SESSION}; SET {lock_timeout}")


def _worth_preparing(connection: Any) -> bool:
    # Not on a private connection, where psycopg's DEALLOCATE ALL would undo what `libpq` prepared.
    if _is_private(connection) or connection.queries_logged:
        return False
    connection.close_if_health_check_failed()
    raw = connection.connection
    if not hasattr(raw, "pgconn") or raw.closed:
        return False
    raw.reliable_uses = getattr(raw, "reliable_uses", 0) + 1
    return raw.reliable_uses >= _PREPARE_AFTER and _is_direct(connection)
