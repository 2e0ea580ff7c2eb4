"""Runs the hand-written statements on a job's hot path."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

from .base import Dialect, Statement
from .clock import frozen_time, with_clock
from .connections import connection
from .support import dialect_of
from .transactions import in_transaction, transaction

T = TypeVar("T")

LARGE = 2**18
#: A statement with more parameters is not likely to come again, and nor is a hot one.
_FEW, _FEW_IF_HOT = 64, 300

Rows = list[Sequence[Any]]

_with_clock = lru_cache(maxsize=512)(with_clock)


def dialect() -> Dialect:
    return dialect_of(connection())


def execute(sql: str, params: Sequence[object] = (), *, hot: bool = False) -> Any:
    """Run a `Statement` that returns only integers, bytes and text. Gives its rows and their count.

    One that workers run for each job is `hot`. No signal interrupts that, so it must not wait long.
    """
    current = connection()
    its = dialect_of(current)
    if len(params) > (_FEW_IF_HOT if hot else _FEW):
        return its.execute(current, with_clock(sql, its, frozen_time()), params, once=True)
    sql = _with_clock(sql, its, frozen_time())
    if hot:
        return its.execute_hot(current, sql, params)
    return its.execute(current, sql, params, once=False)


def in_batches(values: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    """By default, few enough for the parameters of one statement."""
    return (values[start : start + size] for start in range(0, len(values), size))


def add_rows(into: str, rows: Sequence[Sequence[object]]) -> int:
    """Returns how many met no conflict."""
    count = 0
    for some in in_batches(rows):
        values = ", ".join([f"({marks(some[0])})"] * len(some))
        sql = dialect().insert_ignoring(f"{into} VALUES {values}")
        count += execute(sql, [value for row in some for value in row]).rowcount
    return count


def may_be_lost() -> str:
    """A true condition, with which a statement on its own need not wait for the disk."""
    return "1 = 1" if in_transaction() else dialect().may_be_lost


def marks(values: Collection[object]) -> str:
    return ", ".join(["%s"] * len(values))


def write(
    first: Statement,
    columns: str,
    then: Sequence[Statement],
    read_back: Callable[[Any], Rows],
) -> Rows:
    """Change some jobs, and other tables for just those jobs, all or nothing.

    Returns `columns` of the changed rows, with `then` ``number`` first. Where the database
    cannot say which those are, `read_back` finds them, given the cursor. In `then`,
    ``IN ({numbers})`` picks their numbers, and ``{changed}`` is a table of them.
    """
    current, (sql, params) = connection(), first
    its = dialect_of(current)
    if its.chains_writes:
        params = [value for each in (first, *then) for value in each.params]
        sql = _chained(sql, columns, *[each.sql for each in then])
        with transaction() if its.is_limited_only_in_transactions(current) else nullcontext():
            return list(execute(sql, params, hot=True).fetchall())
    with transaction() if then else nullcontext():
        if its.can_return(current):
            rows = list(execute(f"{sql} RETURNING {columns}", params, hot=True).fetchall())
        else:
            cursor = execute(*first)
            rows = read_back(cursor) if cursor.rowcount else []
        for_jobs([row[0] for row in rows] if then else [], then)
    return rows


def for_jobs(numbers: Sequence[int], statements: Sequence[Statement]) -> None:
    """Run statements that have ``{numbers}`` or ``{changed}`` in them, as for `write`."""
    texts = [str(int(number)) for number in numbers]
    table = " UNION ALL ".join(f"SELECT {number} AS number" for number in texts)
    for sql, values in statements if numbers else ():
        execute(_filled(sql, f"IN ({', '.join(texts)})", f"({table}) changed"), values)


@lru_cache(maxsize=512)
def _chained(first: str, columns: str, *then: str) -> str:
    first += f" RETURNING {columns}"
    # With IN, the planner may walk the table and look each row up among the changed ones.
    rest = [_filled(sql, "= ANY(ARRAY(SELECT number FROM changed))", "changed") for sql in then]
    steps = "".join(f", step{index} AS ({sql})" for index, sql in enumerate(rest))
    return f"WITH changed AS ({first}){steps} SELECT * FROM changed" if then else first


def _filled(sql: str, among: str, table: str) -> str:
    return sql.replace("IN ({numbers})", among).replace("{changed}", table)


def by_row(column: str, key: str, values: Mapping[Any, object]) -> Statement:
    """An expression for `column` that gives each row, known by its `key`, a value of its own."""
    first, *others = values.values()
    if others.count(first) == len(others):
        return Statement("%s", [first])
    # The ELSE gives the parameters their type.
    cases = f"CASE {key}{' WHEN %s THEN %s' * len(values)} ELSE {column} END"
    return Statement(cases, [*chain.from_iterable(values.items())])


def one_of(column: str, values: Collection[object]) -> Statement:
    return Statement(f"{column} IN ({marks(values)})", list(values))


def ending_in(statement: Statement, sql: str) -> Statement:
    return Statement(f"{statement.sql} {sql}", statement.params)


def unindexed(condition: str) -> str:
    """For rows that are found by a key. A planner might read all that meet the condition."""
    return f"CASE WHEN {condition} THEN 1 END = 1"


def equals(column: str, value: Statement) -> Statement:
    return Statement(f"{column} = {value.sql}", value.params)


def all_of(*conditions: Statement | str) -> Statement:
    each = [Statement(one) if isinstance(one, str) else one for one in conditions]
    return Statement(" AND ".join(sql for sql, _ in each), [v for _, some in each for v in some])


def require_room(value: bytes) -> None:
    if len(value) > LARGE:
        dialect().require_room(connection(), value)
