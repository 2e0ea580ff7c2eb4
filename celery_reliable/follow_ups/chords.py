"""Counting a member's end in its chord, and sending or failing the callback after the last."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError

from ..broker.message import MEMBER
from ..calls.canvas import copied, steps
from ..calls.chords import COUNTED, counted_in, outer_chords, outer_members, waiting_for
from ..calls.errors import describe
from ..calls.kinds import is_reliable
from ..db.retries import retry_while_down
from ..enqueue import next_steps
from ..enqueue.enqueuing import Batch
from ..exceptions import MessageTooLarge
from ..integrations.chords import after_ignore, fail_callback, intercept
from ..integrations.protocols import App, Request, Task
from ..integrations.state import get_current_app
from ..integrations.values import load_value
from ..ledger import chords
from ..models import Member
from ..policy.text import Failure
from . import successors
from .results import dump_result

logger = logging.getLogger("celery_reliable")


def count_success(app: App, request: Request, result: bytes | None) -> None:
    if group_id := counted_in(request.chord):
        kept = result if _takes_results(request.chord) else None
        if not retry_while_down(
            partial(chords.record_success, group_id, _member_id(request), kept)
        ):
            _settle(app, request, request.chord)


def _takes_results(callback: Any) -> bool:
    return not all(step.get("immutable") for step in steps(callback))


def count_failure(
    app: App, request: Request, error: BaseException, job: int | None, seed: str
) -> None:
    """Also in the chords that wait for the rest of its chain. `job` is its job's number."""
    if waiting := waiting_for(_member_id(request), request.chord, request.chain):
        _fail_members(app, request, waiting, _cause(request.id, error, seed), job)


def is_awaited(request: Request) -> bool:
    """By a chord that the ledger counts."""
    return bool(waiting_for(_member_id(request), request.chord, request.chain))


def note_ignored(request: Request) -> None:
    """So that the chords which now wait in vain are purged."""
    for callback, ids in waiting_for(_member_id(request), request.chord, request.chain):
        group_id = counted_in(callback) or ""
        retry_while_down(partial(chords.mark_ignored, group_id, ids, outer_chords(callback)))


def _cause(task_id: str, error: BaseException, seed: str) -> bytes:
    """What a member keeps of its failure. The ids of the callback's errbacks follow from `seed`."""
    exception = (describe(error).exception or b"").decode()
    return json.dumps({"id": task_id, "exception": exception, "seed": seed}).encode()


def _member_id(request: Request) -> str:
    return str(request.get(MEMBER) or request.id)


def _fail_members(
    app: App, request: Request, waiting: list[Any], cause: bytes, job: int | None
) -> None:
    for callback, ids in waiting:
        retry_while_down(
            partial(chords.record_failure, counted_in(callback) or "", ids, cause, job)
        )
    for callback in {counted_in(callback): callback for callback, _ in waiting}.values():
        _settle(app, request, callback)


def _settle(app: App, request: Request, callback: Any) -> None:
    group_id, closer = counted_in(callback) or "", request.id
    # Again after a failure, in case the member that failed has succeeded meanwhile.
    while complete := retry_while_down(partial(chords.close, group_id, closer)):
        signature = maybe_signature(copied(callback), app=app)
        del signature.options[COUNTED]
        if complete.failure:
            _fail(app, request, signature, _error_of(app, complete.failure), complete.failure)
            retry_while_down(partial(chords.mark_failed, group_id, closer))
            continue
        try:
            _send(app, request, signature, group_id)
        except successors.Unsendable as unsendable:
            cause = _cause(closer, unsendable.cause, group_id)
            error = ChordError(f"Callback error: {unsendable.cause!r}")
            _fail(app, request, signature, error, Member(result=cause))
            _finish(app, group_id, closer, Batch())


def _send(app: App, request: Request, signature: Any, group_id: str) -> None:
    values = []
    if _takes_results(signature):
        if (stored := retry_while_down(partial(chords.results, group_id))) is None:
            return
        values = chords.mapped(stored, partial(load_value, app))
    batch = successors.collect(app, request, lambda: signature.delay(values))
    _finish(app, group_id, request.id, batch)


def _finish(app: App, group_id: str, closer: str, callback: Batch) -> None:
    retry_while_down(partial(callback.store_if, app, partial(chords.finish, group_id, closer)))


def _error_of(app: App, member: Member) -> ChordError:
    cause = json.loads(bytes(member.result or b""))
    original: BaseException = Exception(cause["exception"])
    with suppress(Exception):
        original = app.backend.exception_to_python(json.loads(cause["exception"]))
    error = ChordError(f"Dependency {cause['id']} raised {original!r}")
    error.__cause__ = original
    return error


def _fail(app: App, request: Request, callback: Any, error: ChordError, member: Member) -> None:
    outer, cause = outer_members(callback), bytes(member.result or b"")
    seed = f"{callback.id} {json.loads(cause).get('seed')}"
    try:
        raise error
    except ChordError:
        logger.error("A chord has failed: %s", Failure.of(error, str).error)
        with next_steps.sending(request):
            failed = fail_callback(app, callback, error)  # before the chords that wait for it
        for group_id in {counted_in(each) or "" for each, _ in outer}:
            retry_while_down(partial(chords.forget_failure, group_id))
        _fail_members(app, request, outer, cause, member.failed_job)
        with next_steps.sending(request):
            successors.errbacks(app.backend, failed, error, "", seed)


def count_plain_members(backend: Any) -> None:
    """A member may be replaced by a plain task, whose end only the result backend is told of."""
    intercept(backend, "on_chord_part_return", _on_part_return)
    after_ignore(_on_ignore)


def _on_ignore(task: Task, request: Request) -> None:
    if not is_reliable(task):
        note_ignored(request)


def _on_part_return(
    original: Callable[..., Any], request: Request, state: str, value: Any, **options: Any
) -> Any:
    if not counted_in(request.chord):
        return original(request, state, value, **options)
    if next_steps.in_follow_up():  # which does its own counting
        return None
    app = get_current_app()
    if state == states.SUCCESS:
        prepared = app.backend.prepare_value(value) if _takes_results(request.chord) else None
        try:
            result = dump_result(prepared, app.backend.serializer)
        except MessageTooLarge as error:
            return count_failure(app, request, error, None, request.id)
        return count_success(app, request, result)
    return count_failure(app, request, value, None, request.id)
