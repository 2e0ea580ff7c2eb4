"""Storing calls in the caller's transaction, and publishing them when it commits."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery.backends.rpc import RPCBackend
from celery.canvas import Signature
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError

from ..broker import sending
from ..broker.link import Link
from ..broker.publisher import BrokerUnreachable, publisher
from ..calls import redaction
from ..calls.collector import Collector
from ..conf import settings
from ..db import missing_tables
from ..db.connections import UNAVAILABLE, after_commit, is_private, private
from ..db.retries import in_caller, retry_while_down
from ..db.statements import in_batches
from ..db.transactions import transaction, will_hear_of_commit
from ..integrations.config import settled_config
from ..integrations.protocols import App, Task
from ..ledger import chords, dispatch, insert
from ..ledger.chords import NewChord
from ..ledger.insert import Existing
from . import bad_calls, conflicts, next_steps
from .calls import Call, build

logger = logging.getLogger("celery_reliable")


#: Set by `celery_reliable.testing`, to run jobs instead of publishing them.
after_storing: list[Callable[[], None]] = []


@dataclass
class Batch:
    """The calls that applying a canvas makes, built and not yet stored."""

    calls: list[Call] = field(default_factory=list)
    chords: list[NewChord] = field(default_factory=list)

    def store(self, app: App) -> None:
        """In the caller's transaction. If that is undone, this may be called again."""
        if self.calls or self.chords:
            store_all(app, [replace(call, job=copy(call.job)) for call in self.calls], self.chords)

    def store_if(self, app: App, change: Callable[[], bool]) -> None:
        """In one transaction with a `change`, unless that says that it has been made before."""
        with transaction():
            if change():
                self.store(app)

    def store_now(self, app: App) -> None:
        if not any(call.unattended for call in self.calls) or next_steps.joins_transaction():
            self.store(app)
            return
        # On a connection of our own, which commits. And Celery would fail a chord for an outage.
        # A plain task's own open transaction may be what it waits for, on SQLite.
        patience = math.inf if next_steps.in_follow_up() else settings().lease
        retry_while_down(partial(self.store, app), patience)


_batch: ContextVar[Batch | None] = ContextVar("batch", default=None)


@contextmanager
def collecting(*, join: bool = False) -> Iterator[Batch]:
    """Reliable calls in this block are only built. With `join`, into a batch that is open."""
    batch = (join and _batch.get()) or Batch()
    token = _batch.set(batch)
    try:
        yield batch
    finally:
        _batch.reset(token)


def is_collecting() -> bool:
    return _batch.get() is not None


def apply_async(
    task: Task,
    send: Callable[..., Any] | None,
    args: Any,
    kwargs: Any,
    options: dict[str, Any],
    collector: Collector | None,
) -> Any:
    app, predecessor = task.app, None
    if collector is None:
        predecessor = next_steps.predecessor(
            task.name, options["task_id"], options.get("parent_id")
        )
    keyed = collector is None or collector.with_keys
    try:
        call, result = build(
            app, task, send, args, kwargs, options, keyed=keyed, predecessor=predecessor
        )
    except Exception as error:
        if predecessor is None or isinstance(error, UNAVAILABLE):
            raise
        call = bad_calls.for_next_step(task, args, kwargs, options, predecessor, error)
    if call is None:
        return result
    if collector is not None:
        collector.append(call)
        return result
    if batch := _batch.get():
        batch.calls.append(call)
        return call.result
    if predecessor is None:
        return enqueue(app, call)
    Batch([call]).store_now(app)
    return call.result


def enqueue(app: App, call: Call) -> Any:
    started = _prepare(app, [call])
    try:
        _resolve(app, call, conflicts.add(call))
    except DatabaseError as error:
        _explain(error)
        raise
    _publish_on_commit(app, [call], started)
    return call.result


def enqueue_many(task: Task, items: Iterable[Any], options: dict[str, Any]) -> list[Any]:
    if shared := {"task_id", "idempotency_key"} & options.keys():
        raise TypeError(f"delay_many cannot give every call one {shared.pop()}; use signatures")
    eager = task.app.conf.task_always_eager
    with settled_config(task.app), Collector() as collected:
        producer = None if eager else collected
        results = [
            task.apply_async(producer=producer, **options | _spread(task, item)) for item in items
        ]
    if not collected:
        return results
    store_all(task.app, collected)
    return [call.result for call in collected]


def store_all(app: App, calls: Sequence[Call], started_chords: Sequence[NewChord] = ()) -> None:
    started = _prepare(app, calls)
    try:
        with transaction(savepoint=not is_private()):
            # Together, unless one's conflict could move it behind the next on an ordering key.
            singly = any(
                c.failure or (c.chose_id and c.job.ordering_key is not None) for c in calls
            )
            found = (
                map(conflicts.add, calls) if singly else insert.add([call.job for call in calls])
            )
            pairs: Iterable[tuple[Call, Existing | None]] = zip(calls, found, strict=True)
            if not singly:  # one order for everyone, as merging locks a debounced job
                pairs = sorted(pairs, key=lambda pair: _merged_by(pair[0]))
            for call, existing in pairs:
                _resolve(app, call, existing)
            dropped = [call for call in calls if call.dropped]
            if started_chords and not _is_repeat(calls, started_chords):
                afresh = [chords.start(chord) for chord in started_chords]
                for call in dropped if any(afresh) else ():  # a chord may now wait for them
                    _resolve(app, call, conflicts.add(call))
    except DatabaseError as error:
        _explain(error)
        raise
    _publish_on_commit(app, calls, started)


def _merged_by(call: Call) -> str:
    return (call.job.debounce and call.job.held_key) or ""


def _is_repeat(calls: Sequence[Call], started: Sequence[NewChord]) -> bool:
    """Whether these chords have been started before, and need nothing more."""
    if not (calls and all(call.dropped for call in calls)):
        return False
    return any(call.unattended for call in calls) or all(map(chords.has_all_jobs, started))


def _explain(error: DatabaseError) -> None:
    if not is_private() and (remedy := missing_tables.remedy(error)):
        raise ImproperlyConfigured(remedy) from error


def _spread(task: Task, item: Any) -> dict[str, Any]:
    if isinstance(item, Signature):
        if item.task != task.name:
            raise TypeError(f"{task.name}.delay_many got a signature of {item.task}")
        return {"args": item.args, "kwargs": item.kwargs, **item.options}
    if isinstance(item, Mapping):
        return {"kwargs": item}
    if isinstance(item, tuple | list):
        return {"args": item}
    raise TypeError(
        f"delay_many takes tuples, dicts or signatures, not {item!r}: write ({item!r},)"
    )


def _prepare(app: App, calls: Sequence[Call]) -> float:
    direct = publisher(app).usable and will_hear_of_commit()
    for call in calls:
        call.job.sent = direct and call.job.may_go_at_once and not call.failure
    return time.monotonic()


def _resolve(app: App, call: Call, existing: Existing | None) -> None:
    built = call.job
    if existing is None:
        return
    with redaction.hiding(lambda: built.secrets):  # a conflict's text has the key
        first = conflicts.settle(app, call, existing)
    if first is None:
        return
    call.dropped = call.job is built
    call.events = []
    if call.result is not None:
        call.result = type(call.result)(first, backend=call.result.backend, app=app)
        call.result.duplicate = True
        call.result.ignored = bool(call.message.headers.get("ignore_result"))


def _publish_on_commit(app: App, calls: Sequence[Call], started: float) -> None:
    fresh = [call for call in calls if not call.dropped]
    if after_storing:
        after_storing[-1]()
    elif fresh and will_hear_of_commit():
        for call in fresh:
            if call.hides_failure:
                after_commit(partial(in_caller, partial(conflicts.forget_failure, app, call)))
        after_commit(partial(_publish, app, fresh, started, is_private()))


def _publish(app: App, calls: Sequence[Call], started: float, in_background: bool) -> None:
    # The jobs are safe by now, so nothing here may fail the caller: the sweeper makes up for it.
    try:
        with private() if in_background else nullcontext():
            for some in in_batches(calls, dispatch.BATCH):
                _publish_batch(app, some, started)
    except Exception as error:
        logger.warning("Leaving new jobs to the sweeper: %r", error)


def _publish_batch(app: App, calls: Sequence[Call], started: float) -> None:
    """Publish one batch of committed jobs. `started` is when they were inserted."""
    if isinstance(app.backend, RPCBackend) or any(call.events for call in calls):
        try:
            publisher(app).use(partial(_announce, app, calls))
        except BrokerUnreachable:
            logger.debug("No task-sent event, as the broker cannot be reached")
    messages = {call.job.id: call.message for call in calls if call.job.sent}
    outgoing = [dispatch.Outgoing.first(call.job) for call in calls if call.job.sent]
    # The search for lost messages relies on a job's stamp being close to its place in the queue.
    late = time.monotonic() - started > settings().lease / 4
    outgoing = dispatch.before_first_publish(outgoing, late=late)
    sending.publish(app, outgoing, [messages[job.id] for job in outgoing])
    if gated := [
        call.job.id for call in calls if not call.job.sent and _looks_due(call.job.first_due)
    ]:
        sending.send_due(app, gated)


def _looks_due(when: datetime | float | None) -> bool:
    return when is None or (isinstance(when, datetime) and when <= datetime.now(UTC))


def _announce(app: App, calls: Sequence[Call], link: Link) -> None:
    if isinstance(app.backend, RPCBackend):
        link.declare(app.backend.binding)  # or the result would have nowhere to go
    for call in calls:
        for body, options in call.events:
            link.publish_event(body, options)
