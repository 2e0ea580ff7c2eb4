"""Prepared statements straight on libpq, for those that every attempt runs.

A batch has many parameters, for which Django's and psycopg's cursors take long, with the GIL held.
"""

from binascii import a2b_hex
from collections.abc import Sequence
from typing import Any

#: By the id of a type, which is otherwise read as text.
_READERS = dict.fromkeys((20, 21, 23), int) | {
    16: b"t".__eq__,
    17: lambda value: a2b_hex(value[2:]),
}
_IDLE = 0  # PQTRANS_IDLE
_OK = (1, 2)  # PGRES_COMMAND_OK and PGRES_TUPLES_OK
#: Each size of batch is a statement of its own, whose plan takes the server's memory.
_MOST_PREPARED = 200


def numbered(sql: str) -> str:
    first, *rest = sql.split("%s")
    return first + "".join(f"${number}{text}" for number, text in enumerate(rest, 1))


class Result:
    """The part of a cursor that callers use, for rows of integers, flags, bytes and text."""

    def __init__(self, result: Any, readers: list[Any]) -> None:
        #: One for each column. All results of a statement share the list, and the first fills it.
        self.result, self.readers = result, readers
        self.rowcount: int = result.command_tuples

    def fetchall(self) -> list[list[Any]]:
        result, readers = self.result, self.readers
        if not readers:
            types = map(result.ftype, range(result.nfields))
            readers += [_READERS.get(each, bytes.decode) for each in types]
        return [
            [
                None if (value := result.get_value(row, column)) is None else read(value)
                for column, read in enumerate(readers)
            ]
            for row in range(result.ntuples)
        ]


class Statements:
    """Belongs to one session, which must not be a pooler's."""

    def __init__(self, raw: Any) -> None:
        self.session = raw.pgconn
        self.prepared: dict[str, tuple[bytes, list[Any]]] = {}

    def execute(self, wrapper: Any, sql: str, params: Sequence[object]) -> Result:
        values = [
            value if value is None or type(value) is bytes else str(value).encode()
            for value in params
        ]
        formats = [type(value) is bytes for value in params]
        with wrapper.wrap_database_errors:
            if "\0" in "".join([value for value in params if isinstance(value, str)]):
                raise wrapper.Database.DataError("libpq would end this text at its NUL")
            # psycopg begins a transaction only with its first statement, which may be this one.
            if not wrapper.autocommit and self.session.transaction_status == _IDLE:
                _checked(wrapper, self.session.exec_(b"BEGIN"))
            name, readers = self.prepared.get(sql) or self._prepare(wrapper, sql)
            result = self.session.exec_prepared(name, values, formats)
            return Result(_checked(wrapper, result), readers)

    def _prepare(self, wrapper: Any, sql: str) -> tuple[bytes, list[Any]]:
        if len(self.prepared) >= _MOST_PREPARED:
            _checked(wrapper, self.session.exec_(b"DEALLOCATE ALL"))
            self.prepared.clear()
        name = b"reliable_%d" % len(self.prepared)
        _checked(wrapper, self.session.prepare(name, numbered(sql).encode()))
        return self.prepared.setdefault(sql, (name, []))


def run(wrapper: Any, sql: str) -> None:
    """A statement with no parameters or rows, in one round trip with any ``BEGIN`` that is due."""
    raw = wrapper.connection
    if not wrapper.autocommit and raw.pgconn.transaction_status == _IDLE:
        level = raw.isolation_level and f"ISOLATION LEVEL {raw.isolation_level.name}"
        sql = f"BEGIN {(level or '').replace('_', ' ')}; {sql}"
    with wrapper.wrap_database_errors:
        _checked(wrapper, raw.pgconn.exec_(sql.encode()))


def _checked(wrapper: Any, result: Any) -> Any:
    if result.status in _OK:
        return result
    driver, session = wrapper.Database, wrapper.connection.pgconn
    if session.status != driver.pq.ConnStatus.OK:
        raise driver.OperationalError(session.error_message.decode(errors="replace"))
    raise driver.errors.error_from_result(result)
