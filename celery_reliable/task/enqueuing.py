"""Storing calls in the caller's transaction, and publishing them when it commits."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery.backends.rpc import RPCBackend
from celery.canvas import Signature

from ..broker import dispatch
from ..broker.publisher import BrokerAway, Link, publisher
from ..broker.recording import settled_config
from ..conf import settings
from ..db.connections import after_commit, connection, insist, is_private, private
from ..db.transactions import transaction
from ..exceptions import IdempotencyConflict
from ..ledger import due
from ..ledger import enqueue as ledger
from ..models import Job
from .base import Collector
from .calls import Call
from .rivals import as_follower, settled

logger = logging.getLogger("celery_reliable")


_patient: ContextVar[bool] = ContextVar("patient", default=False)


@contextmanager
def patiently() -> Iterator[None]:
    """Calls in this block wait out a database outage, for which Celery would fail a chord."""
    token = _patient.set(True)
    try:
        yield
    finally:
        _patient.reset(token)


def enqueue(app: Any, call: Call) -> Any:
    if _patient.get() and not connection().in_atomic_block:
        return insist(partial(_enqueue, app, call))
    return _enqueue(app, call)


def _enqueue(app: Any, call: Call) -> Any:
    started = _prepare(app, [call])
    _resolve(app, call, ledger.add(call.job))
    _publish_on_commit(app, [call], started)
    return call.result


def enqueue_many(task: Any, items: Iterable[Any], options: dict[str, Any]) -> list[Any]:
    if shared := {"task_id", "idempotency_key"} & options.keys():
        raise TypeError(f"delay_many cannot give every call one {shared.pop()}; use signatures")
    calls = None if task.app.conf.task_always_eager else Collector()
    with settled_config(task.app):
        results = [
            task.apply_async(producer=calls, **options | _spread(task, item)) for item in items
        ]
    if not calls:
        return results
    store_all(task.app, calls)
    return [call.result for call in calls]


def store_all(app: Any, calls: Sequence[Call]) -> None:
    started = _prepare(app, calls)
    with transaction(savepoint=True):
        if any(call.chose_id for call in calls):
            rivals = {id(call): ledger.add(call.job) for call in calls}
        else:
            by_id = ledger.add_many([call.job for call in calls])
            rivals = {id(call): by_id.get(call.job.id) for call in calls}
        for call in calls:
            _resolve(app, call, rivals[id(call)])
    _publish_on_commit(app, calls, started)


def _spread(task: Any, item: Any) -> dict[str, Any]:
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


def _prepare(app: Any, calls: Sequence[Call]) -> float:
    direct = publisher(app).usable and _will_hear_of_commit()
    for call in calls:
        call.job.sent = direct and call.job.unconditional
    return time.monotonic()


def _will_hear_of_commit() -> bool:
    current = connection()
    return bool(current.get_autocommit() or (current.in_atomic_block and current.commit_on_exit))


def _resolve(app: Any, call: Call, rival: Job | None) -> None:
    if rival:
        with settled(call.job, rival, call.ahead) as remaining:
            if remaining:
                _make_duplicate(app, call, remaining)


def _make_duplicate(app: Any, call: Call, rival: Job) -> None:
    job = call.job
    same_id = rival.pk == job.id
    first = rival.pk if same_id else rival.duplicate_of or rival.pk
    digests = {job.arguments_digest, rival.arguments_digest} - {None}
    differs = rival.task != job.task or len(digests) > 1
    if differs and (not call.in_canvas if same_id else call.literal_key):
        what = f"id {job.id!r}" if same_id else f"idempotency key {job.idempotency_key!r}"
        raise IdempotencyConflict(f"The {what} belongs to job {first}, with other arguments", first)
    job.sent = False
    if call.in_canvas and not same_id:
        call.job = as_follower(job, first)
        ledger.add(call.job)
    call.result = type(call.result)(first, backend=call.result.backend, app=app)
    call.result.duplicate = True
    call.result.ignored = bool(call.message.headers.get("ignore_result"))
    call.events = []


def _publish_on_commit(app: Any, calls: Sequence[Call], started: float) -> None:
    fresh = [call for call in calls if call.job.duplicate_of or not call.result.duplicate]
    if fresh and _will_hear_of_commit():
        after_commit(partial(_publish, app, fresh, started, is_private()))


def _publish(app: Any, calls: Sequence[Call], started: float, in_background: bool) -> None:
    # The jobs are safe by now, so nothing here may fail the caller: the sweeper makes up for it.
    try:
        with private() if in_background else nullcontext():
            for offset in range(0, len(calls), due.BATCH):
                _publish_batch(app, calls[offset : offset + due.BATCH], started)
    except Exception as error:
        logger.warning("Leaving new jobs to the sweeper: %r", error)


def _publish_batch(app: Any, calls: Sequence[Call], started: float) -> None:
    """Publish one batch of committed jobs. `started` is when they were inserted."""
    if isinstance(app.backend, RPCBackend) or any(call.events for call in calls):
        try:
            publisher(app).use(partial(_announce, app, calls))
        except BrokerAway:
            logger.debug("No task-sent event, as the broker is away")
    messages = {call.job.id: call.message for call in calls if call.job.sent}
    outgoing = [due.Outgoing.first(call.job) for call in calls if call.job.sent]
    # The search for lost messages relies on a job's stamp being close to its place in the queue.
    if outgoing and time.monotonic() - started > settings().lease / 4:
        outgoing = due.restamp(outgoing)
    dispatch.publish(app, outgoing, [messages[job.id] for job in outgoing])
    if gated := [call.job.id for call in calls if not call.job.sent and _looks_due(call.job.due)]:
        dispatch.send_due(app, gated)


def _looks_due(when: datetime | float | None) -> bool:
    return when is None or (isinstance(when, datetime) and when <= datetime.now(UTC))


def _announce(app: Any, calls: Sequence[Call], link: Link) -> None:
    if isinstance(app.backend, RPCBackend):
        link.producer.maybe_declare(app.backend.binding)  # or the result would have nowhere to go
    for call in calls:
        for body, options in call.events:
            link.producer.publish(body, **options | {"retry": False})
