"""The ledger's part in receiving a message. The consumer's thread must not wait for any of it."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from celery.exceptions import InvalidTaskError
from celery.worker.strategy import hybrid_to_proto2
from kombu.exceptions import ContentDisallowed, DecodeError

from ..broker import sending
from ..broker.after_commit import dispatch_next
from ..broker.message import MARK
from ..conf import settings
from ..db.clock import database_now
from ..db.connections import UNAVAILABLE, close_stale
from ..db.retries import is_locked_out, retry_while_down
from ..enqueue import adoption
from ..follow_ups.replay import replay
from ..integrations import pools
from ..integrations.consumer_thread import ConsumerThread
from ..integrations.protocols import Task
from ..ledger import dispatch, follow_ups, openings
from ..ledger.claims import ClaimRequest
from ..ledger.dispatch import Outgoing
from ..maintenance.background import BackgroundTasks, unless_locked
from ..maintenance.sweeper import Sweeper
from ..models import Reason
from ..policy.text import Failure
from .foreign import report_if_foreign

logger = logging.getLogger("celery_reliable")

_KILLER = Failure("WorkerLostError: workers kept dying while they read its message")
#: Seconds until a message is tried again whose key is locked, and one that could not be stored.
_LOCKED_WAIT, _ERROR_WAIT = 0.5, 30
#: Seconds for which a message stays counted while the consumer has yet to read it.
_CONSUMER_WAIT = 0.25
#: A message that fails so often while the database answers makes way for the next.
_OWN_FAILURES = 3


class Arrival(NamedTuple):
    task: Task
    message: Any
    #: Its decoded body, if Celery had to read that to learn its task.
    body: Any
    #: These two are for the consumer's thread. The first reads it, and passes it to the pool.
    proceed: Callable[[], None]
    acknowledge: Callable[[], None]
    #: It has come before, and may be why that worker is gone.
    is_suspect: bool


class Intake:
    def __init__(
        self,
        worker: Any,
        name: str,
        consumer_thread: ConsumerThread,
        background: BackgroundTasks,
        sweeper: Sweeper,
    ) -> None:
        self.app, self.consumer, self.name = worker.app, worker.consumer, name
        self.on_consumer, self.background, self.sweeper = consumer_thread.call, background, sweeper
        #: One at a time, so that messages keep their order and a death points at one of them.
        self.arrivals = BackgroundTasks("reliable-intake", self.app)
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        self.arrivals.finish(2)

    def add(self, arrival: Arrival) -> None:
        """It has no job yet, or it is suspect."""
        self.arrivals.add(partial(self._take, arrival, self.consumer.qos))

    def _take(self, arrival: Arrival, qos: Any) -> None:
        """It stays unacknowledged, and so safe, for as long as this takes."""
        failures = 0
        # With its connection, the broker has taken it back.
        while not self.is_closed and self.consumer.qos is qos:
            try:
                self._open_counted(arrival) if arrival.is_suspect else self._open(arrival)
            except Exception as error:
                is_outage = isinstance(error, UNAVAILABLE) and not is_locked_out(error)
                if is_outage and failures < _OWN_FAILURES:
                    failures += _database_answers()
                    time.sleep(0.25)
                    continue
                if (wait := _LOCKED_WAIT if is_locked_out(error) else _ERROR_WAIT) > _LOCKED_WAIT:
                    logger.exception("A message for %s cannot be stored yet", arrival.task.name)
                self.on_consumer(partial(self._later, arrival, qos, wait))
            finally:
                close_stale()
            return

    def _later(self, arrival: Arrival, qos: Any, seconds: float) -> None:
        def again() -> None:
            qos.decrement_eventually()
            self.arrivals.add(partial(self._take, arrival, qos))

        qos.increment_eventually()  # as Celery does for an ETA, so that others still get in
        self.consumer.timer.call_after(seconds, again)

    def _open_counted(self, arrival: Arrival) -> None:
        task_id = str(arrival.message.headers.get("id"))
        if not retry_while_down(partial(openings.begin, task_id)):
            self._give_up(arrival)
            self.on_consumer(arrival.acknowledge)
            retry_while_down(partial(openings.end, task_id))
            return
        read = threading.Event()
        try:
            with suppress(Exception):  # which the next reading reports
                arrival.message.decode()
            self._open(arrival)
            self.on_consumer(read.set)
            # A consumer that is busy with something else might die of that, as of a solo's body.
            if self.consumer.hub and not pools.is_solo(self.consumer.pool):
                read.wait(_CONSUMER_WAIT)
        finally:
            retry_while_down(partial(openings.end, task_id))

    def _give_up(self, arrival: Arrival) -> None:
        if mark := mark_of(arrival.message):
            give_up = partial(openings.give_up, arrival.message.headers["id"], mark["revision"])
            dispatch_next(self.app, unless_locked(partial(give_up, _KILLER)))
        else:
            adoption.refuse(arrival.task, arrival.message, _KILLER)
            self.sweeper.wake()

    def _open(self, arrival: Arrival) -> None:
        message = arrival.message
        try:
            goes_on = mark_of(message) or self._adopt(arrival.task, message, arrival.body)
        except DecodeError as error:
            self.on_consumer(partial(self.consumer.on_decode_error, message, error))
        except (ContentDisallowed, InvalidTaskError) as error:
            self.on_consumer(partial(self.consumer.on_invalid_task, None, message, error))
        else:
            self.on_consumer(arrival.proceed if goes_on else arrival.acknowledge)

    def _adopt(self, task: Task, message: Any, body: Any) -> bool:
        """Give a message a job. Returns whether this very message should go on to the pool."""
        old_protocol = body is not None or "args" in message.payload
        if old_protocol:
            payload, headers, *_ = hybrid_to_proto2(message, body or message.payload)
        else:
            payload, headers = message.payload, message.headers
        if job := adoption.adopt(task, message, headers, payload, reencode=old_protocol):
            message.headers[MARK] = sending.mark(Outgoing.first(job))
            return True
        self.sweeper.wake()
        return False

    def refuse(self, job_id: str, mark: dict[str, Any], error: Exception) -> None:
        """The message cannot be passed to the pool, and would end any other worker too."""
        failure = Failure(f"{type(error).__name__}: a worker cannot pass its message to its pool")

        def give_up() -> None:
            job = unless_locked(partial(openings.give_up, job_id, mark["revision"], failure))
            dispatch_next(self.app, job)

        self.background.add(give_up)

    def postpone(self, message: Any, why: str) -> None:
        job_id, mark = message.headers["id"], mark_of(message) or {}

        def later() -> None:
            job = unless_locked(partial(dispatch.postpone, job_id, Reason.UNKNOWN_TASK, why))
            dispatch_next(self.app, job) if job else report_if_foreign(job_id, mark)

        if mark.get("follow_up"):
            self.sweeper.backend_tasks.add(partial(self._follow_up_unknown, job_id))
        else:
            self.background.add(later)

    def _follow_up_unknown(self, job_id: str) -> None:
        request = ClaimRequest(job_id, 0, os.urandom(16).hex(), self.name, settings().lease)
        if job := retry_while_down(partial(follow_ups.claim, request)):
            replay(self.app, None, job)


def _database_answers() -> bool:
    with suppress(*UNAVAILABLE):
        return bool(retry_while_down(database_now, patience=0))
    return False


def mark_of(message: Any) -> dict[str, Any] | None:
    mark = (message.headers or {}).get(MARK)
    return mark if isinstance(mark, dict) and "format" in mark else None
