"""The database's clock, in UTC, and the column type that goes with it."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models.sql import Query
from django.utils import timezone

from .connections import alias

NOW = {
    # Not now(), which stands still in a transaction.
    "postgresql": "statement_timestamp()",
    "mysql": "UTC_TIMESTAMP(6)",
    "sqlite": "(strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now') || '000')",
}
#: The same, plus a parameter's number of seconds.
LATER = {
    "postgresql": "(statement_timestamp() + make_interval(secs => %s))",
    "mysql": "(UTC_TIMESTAMP(6) + INTERVAL ROUND(%s * 1000000) MICROSECOND)",
    "sqlite": "(strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now', printf('%%f seconds', %s)) || '000')",
}


def to_utc(value: datetime) -> datetime:
    """A naive time is taken to be in ``TIME_ZONE``, as Django takes it."""
    if timezone.is_naive(value):
        value = timezone.make_aware(value, timezone.get_default_timezone())
    return value.astimezone(UTC)


def to_database(value: datetime | None, vendor: str) -> datetime | str | None:
    if value is None:
        return None
    value = to_utc(value)
    if vendor == "postgresql":
        return value
    return value.replace(tzinfo=None).isoformat(" ", "microseconds")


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
        return to_database(value if prepared else self.get_prep_value(value), connection.vendor)

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        if compiler.connection.vendor == "postgresql" and not compiler.query.subquery:
            sql = f"({sql} AT TIME ZONE 'UTC')"
        return sql, params

    def from_db_value(self, value: datetime | None, *_: object) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Now(models.Expression):
    """The database's time, plus `seconds`."""

    allowed_default = True

    def __init__(self, seconds: float = 0) -> None:
        super().__init__(output_field=InstantField())
        self.seconds = seconds

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        if self.seconds:
            return LATER[connection.vendor], (float(self.seconds),)
        return NOW[connection.vendor], ()


def select(**expressions: Any) -> dict[str, Any]:
    """Evaluate expressions and subqueries in one query that has no table of its own."""
    query = Query(None)
    for name, expression in expressions.items():
        query.add_annotation(expression, name)
    (row,) = query.get_compiler(using=alias()).results_iter()
    return dict(zip(expressions, row, strict=True))


def database_now() -> datetime:
    now: datetime = select(now=Now())["now"]
    return now
