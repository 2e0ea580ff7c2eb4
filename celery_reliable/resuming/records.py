"""A job's records as one attempt sees them, and the limits on them."""

import itertools
import math
from functools import partial
from typing import Any

from celery.result import ResultBase
from django.db import connections
from kombu.exceptions import EncodeError

from ..calls import redaction
from ..calls.errors import final
from ..conf import PREFIX, settings
from ..exceptions import MessageTooLarge
from ..follow_ups.results import dump_result
from ..ledger.steps import Record
from ..models import StepKind
from ..policy.keys import digest
from ..policy.text import storable
from ..threads import real_lock
from .stores import Store
from .transactions import Commit, Depths, commits_by_hand, on_commit_first, open_among

MOST_RECORDS = 10_000
_SHOWN = 1000
_OURS = "ours"


class Records:
    """A body's threads share it. So a rollback is looked for only when its record is wanted."""

    at_start: dict[str, Record] | None = None

    def __init__(self, store: Store, around: Depths) -> None:
        self.store, self.around = store, around
        self.known: dict[str, Record] = {}
        #: Each record's saves in transactions, oldest first, with what they replaced.
        self.unsure: dict[str, list[tuple[Commit, Record | None]]] = {}
        #: The order of the saves that wait for another database's commit, and each record's last.
        self.turns, self.last_turns = itertools.count(), dict[str, int]()
        self.size = 0
        self.lock = real_lock()

    def find(self, kind: StepKind, name: str, item: str = "", time: int = 1) -> Record:
        """A blank one if there is none. `time` counts the waits for one event at one `item`."""
        key = digest(kind.value, name, str(time), item if kind == StepKind.WAIT else "")
        if (found := self._latest(key)) is None:
            shown = storable(redaction.hidden().cut_key(name), _SHOWN)
            return Record(key, kind.value, shown, item=item)
        # An attempt that resumes a loop has not seen the earlier item use the name.
        if item and found.item and item != found.item:
            raise comes_twice(kind, found.name)
        return found

    def has(self, record: Record) -> bool:
        return record.digest in self.known

    def require_room(self, record: Record) -> None:
        if not self.has(record) and len(self.known) >= MOST_RECORDS:
            self._forget_rolled_back()
        if not self.has(record) and len(self.known) >= MOST_RECORDS:
            raise final(
                ValueError(
                    f"A job records at most {MOST_RECORDS:,} steps, and {record.name!r} is one "
                    "more. For many items, use iterate() or checkpoint(), or a job for each."
                )
            )

    def transactions(self) -> list[Any]:
        return open_among(connections.all(initialized_only=True), self.around)

    def is_in_ledgers_transaction(self) -> bool:
        return bool(open_among([connections[settings().database]], self.around))

    def commit_by_hand(self) -> None:
        """With ``AUTOCOMMIT`` off, work must not be passed over that may yet be rolled back."""
        wrappers = connections.all(initialized_only=True) if self.store.can_suspend else ()
        for wrapper in filter(commits_by_hand, wrappers):
            wrapper.commit()  # which runs no hooks
            for saves in list(self.unsure.values()):
                for commit, _ in saves:
                    commit.has_come |= commit.wrapper is wrapper and not commit.is_undone
            self._forget_rolled_back()

    def save(self, record: Record, patience: float = math.inf) -> None:
        """With the body's open transaction, if it has one."""
        before = self._latest(record.digest)
        self.require_room(record)
        growth, limit = _size(record) - _size(before), settings().max_message_bytes
        if self.size + growth > limit:
            self._forget_rolled_back()
        if (size := self.size + growth) > limit:
            raise final(
                MessageTooLarge(
                    f"With {_named(record)}, the job's recorded values are {size:,} bytes, which "
                    f"is over {PREFIX}MAX_MESSAGE_BYTES. Record a reference to the data instead."
                )
            )
        is_new = record.value != getattr(self._read().get(record.digest), "value", None)
        record = record._replace(is_progress=is_new or record.is_done)
        joined = None
        if self.is_in_ledgers_transaction():
            self.store.save(record, in_body=True)
            joined = connections[settings().database]
        elif (others := self.transactions()) and not self.store.is_on_one_thread:
            joined = others[0]
            on_commit_first(joined, partial(self._save_late, record, next(self.turns)), self.around)
        else:
            self.store.save(record, patience=patience)
        commit = joined and Commit(joined, self.around)
        with self.lock:
            if commit:
                self.unsure.setdefault(record.digest, []).append((commit, before))
            else:
                self.unsure.pop(record.digest, None)
            # On MySQL, an insert that meets the row would lock the gap before it, with other jobs.
            self._put(record.digest, record._replace(token=record.token or _OURS))

    def _save_late(self, record: Record, turn: int) -> None:
        """A transaction's hooks run from the last to the first."""
        if turn > self.last_turns.get(record.digest, -1):
            self.last_turns[record.digest] = turn
            self.store.save(record)

    def _read(self) -> dict[str, Record]:
        """The first thread's reading counts. The others' may have its records in them."""
        if self.at_start is not None:
            return self.at_start
        found = {record.digest: record for record in self.store.read()}
        with self.lock:
            if self.at_start is None:
                self.known, self.size = dict(found), sum(map(_size, found.values()))
                self.at_start = found
            return self.at_start

    def _latest(self, key: str) -> Record | None:
        self._read()
        with self.lock:
            saves = self.unsure.get(key)
            while saves and saves[-1][0].is_undone:
                self._put(key, saves.pop()[1])
            if not saves or saves[-1][0].has_come:
                self.unsure.pop(key, None)
            return self.known.get(key)

    def _forget_rolled_back(self) -> None:
        for key in list(self.unsure):
            self._latest(key)

    def _put(self, key: str, record: Record | None) -> None:
        self.size += _size(record) - _size(self.known.get(key))
        if record:
            self.known[key] = record
        else:
            self.known.pop(key, None)


def with_value(record: Record, value: Any, serializer: str) -> Record:
    """Another attempt would only do the work again, and fail in the same way."""
    what = f"The value of {_named(record)}"
    value = value.id if isinstance(value, ResultBase) else value
    try:
        return record._replace(value=dump_result(value, serializer, what))
    except EncodeError as error:
        raise final(TypeError(f"{what} cannot be stored as {serializer}: {error}")) from None
    except MessageTooLarge as error:
        raise final(error) from None


def comes_twice(kind: StepKind, name: str) -> ValueError:
    advice = "Give each a name of its own, such as one with the item's id."
    return final(ValueError(f"The {kind} {name!r} comes twice. {advice}"))


def _named(record: Record) -> str:
    return f"{record.kind} {record.name!r}" if record.name else f"the {record.kind}"


def _size(record: Record | None) -> int:
    return len(record.value or b"") if record else 0
