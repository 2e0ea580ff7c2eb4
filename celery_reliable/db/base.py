"""What the ledger asks of a database, done in the way that most of them allow."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import Any, NamedTuple

#: Seconds after which the server ends a transaction whose client has gone quiet.
IDLE_TIMEOUT = 5
#: Seconds that our own connections wait for a lock, and that work for many jobs at once does.
LOCK_WAIT, BRIEF_LOCK_WAIT = 1.0, 0.05


class Statement(NamedTuple):
    """SQL in which ``{now}`` is the database's time, and ``{later}`` adds a parameter to it."""

    sql: str
    params: Sequence[object] = ()


def run(connection: Any, sql: str, *params: object) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(sql, params or None)
        return cursor.fetchone() if cursor.description else None


class Dialect:
    """Each method's `connection` is Django's wrapper."""

    clock: str
    #: These three have a ``{}`` for a time.
    literal: str
    now = "{}"
    later: str
    #: Laid under the project's options on a private connection.
    network_options: dict[str, int] = {}
    #: One statement can write several tables.
    chains_writes = False
    #: A unique key is tried by one session at a time, under `one_inserter`.
    serialises_inserts = False
    survives_fork = True
    #: One process may lose touch with it while others go on.
    can_be_cut_off = True
    #: While one transaction has written, no other can.
    has_one_writer = False
    #: `socket_of` works. Otherwise a connection keeps the deadline that it was opened with.
    can_be_broken_off = False
    #: Ends a ``SELECT`` that locks the rows which it can have at once.
    skip_locked = "FOR UPDATE SKIP LOCKED"
    #: It keeps the index entry of a row that it skips, unless it goes by the primary key.
    locks_skipped_entries = False
    #: Ends one that waits for them.
    for_update = "FOR UPDATE"
    #: A true condition. A statement that has it may commit without waiting for the disk.
    may_be_lost = "1 = 1"

    def to_database(self, utc: datetime) -> datetime | str:
        return utc.replace(tzinfo=None).isoformat(" ", "microseconds")

    def selected_time(self, sql: str) -> str:
        """A time as it is selected, so that it is read in UTC."""
        return sql

    def seconds_between(self, start: str, end: str) -> str:
        """As a float, from two columns."""
        raise NotImplementedError

    def clamped(self, sql: str, params: Any, least: object, most: object) -> tuple[str, Any]:
        """A selected value, kept within what Python can hold."""
        return sql, params

    def exact_text(self, connection: Any, length: int | None) -> str:
        return f"varchar({length})"

    def any_text(self) -> tuple[str, str]:
        """The type as Django knows it, and as a column is defined."""
        return "text", "text"

    def snapshot(self, columns: Sequence[tuple[str, Any]]) -> str:
        """From each column's SQL and field, one text that changes when any of them does."""
        return "(" + " || '|' || ".join(f"COALESCE({sql}, '')" for sql, _ in columns) + ")"

    def is_nth(self, column: str, place: str, words: Sequence[str]) -> str:
        """SQL that is true if `column` has the word at `place`, from 1, and otherwise false."""
        cases = (f"WHEN {n} THEN {column} = '{word}'" for n, word in enumerate(words, 1))
        return f"(CASE {place} {' '.join(cases)} ELSE 1 = 0 END)"

    def as_text(self, sql: str) -> str:
        """One side of a comparison of texts."""
        return sql

    def size_of(self, sql: str) -> str:
        """The bytes in a text."""
        return f"OCTET_LENGTH({sql})"

    def start_of(self, sql: str, length: int) -> str:
        """At least the first `length` bytes of a text, as bytes if it may be any."""
        return f"SUBSTR({sql}, 1, {length})"

    def delete_by_id(self, table: str, ids: Sequence[int]) -> str:
        """It must not wait for any other row, such as one that has yet to commit."""
        return f"DELETE FROM {table} WHERE id IN ({', '.join(map(str, ids))})"

    def can_return(self, connection: Any) -> bool:
        return bool(connection.features.can_return_columns_from_insert)

    def updates_from_own_table(self, connection: Any) -> bool:
        return True

    def insert_ignoring(self, into: str) -> str:
        return f"INSERT {into} ON CONFLICT DO NOTHING"

    def first_of_each(self, table: str, where: str, group: str, column: str) -> str:
        """SQL for the least `column` of each `group`, which an index has in that order."""
        return f"SELECT {group}, MIN({column}) AS least FROM {table} WHERE {where} GROUP BY {group}"

    def update_matching(self, table: str, assignments: str, column: str, values: str) -> str:
        """An ``UPDATE``, by index, of the rows whose `column` is one that a query calls `wanted`.

        It ends in a condition.
        """
        return f"UPDATE {table} SET {assignments} WHERE {column} IN ({values})"

    def private_options(self, options: dict[str, Any], deadline: float) -> dict[str, Any]:
        return self.network_options | options

    def set_up_private(self, connection: Any, lock_wait: float) -> None:
        """Called once for a new wrapper."""

    def socket_of(self, connection: Any) -> int:
        """For breaking off a call. Raises if the driver keeps its own time, or has no socket."""
        raise NotImplementedError

    def is_limited_only_in_transactions(self, connection: Any) -> bool:
        """Whether a write outside one could wait for a lock, and commit after we have left."""
        return False

    def limit_lock_wait(self, connection: Any, seconds: float) -> None:
        """For the rest of a transaction, as far as the server can."""

    def is_in_transaction(self, connection: Any) -> bool:
        """Without connecting, and from any thread."""
        return bool(connection.in_atomic_block)

    def sees_latest(self, connection: Any) -> bool:
        """Whether a read in its open transaction is past any snapshot."""
        return True

    def is_locked_out(self, error: BaseException) -> bool:
        """Whether a statement lost a wait for another transaction's lock. Its session is sound."""
        return False

    def named_transaction(self, connection: Any, name: str) -> AbstractContextManager[None]:
        """Entered just inside a transaction and left after it, so that others can end it."""
        return nullcontext()

    def end_named_transaction(self, connection: Any, name: str) -> bool:
        """End the session that is in it. False if there is none."""
        return False

    def execute(self, connection: Any, sql: str, params: Sequence[object], *, once: bool) -> Any:
        """Returns a cursor. A statement that is run only `once` is not worth preparing."""
        cursor = connection.cursor()
        cursor.execute(sql, params)
        return cursor

    def execute_hot(self, connection: Any, sql: str, params: Sequence[object]) -> Any:
        """`execute` for a worker, of a statement that returns only integers, bytes and text."""
        return self.execute(connection, sql, params, once=False)

    def begin(self, connection: Any, *, outermost: bool, private: bool) -> None:
        """Called first in each of the ledger's transactions."""

    def begin_at_gates(self, connection: Any, *, private: bool) -> None:
        """Called after `begin`. A private connection is at READ COMMITTED already."""

    def lock_for_writing(self, connection: Any) -> None:
        pass

    def limit_idle_time(self, connection: Any) -> None:
        pass

    def limiting_idle_time(self, connection: Any) -> str:
        """`limit_idle_time`, by the time that a statement with the returned condition has run."""
        self.limit_idle_time(connection)
        return "1 = 1"

    def lift_idle_limit(self, connection: Any) -> None:
        pass

    def one_inserter(self, connection: Any, key: str) -> AbstractContextManager[None]:
        return nullcontext()

    def require_room(self, connection: Any, value: bytes) -> None:
        """Raise `MessageTooLarge` if no statement could carry this."""

    def require_version(self, connection: Any) -> None:
        """May connect. For most databases, Django's own minimum is enough."""

    def is_missing_table(self, error: Exception) -> bool:
        raise NotImplementedError
