"""The transaction of an `AtomicTask`, which is on Django's own connection."""

from contextlib import ExitStack, suppress
from typing import Any, Self

from django.db import Error, close_old_connections, connections
from django.db.transaction import atomic

from ..calls.user_code import autocommitting
from ..conf import settings
from ..db import deadlines
from ..db.connections import UNAVAILABLE, alias, connection, is_shared, usual_deadline
from ..db.retries import pause_after
from ..db.transactions import lift_idle_limit, lock_for_writing, named_for
from ..integrations.state import get_current_task
from ..threads import is_green
from .slot import Slot

#: Seconds for each statement after the body. A commit may have deferred constraints to check.
_FINISH_DEADLINE = 60


class BodyTransaction:
    """Waiting for the database, before the body and after it, is not the body's time or failure."""

    def __init__(self, slot: Slot, token: str) -> None:
        self.slot, self.token = slot, token
        self.finishing = ExitStack()

    def __enter__(self) -> Self:
        with self.slot.waiting(), deadlines.within(connection(), usual_deadline()):
            failures = 0
            while True:
                try:
                    self.blocks = self._begin()
                    return self
                except UNAVAILABLE as error:
                    if connection().in_atomic_block:
                        raise
                    connection().close()
                    pause_after(error, failures)
                    failures += 1

    def _begin(self) -> ExitStack:
        with ExitStack() as blocks:
            blocks.enter_context(autocommitting())
            afterwards = blocks.enter_context(ExitStack())
            blocks.enter_context(atomic(alias()))
            lock_for_writing()
            if not is_shared():
                afterwards.enter_context(named_for(self.token))
                connection().on_commit(self.finishing.close)  # the other hooks are the body's
            return blocks.pop_all()

    def body_returned(self) -> None:
        self.slot.body_ended(succeeded=True)
        self.finishing.enter_context(self.slot.waiting())
        if not is_shared():
            self.finishing.enter_context(deadlines.within(connection(), _FINISH_DEADLINE))

    def __exit__(self, *error: Any) -> None:
        with self.finishing:
            try:
                self.blocks.__exit__(*error)
            finally:
                with suppress(Error):
                    lift_idle_limit()


def keep_connections_by_age() -> bool:
    """Around an `AtomicTask`, close connections as Django does around a request. False if not."""
    is_atomic = getattr(get_current_task(), "runs_atomically", False)
    # Under gevent each task has connections of its own, which no later one would use.
    if not is_atomic or is_green():
        return False
    if connections[settings().database].settings_dict["CONN_MAX_AGE"] == 0:
        return False
    close_old_connections()
    return True
