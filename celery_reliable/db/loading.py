"""Model objects from hand-written queries.

Django takes several times as long to write such a query as the database does to answer it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from django.db import models

from .base import Dialect, Statement
from .clock import InstantField, from_selected
from .connections import alias
from .statements import dialect, execute

M = TypeVar("M", bound=models.Model)

_READERS: dict[type, Callable[[Any], object]] = {
    InstantField: from_selected,
    models.BooleanField: bool,
}


def load(model: type[M], where: Statement, without: tuple[str, ...] = (), **more: str) -> list[M]:
    """Each has the database's time as `now`, and an attribute for each SQL expression in `more`."""
    names, columns, readers = _layout(model, without, dialect())
    sql = f"SELECT {', '.join([columns, *more.values()])} FROM {model._meta.db_table}"
    found, count, database = [], len(names), alias()
    for row in execute(f"{sql} WHERE {where.sql}", where.params, hot=True).fetchall():
        values = list(row)
        for index, read in readers:
            if values[index] is not None:
                values[index] = read(values[index])
        loaded = model.from_db(database, names, values[:count])
        vars(loaded).update(zip(("now", *more), values[count:], strict=True))
        found.append(loaded)
    return found


@cache
def _layout(model: Any, without: tuple[str, ...], its: Dialect) -> tuple[set[str], str, list[Any]]:
    fields = [field for field in model._meta.concrete_fields if field.name not in without]
    columns = [*((field.column, type(field)) for field in fields), ("{now}", InstantField)]
    sql = (its.selected_time(name) if kind is InstantField else name for name, kind in columns)
    readers = [(n, _READERS[kind]) for n, (_, kind) in enumerate(columns) if kind in _READERS]
    return {field.attname for field in fields}, ", ".join(sql), readers
