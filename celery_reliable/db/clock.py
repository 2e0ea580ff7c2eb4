"""The database's clock, in UTC, and the column type that goes with it."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models.sql import Query
from django.utils import timezone
from django.utils.dateparse import parse_datetime

from .base import Dialect, run
from .connections import alias, connection
from .support import dialect_of

#: Added by `celery_reliable.testing`. Each gives the time if a test has frozen it, else None.
test_clocks: list[Callable[[], datetime | None]] = []


def frozen_time() -> datetime | None:
    return next(filter(None, (read() for read in test_clocks)), None) if test_clocks else None


def with_clock(sql: str, dialect: Dialect, frozen: datetime | None) -> str:
    """`sql`, in which ``{now}`` is the database's time and ``{later}`` adds a parameter to it."""
    clock = dialect.clock
    if frozen:
        clock = dialect.literal.format(f"{to_utc(frozen):%Y-%m-%d %H:%M:%S.%f}")
    return sql.format(now=dialect.now.format(clock), later=dialect.later.format(clock))


def to_utc(value: datetime) -> datetime:
    """A naive time is taken to be in ``TIME_ZONE``, as Django takes it."""
    if timezone.is_naive(value):
        value = timezone.make_aware(value, timezone.get_default_timezone())
    return value.astimezone(UTC)


def from_selected(value: object) -> datetime:
    """A `Dialect.selected_time` that Django has not read."""
    return datetime.fromisoformat(f"{value}Z")


def to_database(value: datetime | None, wrapper: Any = None) -> datetime | str | None:
    return value and dialect_of(wrapper or connection()).to_database(to_utc(value))


if TYPE_CHECKING:
    _DateTimeField = models.DateTimeField[Any, Any]
else:
    _DateTimeField = models.DateTimeField


class InstantField(_DateTimeField):
    """Stored in UTC and read as aware, even with ``USE_TZ`` off: local times repeat."""

    def get_prep_value(self, value: Any) -> Any:
        value = self.to_python(value)
        return value and to_utc(value)

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        if hasattr(value, "as_sql"):
            return value
        return to_database(value if prepared else self.get_prep_value(value), connection)

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        if not compiler.query.subquery:
            sql = dialect_of(compiler.connection).selected_time(sql)
        return sql, params

    def from_db_value(self, value: datetime | None, *_: object) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Now(models.Expression):
    """The database's time, plus `seconds`."""

    allowed_default = True
    frozen: datetime | None = None

    def __init__(self, seconds: float = 0) -> None:
        super().__init__(output_field=InstantField())
        self.seconds = seconds

    def resolve_expression(self, *args: Any, **kwargs: Any) -> Any:
        resolved = super().resolve_expression(*args, **kwargs)
        resolved.frozen = frozen_time()  # only queries come here, and a column's default does not
        return resolved

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        sql, params = ("{later}", (float(self.seconds),)) if self.seconds else ("{now}", ())
        return with_clock(sql, dialect_of(connection), self.frozen), params


class SecondsBetween(models.Func):
    """From the time in one column to that in another."""

    output_field = models.FloatField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        (start, _), (end, _) = map(compiler.compile, self.get_source_expressions())
        return dialect_of(connection).seconds_between(start, end), ()


def select(**expressions: Any) -> dict[str, Any]:
    """Evaluate expressions and subqueries in one query that has no table of its own."""
    (row,) = _compiler(expressions).results_iter()
    return dict(zip(expressions, row, strict=True))


def select_often(expressions: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`select` for times and numbers, from a function that always gives the same expressions.

    Django takes longer to write such a query than the database does to answer it.
    """
    frozen = frozen_time()
    names, sql, params = _written(expressions, dialect_of(connection()), frozen)
    if frozen != frozen_time():  # a test has changed the clock meanwhile
        _written.cache_clear()
    row = [parse_datetime(v) if isinstance(v, str) else v for v in run(connection(), sql, *params)]
    return {
        name: value.replace(tzinfo=UTC) if isinstance(value, datetime) else value
        for name, value in zip(names, row, strict=True)
    }


@lru_cache(maxsize=8)
def _written(expressions: Callable[[], dict[str, Any]], *_: object) -> tuple[list[str], str, Any]:
    named = expressions()
    sql, params = _compiler(named).as_sql()
    return list(named), sql, params


def _compiler(expressions: dict[str, Any]) -> Any:
    query = Query(None)
    for name, expression in expressions.items():
        query.add_annotation(expression, name)
    return query.get_compiler(using=alias())


def database_now() -> datetime:
    now: datetime = select(now=Now())["now"]
    return now
