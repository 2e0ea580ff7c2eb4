"""From the inbox's rows to jobs, in three moves.

A short transaction takes the oldest rows. Their calls are built outside any, because that runs the
project's code. A second one deletes the rows that are still there, and stores their jobs. In each
move, a row that has to be left keeps back the later rows that might share a key with it.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..calls.kinds import is_reliable
from ..conf import settings
from ..db.base import BRIEF_LOCK_WAIT
from ..db.connections import UNAVAILABLE, close_stale, is_private
from ..db.retries import is_locked_out
from ..db.transactions import limit_lock_wait, transaction
from ..integrations.config import settled_config
from ..integrations.protocols import App
from ..ledger import inbox
from ..ledger.inbox import Row
from ..ledger.new_job import NewJob
from ..policy.inbox import LeftBehind
from . import inbox_calls
from .enqueuing import Batch

#: Seconds of building in one step, and bytes of arguments.
_SLICE, _BATCH_BYTES = 0.25, 8 * 2**20
#: Seconds between looks at the waiting rows, if none seems to have joined them.
_LOOK_EVERY = 5
#: Seconds until a row is tried again whose key is locked.
_LOCKED_WAIT = 0.25
#: Batches that one step looks at, while all of their rows have to wait.
_MOST_LOOKS = 5
#: A database error in the project's code may be an outage. It is tried again after each lease.
MOST_FAILURES = 10


class _Built(NamedTuple):
    row: Row
    batch: Batch
    #: In place of any call.
    placeholder: NewJob | None = None


class InboxReader:
    def __init__(self, app: App, *, is_alone: bool = False) -> None:
        self.app = app
        #: As in a test: there is no other sweeper to wait for, and no later pass.
        self.is_alone = is_alone
        self.last_placeholder: int | None = None
        self.look_at = -math.inf
        #: The ids of the step's rows that have yet to be dealt with.
        self.taken: set[int] = set()
        #: Tasks whose database errors have lasted too long for an outage.
        self.broken: set[str] = set()

    def should_look(self, last_placeholder: int | None) -> bool:
        """Whether rows may be waiting for a task that is known here."""
        is_new, self.last_placeholder = last_placeholder != self.last_placeholder, last_placeholder
        return bool(last_placeholder) and (is_new or time.monotonic() >= self.look_at)

    def read(self) -> int:
        """One batch. Returns how many rows have got a job or a placeholder."""
        held: dict[bytes | None, Row] = {}
        for _ in range(_MOST_LOOKS):
            rows = inbox.oldest(list(self.app.tasks), [row.id for row in held.values()])
            any_left = any(row.placeholder for row in (*rows, *held.values()))
            self.look_at = time.monotonic() + (0 if any_left else _LOOK_EVERY)
            count = self._read(rows, held.values())
            # If all are taken, another sweeper is getting on with them.
            if count or len(rows) < inbox.BATCH or all(row.is_taken for row in rows):
                break
            held |= {row.task: row for row in rows}
        return count

    def _read(self, rows: Sequence[Row], held: Iterable[Row]) -> int:
        """`held` has a row for each task whose rows have been passed over to get to these."""
        left = LeftBehind()
        for row in held:
            self._leave(row, left)
        if not (rows := self._take([row for row in rows if not self._must_stay(row, left)])):
            return 0
        self.taken = {row.id for row in rows}
        with _as_around_a_task():
            count = self._store(self._build(inbox.read_rest(rows, settings().max_message_bytes)))
        self._put_off([row for row in rows if row.id in self.taken], 0)
        return count

    def _is_unknown(self, row: Row) -> bool:
        return bool(row.name) and row.name not in self.app.tasks

    def _is_ordered(self, row: Row) -> bool:
        task = self.app.tasks.get(row.name)
        return is_reliable(task) and task.reliable.ordering_key is not None

    def _leave(self, row: Row, left: LeftBehind) -> None:
        left.add(row.name, is_ordered=self._is_unknown(row) or self._is_ordered(row))

    def _must_stay(self, row: Row, left: LeftBehind, *, is_ours: bool = True) -> bool:
        if not is_ours:
            self._leave(row, left)
        return left.holds(row.name, is_ordered=self._is_ordered(row))

    def _take(self, rows: Sequence[Row]) -> list[Row]:
        unknown = {row.name for row in rows if self._is_unknown(row)}
        # Only the first rows of a task that nobody knows keep others back.
        unwanted = unknown if self.is_alone else inbox.waited_for(unknown)
        unwanted |= {row.name for row in rows if row.is_unwanted}
        in_grace = unknown - unwanted
        to_pass = [row for row in rows if row.name in in_grace and not row.is_passed]
        free = {row.id for row in rows if not (row.is_taken or row.name in in_grace)}
        if not ((wanted := self._choose(rows, free)) or to_pass):
            return []
        with transaction(at_gates=True):
            locked = inbox.lock([*wanted, *to_pass], untaken=True)
            inbox.pass_over([row for row in to_pass if row.id in locked])
            inbox.take(taken := self._choose(rows, free & locked), inbox.LEASE)
        return taken

    def _choose(self, rows: Sequence[Row], free: set[int]) -> list[Row]:
        left, chosen, size = LeftBehind(), [], 0
        for row in rows:
            if size < _BATCH_BYTES and not self._must_stay(row, left, is_ours=row.id in free):
                chosen.append(row)
                size += row.size
        return chosen

    def _build(self, rows: Sequence[Row]) -> list[_Built]:
        left, built, deadline = LeftBehind(), list[_Built](), time.monotonic() + _SLICE
        with settled_config(self.app):
            for row in rows:
                if built and time.monotonic() > deadline:
                    break
                if self._must_stay(row, left):
                    continue
                try:
                    built.append(self._build_row(row))
                except Exception as error:
                    if isinstance(error, UNAVAILABLE) and self._may_fail_again(row):
                        self._leave(row, left)
                        self._put_off([row], inbox.LEASE, failed=True)
                    else:
                        built.append(self._bad(row, error))
        return built

    def _build_row(self, row: Row) -> _Built:
        if self._is_unknown(row):
            return _Built(row, Batch(), inbox_calls.placeholder(self.app, row))
        batch = inbox_calls.build(self.app, row)
        self.broken.discard(row.name)
        return _Built(row, batch)

    def _bad(self, row: Row, error: Exception) -> _Built:
        return _Built(row, Batch([inbox_calls.bad_call(self.app, row, error)]))

    def _may_fail_again(self, row: Row) -> bool:
        if self.is_alone or row.failures >= MOST_FAILURES:
            self.broken.add(row.name)
        return row.name not in self.broken

    def _put_off(self, rows: Sequence[Row], seconds: float, *, failed: bool = False) -> None:
        if rows:
            self.taken -= {row.id for row in rows}
            with transaction(at_gates=True):
                locked = inbox.lock(rows)
                inbox.take([row for row in rows if row.id in locked], seconds, failed=failed)

    def _store(self, built: Sequence[_Built]) -> int:
        try:
            return self._store_together(built, LeftBehind())
        except Exception as error:
            if _is_outage(error):
                raise
        left = LeftBehind()
        return sum(
            self._store_alone(each, left) for each in built if not self._must_stay(each.row, left)
        )

    def _store_alone(self, built: _Built, left: LeftBehind) -> int:
        try:
            return self._store_together([built], left)
        except UNAVAILABLE as error:
            if _is_outage(error):
                raise
            self._leave(built.row, left)  # an open transaction has its key
            self._put_off([built.row], _LOCKED_WAIT)
            return 0
        except Exception as error:
            return self._store_together([self._bad(built.row, error)], left)

    def _store_together(self, built: Sequence[_Built], left: LeftBehind) -> int:
        with transaction(savepoint=not is_private()):
            if is_private():
                limit_lock_wait(BRIEF_LOCK_WAIT)
            locked = inbox.lock([each.row for each in built])
            ours = [
                b for b in built if not self._must_stay(b.row, left, is_ours=b.row.id in locked)
            ]
            inbox.add_placeholders(
                [(row, job) for row, _, job in ours if job and not row.placeholder]
            )
            wanted = inbox.remove([row for row, _, job in ours if not job])
            batches = [batch for row, batch, _ in ours if row.id in wanted]
            made = [call for batch in batches for call in batch.calls]
            Batch(made, [chord for batch in batches for chord in batch.chords]).store(self.app)
            inbox.owe_nothing([c.job.id for c in made if c.failure and c.job.rules.plain])
        self.taken -= {each.row.id for each in ours}
        return len(ours)


def _is_outage(error: Exception) -> bool:
    return isinstance(error, UNAVAILABLE) and not is_locked_out(error)


@contextmanager
def _as_around_a_task() -> Iterator[None]:
    """For the connections that the project's code opens in a sweeper's thread."""
    try:
        if is_private():
            close_stale()
        yield
    finally:
        if is_private():
            close_stale()
