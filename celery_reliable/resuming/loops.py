"""A loop that resumes. An item counts as done when the loop is asked for the next."""

import math
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

from asgiref.sync import sync_to_async
from django.db import connections

from ..calls.errors import final
from ..calls.event_loops import outside_loop
from ..integrations.protocols import App
from ..integrations.values import load_value
from ..models import StepKind
from ..policy.keys import digest
from ..policy.values import SCALARS
from .records import Records, with_value
from .reporter import Reporter
from .sources import Source
from .transactions import commits_by_hand, open_among

T = TypeVar("T")

#: Seconds between saves of a loop's place.
_SAVE_EVERY = 1.0
_END: Any = object()
#: Weak, because only its end tells that a loop was left by ``break``.
_entered: "ContextVar[tuple[weakref.ref[Loop[Any]], ...]]" = ContextVar("loops", default=())


def item_at_hand(records: Records) -> str:
    """Stands for the items of the loops that the calling code is in. Empty outside any."""
    loops = [loop for loop in _open_loops() if loop.records is records and loop.current is not None]
    return digest(*(f"{loop.place.name} {loop.current}" for loop in loops)) if loops else ""


def _open_loops() -> "list[Loop[Any]]":
    return [loop for ref in _entered.get() if (loop := ref()) and not loop.has_ended]


class Place:
    """How far a loop has got. It outlives the loop, to be saved when the attempt ends."""

    after: Any = None
    done = 0
    #: No transaction was open when it got here, so that no rollback can undo the items before.
    is_settled = False
    is_saved = True

    def __init__(self, records: Records, name: str, source: Source) -> None:
        self.records, self.name, self.source = records, name, source
        self.item = item_at_hand(records)

    def read(self, app: App) -> bool:
        """Returns whether the loop has finished before."""
        record = self.records.find(StepKind.LOOP, self.name, self.item)
        self.records.require_room(record)
        if record.value and not record.is_done:
            source, after, mark, self.done = load_value(app, record.value)
            if source != self.source.name:
                why = f"was over {source}, and is now over {self.source.name}. Give it another name"
                raise final(ValueError(f"The loop {record.name!r} {why}."))
            self.after, mark = (tuple(key) if type(key) is list else key for key in (after, mark))
            self.source.resume(self.after, mark)
        elif not record.is_done:
            self.source.begin()
        return record.is_done

    def save(self, *, is_done: bool = False, patience: float = math.inf) -> None:
        record = self.records.find(StepKind.LOOP, self.name, self.item)._replace(is_done=is_done)
        mark = self.source.landmark(self.after)
        value = [self.source.name, _storable(self.after), _storable(mark), self.done]
        self.records.save(with_value(record, value, "json"), patience)
        self.is_saved = True


def _storable(key: Any) -> Any:
    return key if key is None or isinstance(key, (*SCALARS, bytes, tuple)) else str(key)


class Loop(Generic[T]):
    items: Iterator[tuple[Any, T]] | None = None
    #: The place of the item that the body has.
    current: Any = None
    has_begun = has_ended = False

    def __init__(self, app: App, place: Place, reporter: Reporter) -> None:
        self.app, self.source, self.place, self.reporter = app, place.source, place, reporter
        self.records, self.store = place.records, place.records.store

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self.has_begun:
            self._enter()
        if (item := outside_loop(self._advance)) is _END:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self.has_begun:
            self._enter()
        if (item := await sync_to_async(self._advance)()) is _END:
            raise StopAsyncIteration
        return item

    def __length_hint__(self) -> int:
        raise final(
            ValueError(
                "Use iterate() in a for loop. Collecting its items would record them all as done."
            )
        )

    def _enter(self) -> None:
        _entered.set(tuple(map(weakref.ref, (*_open_loops(), self))))

    def _begin(self) -> None:
        self.store.require_claim()
        self.has_ended = self.place.read(self.app)
        self.total = 0 if self.has_ended else self.source.count_after(self.place.after)
        self.total += self.place.done
        self.wrappers, self.save_at = connections.all(), time.monotonic() + _SAVE_EVERY
        outer = self.reporter.loop and self.reporter.loop()
        if not (self.has_ended or (outer and not outer.has_ended)):
            self.reporter.loop = weakref.ref(self)
        self.has_begun = True

    def _advance(self) -> T:
        if not self.has_begun:
            self._begin()
        if self.has_ended:
            return _END  # type: ignore[no-any-return]
        place, store = self.place, self.store
        in_transaction = open_among(self.wrappers, self.records.around)
        if self.current is not None:
            place.after, self.current, place.is_saved = self.current, None, False
            place.done += 1
            place.is_settled = not (in_transaction or any(map(commits_by_hand, self.wrappers)))
        # If this raises, the next call starts from the place again.
        items, self.items = self.items or self.source.after(place.after), None
        key, item = next(items, (None, _END))
        self._report(place.done if item is _END else max(self.total, place.done + 1))
        # In a transaction, handing the job back would undo all its work.
        must_leave = store.is_worker_stopping() and not in_transaction
        if item is _END or (
            not place.is_saved and (must_leave or time.monotonic() >= self.save_at)
        ):
            self.records.commit_by_hand()
            place.save(is_done=item is _END)
            self.has_ended, self.save_at = item is _END, time.monotonic() + _SAVE_EVERY
        if item is not _END:
            if must_leave:
                store.interrupt("its worker stopped")
            store.require_claim()
        self.items, self.current = items, key
        return item

    def _report(self, total: int) -> None:
        if self.reporter.loop and self.reporter.loop() is self:
            self.reporter.counts = (self.place.done, total, "")
            self.reporter.changed()
