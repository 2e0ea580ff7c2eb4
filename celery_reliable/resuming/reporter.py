"""Writing a body's progress a few times a second, however often it is told."""

import logging
import math
import threading
import time
import weakref
from typing import Any

from django.db import connections

from ..calls import redaction
from ..calls.event_loops import outside_loop
from ..conf import settings
from ..db.statements import dialect
from ..policy.text import storable
from ..threads import is_green
from .stores import Store

logger = logging.getLogger("celery_reliable")

#: Seconds between writes.
_PERIOD = 0.3
_LONGEST_TEXT = 500


class Reporter:
    """A thread writes, so that the last value is seen even if the body then falls silent."""

    #: Done, total and note.
    counts: tuple[Any, Any, Any] | None = None
    #: From ``update_state``: a state, and its stored meta.
    state: tuple[str, bytes | None] | None = None
    #: The loop whose items are counted, unless the body has said more itself.
    loop: "weakref.ref[Any] | None" = None
    blocker: Any = None

    def __init__(self, store: Store) -> None:
        self.store = store
        self.written: tuple[Any, Any] = (None, None)
        self.writing, self.closed = threading.Lock(), threading.Event()
        #: A body that never waits would starve a greenlet.
        self.body_writes = store.is_on_one_thread or is_green()
        #: When the body's own thread has something to do.
        self.look_at = -math.inf

    def changed(self) -> None:
        if time.monotonic() >= self.look_at:
            outside_loop(self._look)

    def _look(self) -> None:
        if self.look_at == -math.inf:
            self.cut = redaction.hidden().cut
            # With one writer, our write would wait for the body's transaction.
            if not self.store.is_on_one_thread and dialect().has_one_writer:
                self.blocker = connections[settings().database]
            self.look_at = math.inf
            if not self.store.is_on_one_thread:
                threading.Thread(target=self._run, name="reliable-progress", daemon=True).start()
        if self.body_writes:
            self._write()

    def _run(self) -> None:
        while not self.closed.is_set():
            self._write()
            self.closed.wait(_PERIOD)

    def _write(self, patience: float = 0) -> None:
        with self.writing:
            if self.body_writes:
                self.look_at = time.monotonic() + 2 * _PERIOD
            is_blocked = (
                self.blocker
                and not self.closed.is_set()
                and dialect().is_in_transaction(self.blocker)
            )
            if (told := (self.counts, self.state)) == self.written or is_blocked:
                return
            try:
                self.store.report(self._columns(*told), patience)
                self.written = told
            except Exception as error:  # it is tried again, and is no reason to fail the job
                logger.debug("A job's progress cannot be written just now: %r", error)

    def _columns(self, counts: Any, state: Any) -> dict[str, object]:
        columns: dict[str, object] = {}
        if counts:
            done, total, note = counts
            total = None if total is None else float(total)
            columns |= {"done": float(done), "total": total, "note": self._shown(note)}
        if state:
            columns |= {"state": self._shown(state[0]), "stored_meta": state[1]}
        return columns

    def _shown(self, text: object) -> str:
        return storable(self.cut(str(text or "")), _LONGEST_TEXT)

    def close(self, patience: float, *, has_returned: bool) -> None:
        """Write the last value. Behind a pooler, an `AtomicTask` may get no other connection."""
        self.closed.set()
        if (told := (self.counts, self.state)) == self.written:
            return
        if not (has_returned and self.store.report_with_body(self._columns(*told))):
            self._write(patience)
