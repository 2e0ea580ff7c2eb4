"""Arguments that only an entry's code has: lazy ones, and those that JSON cannot hold.

The row has a placeholder for each, which a beat that declares the entry fills in as it fires.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from celery.beat import BeatLazyFunc

from ..models import Schedule
from ..models.schedule_fields import from_json, to_json

_MARK = "__from_code__"
FIELDS = ("args", "kwargs", "options")


def set_aside(field: str, items: Any, *, exact: bool) -> tuple[Any, dict[str, Any]]:
    """A list or dict with placeholders, and the values that they stand for, by place.

    `exact` is for a serializer that tells a tuple from a list, and the key 1 from "1".
    """
    kept, aside = items.copy(), {}
    for key, value in items.items() if isinstance(items, dict) else enumerate(items):
        if not _fits(value, exact=exact):
            place = f"{field}[{key}]"
            kept[key], aside[place] = {_MARK: place}, value
    return kept, aside


def _fits(value: Any, *, exact: bool) -> bool:
    try:
        text = to_json(value)
        return not exact or bool(from_json(text) == value)
    except Exception:
        return False


def _place(value: Any) -> str | None:
    return str(value[_MARK]) if isinstance(value, dict) and value.keys() == {_MARK} else None


def places_in(items: Any) -> Iterator[str]:
    if isinstance(items, dict | list | tuple):
        yield from filter(None, map(_place, items.values() if isinstance(items, dict) else items))


def places(row: Schedule) -> set[str]:
    return {place for field in FIELDS for place in places_in(getattr(row, field))}


def evaluate(row: Schedule, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values for one fire. This runs user code."""
    wanted = places(row)
    return {
        place: value() if isinstance(value, BeatLazyFunc) else value
        for place, value in values.items()
        if place in wanted
    }


def fill(items: Any, values: Mapping[str, Any]) -> Any:
    def filled(value: Any) -> Any:
        return values[place] if (place := _place(value)) else value

    if isinstance(items, dict):
        return {name: filled(value) for name, value in items.items()}
    return [filled(value) for value in items]
