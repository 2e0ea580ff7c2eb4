from contextlib import suppress
from typing import Any

from .base import Dialect, run


class SQLite(Dialect):
    clock = "'now'"
    literal = "'{}'"
    now = "(strftime('%%Y-%%m-%%d %%H:%%M:%%f', {}) || '000')"
    later = "(strftime('%%Y-%%m-%%d %%H:%%M:%%f', {}, printf('%%f seconds', %s)) || '000')"
    # A child inherits SQLite's record of this process's file locks, but not the locks.
    survives_fork = False
    can_be_cut_off = False
    has_one_writer = True
    skip_locked = for_update = ""  # the one writer has them all

    def seconds_between(self, start: str, end: str) -> str:
        return f"((julianday({end}) - julianday({start})) * 86400)"

    def size_of(self, sql: str) -> str:
        return f"LENGTH(CAST({sql} AS BLOB))"

    def start_of(self, sql: str, length: int) -> str:
        # As text it would end at a NUL, and invalid UTF-8 would fail the whole query.
        return super().start_of(f"CAST({sql} AS BLOB)", length)

    def begin(self, connection: Any, *, outermost: bool, private: bool) -> None:
        if outermost or not private:
            self.lock_for_writing(connection)

    def lock_for_writing(self, connection: Any) -> None:
        # A transaction that reads first fails instead of waiting.
        run(connection, "UPDATE celery_reliable_tally SET count = count WHERE 0")

    def is_in_transaction(self, connection: Any) -> bool:
        # With AUTOCOMMIT off it may have the one lock outside any block.
        with suppress(AttributeError, connection.Database.Error):  # it is closed
            return bool(connection.in_atomic_block or connection.connection.in_transaction)
        return False

    def is_missing_table(self, error: Exception) -> bool:
        return str(error).startswith("no such table")
