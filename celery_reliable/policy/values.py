"""One argument as text, in which equal values are equal and different ones differ."""

import copyreg
import dataclasses
import enum
import json
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from types import FunctionType
from typing import Any
from uuid import UUID

#: Gives an object as a worker would receive it. Raises ``ValueError`` if it cannot be sent.
AsSent = Callable[[Any], Any]

SCALARS = (str, int, float, Decimal, UUID, date, time, enum.Enum)
_EXACT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)
_FURTHEST_OFFSET = timedelta(days=1, microseconds=-1)


def unchanged(value: Any) -> Any:
    return value


def same_value(one: object, other: object) -> bool:
    return typed(one) == typed(other)


def plain_text(value: object, spec: str = "", as_sent: AsSent = unchanged) -> str:
    """One value as it stands in a key."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, Mapping | list | tuple | set | frozenset) or _has_no_text(value):
        value = typed(value, as_sent)
    elif type(value) is int and not spec:
        value = _digits(value)
    elif not spec:
        value = canonical(value)
    return format(value, spec)


def _has_no_text(value: object) -> bool:
    """Python would write its address, which a later object may well have too."""
    methods = ("__format__", "__str__", "__repr__")
    return all(getattr(type(value), name) is getattr(object, name) for name in methods)


def canonical(value: Any) -> Any:
    """One form for equal numbers and equal instants, such as 10.00 from a column and a typed 10."""
    if isinstance(value, Decimal) and value.is_finite():
        shortest = value.normalize(_EXACT) if value else Decimal()
        return Decimal(format(shortest, "f")) if shortest.adjusted() in range(100) else shortest
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, datetime) and value.tzinfo:
        return _instant(value)
    return value


def _instant(value: datetime) -> datetime:
    try:
        return value.astimezone(UTC)
    except OverflowError:  # such as datetime.max in a zone, which UTC cannot express
        offset = value.utcoffset() or timedelta()
        furthest = _FURTHEST_OFFSET if value.year == datetime.min.year else -_FURTHEST_OFFSET
        return (value + (furthest - offset)).replace(tzinfo=timezone(furthest))


def _digits(number: int) -> str:
    try:
        return json.dumps(number)
    except ValueError:
        raise ValueError("a number has too many digits for a key: pass it as text") from None


def typed(value: Any, as_sent: AsSent = unchanged) -> str:
    """Text that keeps ``7`` and ``"7"`` apart."""
    try:
        return _typed(value, as_sent, ())
    except RecursionError:
        raise ValueError("an argument is nested too deeply for a key") from None


def _typed(value: Any, as_sent: AsSent, around: tuple[int, ...]) -> str:
    """`around` are the ids of the values that hold it."""
    if isinstance(value, enum.Enum):
        return _typed(value.value, as_sent, around)
    value = canonical(value)
    if isinstance(value, int):
        return _digits(value)
    if value is None or isinstance(value, str | float):
        return json.dumps(value)
    if isinstance(value, bytes | Decimal | UUID | date | time | timedelta):
        return repr(value)
    if id(value) in around:
        return f"<back {len(around) - around.index(id(value))}>"
    within = (*around, id(value))

    def of(part: Any) -> str:
        return _typed(part, as_sent, within)

    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(of, value)) + "]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{of(k)}: {of(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "set(" + ", ".join(sorted(map(of, value))) + ")"
    try:
        received = as_sent(value)
    except ValueError:  # Celery sends a pydantic model as this dict
        received = value.model_dump(mode="json") if hasattr(value, "model_dump") else value
    if type(received) is not type(value):
        return _typed(received, unchanged, around)
    return _by_content(received, (*around, id(received)))


def _by_content(value: Any, within: tuple[int, ...]) -> str:
    """An object that arrives as itself. The bytes of its pickle would differ between processes."""
    if isinstance(value, type | FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__qualname__ + _typed(fields, unchanged, within)
    reduce = copyreg.dispatch_table.get(type(value))
    parts = reduce(value) if reduce else value.__reduce_ex__(4)
    if not isinstance(parts, str):
        parts = [list(part) if isinstance(part, Iterator) else part for part in parts]
    return f"{type(value).__qualname__}({_typed(parts, unchanged, within)})"
