"""What `iterate` can go through, from any place on."""

import time
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from django.db.models import F, Manager, Model, OrderBy, QuerySet
from django.db.models.query import FlatValuesListIterable, ModelIterable, ValuesIterable

from ..calls.errors import final
from ..policy.keys import digest
from ..policy.values import SCALARS

#: A chunk has the rows for about a second's work, so that none is stale for long.
_FIRST_CHUNK, _SMALLEST_CHUNK, _LARGEST_CHUNK = 100, 10, 1000


class Source:
    #: Places of sources with different names mean nothing to each other.
    name: str

    def begin(self) -> None:
        """For the first time."""

    def landmark(self, place: Any) -> Any:
        """What is saved beside a place."""
        raise NotImplementedError

    def resume(self, place: Any, landmark: Any) -> None:
        raise NotImplementedError

    def count_after(self, place: Any) -> int:
        raise NotImplementedError

    def after(self, place: Any) -> Iterator[tuple[Any, Any]]:
        """Each item after its place. None is the place before the first."""
        raise NotImplementedError


def source_of(items: Any) -> Source:
    if isinstance(items, Manager | QuerySet):
        return _Rows(items.all())
    if isinstance(items, Sequence):
        return _Positions(items)
    raise final(
        TypeError(
            f"iterate() takes a queryset or a sequence, not a {type(items).__name__}, which has "
            "no places to resume from. Pass a list that is the same on each attempt, "
            "or keep your own with checkpoint()."
        )
    )


class _Positions(Source):
    name = "a sequence"

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def landmark(self, place: Any) -> Any:
        """The item that was done last, if that can be told from others, and else the length."""
        item = self.items[place - 1] if 0 < (place or 0) <= len(self.items) else None
        item = item.pk if isinstance(item, Model) else item
        return digest(str(item)) if isinstance(item, SCALARS) else len(self.items)

    def resume(self, place: Any, landmark: Any) -> None:
        if self.landmark(place) != landmark:
            raise final(
                ValueError(
                    f"The sequence has changed since its first {place:,} items were done, so "
                    "resuming by position would miss some. Pass a queryset, or record it in a step."
                )
            )

    def count_after(self, place: Any) -> int:
        return max(len(self.items) - (place or 0), 0)

    def after(self, place: Any) -> Iterator[tuple[Any, Any]]:
        position = place or 0
        while position < len(self.items):
            position += 1
            yield position, self.items[position - 1]


class _Rows(Source):
    #: The key at which it ends, or a body that adds rows would never be done.
    last: Any = None

    def __init__(self, rows: QuerySet[Any, Any]) -> None:
        query, meta = rows.query, rows.model._meta
        names = {"pk", meta.pk.name, meta.pk.attname}
        if query.is_sliced:
            raise _refusal("is sliced. Filter it instead")
        if query.combinator:
            raise _refusal(f"is a {query.combinator}. Use a loop for each part")
        if query.distinct_fields or any(a.contains_over_clause for a in query.annotations.values()):
            raise _refusal("has rows that depend on each other, by distinct(...) or a window")
        field, is_descending = _first_order([*query.extra_order_by, *query.order_by, "pk"][0])
        if field not in names:
            raise _refusal(f"is ordered by {field}. Remove its order_by()")
        self.key_of = _key_reader(rows, names)
        self.rows = rows.order_by("-pk" if is_descending else "pk")
        is_descending ^= not query.standard_ordering
        self.beyond, self.up_to = ("pk__lt", "pk__gte") if is_descending else ("pk__gt", "pk__lte")
        self.name = f"{meta.db_table}, {'descending' if is_descending else 'ascending'}"

    def _rest(self, place: Any) -> QuerySet[Any, Any]:
        rows = (
            self.rows.none() if self.last is None else self.rows.filter(**{self.up_to: self.last})
        )
        return rows if place is None else rows.filter(**{self.beyond: place})

    def begin(self) -> None:
        self.last = next(map(self.key_of, self.rows.reverse()[:1]), None)

    def landmark(self, place: Any) -> Any:
        return self.last

    def resume(self, place: Any, landmark: Any) -> None:
        self.last = landmark

    def count_after(self, place: Any) -> int:
        return self._rest(place).count()

    def after(self, place: Any) -> Iterator[tuple[Any, Any]]:
        size = _FIRST_CHUNK
        while True:
            # One more, to see a key that is twice at the end of a chunk.
            rows = list(self._rest(place)[: size + 1])
            keys, began = list(map(self.key_of, rows)), time.monotonic()
            if len(set(keys)) < len(keys):
                raise _refusal("has a row twice, through a join. Add distinct()")
            yield from zip(keys[:size], rows, strict=False)
            if len(rows) <= size:
                return
            place, rate = keys[size - 1], size / max(time.monotonic() - began, 0.001)
            size = min(max(int(rate), _SMALLEST_CHUNK), _LARGEST_CHUNK)


def _first_order(order: Any) -> tuple[str, bool]:
    if isinstance(order, str):
        return order.lstrip("-"), order.startswith("-")
    field, is_descending = order, False
    if isinstance(order, OrderBy):
        field, is_descending = order.expression, order.descending
    return field.name if isinstance(field, F) else str(field), is_descending  # type: ignore[attr-defined]


def _key_reader(rows: Any, names: set[str]) -> Callable[[Any], Any]:
    form = rows._iterable_class
    if issubclass(form, ModelIterable):
        return attrgetter("pk")
    fields = list(rows._fields or (*rows.query.extra_select, *rows.query.values_select))
    if (name := next((field for field in fields if field in names), None)) is None:
        raise _refusal("has no primary key among its values. Add it")
    if issubclass(form, FlatValuesListIterable):
        return lambda value: value
    return itemgetter(name if issubclass(form, ValuesIterable) else fields.index(name))


def _refusal(why: str) -> ValueError:
    return final(ValueError(f"iterate() resumes by primary key, and this queryset {why}."))
