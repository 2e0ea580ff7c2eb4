"""What `current_job()` gives a body."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.db.transaction import TransactionManagementError

from ..calls.bodies import running_coroutine
from ..calls.errors import final
from ..calls.event_loops import outside_loop
from ..db.clock import to_utc
from ..enqueue import scopes
from ..integrations.protocols import Task
from ..integrations.values import load_value
from ..ledger.steps import Record, Suspension, timeout_text
from ..models import StepKind
from ..policy.durations import Duration, to_seconds
from ..policy.keys import event_gate, read_name
from .loops import Loop, Place, item_at_hand
from .records import Records, comes_twice, with_value
from .reporter import Reporter
from .sources import source_of
from .stores import Interruption

T = TypeVar("T")

#: Added by `celery_reliable.testing`. Each is given a task and the step that it has just recorded.
after_step: list[Callable[[Task, str], None]] = []


class CurrentJob:
    """Each attempt runs the body from the top, and what has been recorded is passed over.

    In an ``async def`` body, await `step`, `checkpoint`, `sleep` and `wait_for`.
    """

    #: The coroutine that has called a body which is not async.
    called_from: object = None

    def __init__(self, task: Task, job_id: str, attempt: int, records: Records) -> None:
        self.id = job_id
        """The job's id, which is the same on every attempt."""
        self.attempt = attempt
        """The attempt's number, from 1. Sleeps, waits and deploys use none."""
        self._task = task
        self._records, self._store = records, records.store
        self._reporter = Reporter(records.store)
        self._uses: Counter[tuple[StepKind, str]] = Counter()
        self._running: set[str] = set()
        self._places: list[Place] = []
        self._coroutines: dict[Coroutine[Any, Any, Any], str] = {}
        self._has_finished = False

    def step(self, name: str, function: Callable[[], T]) -> T:
        """Run `function` until it has succeeded once, and from then on return its stored value.

        Args:
            name: Finds the [step](steps.md) on a later attempt. It may come only once in each.
            function: Takes no arguments. Its value is stored with the task's serializer.
        """
        name = _checked(read_name, name, "step")
        if not callable(function):
            slip = "Pass it without calling it, as in: lambda: charge(order)"
            raise final(TypeError(f"The step {name!r} was given no function. {slip}"))
        if self._is_in_coroutine():
            return cast(T, self._to_await("step", partial(self._step_in_loop, name, function)))
        record = outside_loop(partial(self._before_step, name))
        try:
            if not record.is_done:
                record = outside_loop(partial(self._after_step, name, record, function()))
        finally:
            self._running.discard(name)
        return cast(T, self._value(record))

    async def _step_in_loop(self, name: str, function: Callable[[], Any]) -> Any:
        record = await sync_to_async(self._before_step)(name)
        try:
            if not record.is_done:
                call = function if iscoroutinefunction(function) else sync_to_async(function)
                value = await call()
                if inspect.isawaitable(value):  # as from a lambda
                    value = await value
                record = await sync_to_async(self._after_step)(name, record, value)
        finally:
            self._running.discard(name)
        return await sync_to_async(self._value)(record)  # a project's decoder may query

    def _before_step(self, name: str) -> Record:
        record = self._find(StepKind.STEP, name)
        # One that has failed, or was rolled back, may be tried again.
        self._use(StepKind.STEP, name, again=not (record.is_done or name in self._running))
        if not record.is_done:
            self._records.require_room(record)
            if self._records.is_in_ledgers_transaction():
                self._store.enter_transaction()
            self._store.require_claim()
        self._running.add(name)
        return record

    def _after_step(self, name: str, record: Record, value: Any) -> Record:
        record = with_value(record._replace(is_done=True), value, self._task.serializer)
        self._save(record)
        for hook in after_step:
            hook(self._task, name)
        return record

    def iterate(self, name: str, items: Iterable[T]) -> Loop[T]:
        """A loop that resumes: a queryset by primary key, or a sequence by position.

        The [loop](long-loops.md) saves its place about once a second and when the attempt ends,
        reports progress, and hands the job back between items when the worker is stopping.

        Args:
            name: Finds the loop's place on a later attempt.
            items: A queryset, a manager, or a sequence that is the same on each attempt.
        """
        name, source = _checked(read_name, name, "loop"), source_of(items)
        self._use(StepKind.LOOP, name)
        self._places.append(place := Place(self._records, name, source))
        return Loop(self._task.app, place, self._reporter)

    def checkpoint(self, value: Any) -> Any:
        """Save a cursor of your own, which a later attempt finds in `last_checkpoint`.

        A job has one checkpoint, and each call is a commit.
        """
        return self._call("checkpoint", partial(self._checkpoint, value))

    def _checkpoint(self, value: Any) -> None:
        record = self._find(StepKind.CHECKPOINT, "")
        self._save(with_value(record, value, self._task.serializer))
        self._store.require_claim()

    @property
    def last_checkpoint(self) -> Any:
        """The value last given to `checkpoint`, in any attempt, or `None`."""
        return outside_loop(lambda: self._value(self._find(StepKind.CHECKPOINT, "")))

    def sleep(self, name: str, duration: Duration | datetime) -> Any:
        """Free the worker, and go on when this long has passed since the job first got here.

        This ends the body, which later [runs again from the top](waiting.md).

        Args:
            name: Finds the sleep on a later attempt.
            duration: How long to sleep, or until when.
        """
        name, seconds = _checked(read_name, name, "sleep"), _checked(_seconds_left, duration)
        return self._call("sleep", partial(self._sleep, name, seconds))

    def _sleep(self, name: str, seconds: float) -> None:
        record = self._before_suspending(StepKind.SLEEP, name)
        self._use(StepKind.SLEEP, name)
        if self._store.can_suspend and not record.is_over:
            self._store.interrupt("it sleeps", Suspension(record, seconds))

    def wait_for(self, event: str, timeout: Duration | datetime | None = None) -> Any:
        """Free the worker until `send_event`, and return its payload or raise ``TimeoutError``.

        This ends the body, which later [runs again from the top](waiting.md).

        Args:
            event: The event's name. It may have been sent already.
            timeout: How long to wait from when the job first got here, or until when. By default
                it waits for ever.
        """
        name = _checked(read_name, event, "event")
        seconds = None if timeout is None else _checked(_seconds_left, timeout)
        return self._call("wait_for", partial(self._wait_for, name, seconds))

    def _wait_for(self, name: str, seconds: float | None) -> Any:
        here = item_at_hand(self._records) + name
        time = self._uses[StepKind.WAIT, here] + 1
        record = self._before_suspending(StepKind.WAIT, name, time)
        self._use(StepKind.WAIT, here, again=True)
        if not record.is_done:
            payload = self._store.payload_of(gate := event_gate(name, scopes.of_call(None)))
            is_over = record.is_over or (seconds == 0 and not self._records.has(record))
            if payload is None and self._store.can_suspend and not is_over:
                self._store.interrupt("it waits for an event", Suspension(record, seconds, gate))
            self._save(record := record._replace(value=payload, is_done=True))
        if record.value is None:
            raise final(TimeoutError(timeout_text(record.name)))  # as each further attempt would
        return self._value(record)

    def _before_suspending(self, kind: StepKind, name: str, time: int = 1) -> Record:
        record = self._find(kind, name, time)
        # Also if it would not have to, so that the fault shows the first time.
        if self._records.transactions():
            raise final(
                TransactionManagementError(
                    f"The {kind} {record.name!r} is inside a transaction, which cannot stay open "
                    "while the job is suspended. Move it out of atomic(), or of the AtomicTask."
                )
            )
        self._records.require_room(record)
        self._records.commit_by_hand()
        return record

    def progress(self, done: float, total: float | None = None, note: str = "") -> None:
        """Tell readers how far the job is. It is cheap enough to call for every item.

        Readers find it in `Job.progress` within a second. It is written about three times a second
        at most, and the last value is kept. A note is cut to 500 characters.
        """
        try:
            if not (0 <= done < 2**63 and (total is None or 0 <= total < 2**63)):
                raise TypeError
        except TypeError:
            given = f"{done!r:.40} of {total!r:.40}"
            raise final(ValueError(f"progress() takes numbers from 0 up, not {given}")) from None
        reporter = self._reporter
        reporter.counts, reporter.loop = (done, total, note), None
        reporter.changed()

    def report_state(self, state: str, meta: bytes | None) -> None:
        """For ``update_state``."""
        self._reporter.state = (state, meta)
        self._reporter.changed()

    @property
    def should_stop(self) -> bool:
        """True once the worker is stopping, the job is cancelled, or its lease is lost.

        It is cheap enough to ask for every item.
        """
        return self._store.is_worker_stopping() or self._store.is_void(patience=0)

    def _find(self, kind: StepKind, name: str, time: int = 1) -> Record:
        if self._has_finished:
            raise RuntimeError(f"The attempt of job {self.id} has ended")
        if self._store.interruption:
            raise self._store.interruption
        item = "" if kind == StepKind.CHECKPOINT else item_at_hand(self._records)
        return self._records.find(kind, name, item, time)

    def _use(self, kind: StepKind, name: str, *, again: bool = False) -> None:
        if self._uses[kind, name] and not again:
            raise comes_twice(kind, name)
        self._uses[kind, name] += 1

    def _save(self, record: Record) -> None:
        self._records.commit_by_hand()
        self._records.save(record)

    def _value(self, record: Record) -> Any:
        return load_value(self._task.app, record.value)

    def _is_in_coroutine(self) -> bool:
        """Of the body. A notebook or Playwright may have a loop around one that is not async."""
        return running_coroutine() not in (None, self.called_from)

    def _call(self, method: str, call: Callable[[], Any]) -> Any:
        if self._is_in_coroutine():
            return self._to_await(method, sync_to_async(call))
        return outside_loop(call)

    def _to_await(self, method: str, call: Callable[[], Any]) -> Any:
        async def awaited() -> Any:
            del self._coroutines[coroutine]
            return await call()

        self._coroutines[coroutine := awaited()] = method
        return coroutine

    def finish(self, error: BaseException | None) -> None:
        """The body has ended. Raises an interruption that it has caught."""
        self._has_finished, interruption = True, self._store.interruption
        is_orderly = isinstance(error, Exception | Interruption | None) or bool(interruption)
        patience = math.inf if is_orderly else 0
        # In a test, any other end stands for the death of the process.
        for place in self._places if is_orderly or not self._store.is_on_one_thread else ():
            if place.is_settled and not place.is_saved:
                with suppress(Exception, Interruption):  # its last second is done again
                    place.save(patience=patience)
        self._reporter.close(patience, has_returned=error is None)
        self._store.close()
        forgotten = [
            m for c, m in self._coroutines.items() if inspect.getcoroutinestate(c) == "CORO_CREATED"
        ]
        for coroutine in self._coroutines:
            coroutine.close()
        is_caught = isinstance(error, Exception | BaseExceptionGroup | None)
        if interruption and is_caught:
            raise interruption
        if forgotten and error is None:
            raise final(TypeError(f"In an async body, write: await job.{forgotten[0]}(...)"))


def _seconds_left(when: object) -> float:
    """A body works a deadline out again each time, by when it may have passed."""
    if isinstance(when, datetime):
        when = to_utc(when) - datetime.now(UTC)
    if isinstance(when, timedelta):
        when = when.total_seconds()
    return to_seconds(max(when, 0) if isinstance(when, int | float) else when)


def _checked(read: Callable[..., T], *arguments: Any) -> T:
    try:
        return read(*arguments)
    except (TypeError, ValueError) as error:
        raise final(error) from None
