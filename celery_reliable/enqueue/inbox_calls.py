"""The calls that an inbox row stands for. Building them runs the project's code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from kombu.utils import json

from ..broker.message import SCOPE, blank
from ..calls import redaction, secrets
from ..calls.collector import Collector
from ..calls.errors import describe
from ..calls.kinds import is_reliable
from ..conf import PREFIX, settings
from ..db import tenants
from ..db.connections import UNAVAILABLE
from ..db.statements import require_room
from ..exceptions import MessageTooLarge
from ..integrations.protocols import App
from ..integrations.tasks import routing_options
from ..ledger.inbox import Row
from ..ledger.new_job import NewJob
from ..models.base import MAX_NAME
from ..policy.ids import first_revision
from ..policy.inbox import read_arguments, read_text
from ..policy.inline_secrets import MASK
from ..policy.rules import Rules
from ..policy.secrets import Secrets
from . import calls
from .calls import Call
from .conflicts import without_keys
from .enqueuing import Batch, collecting

#: The task of a job whose row names none.
NO_TASK = "(inbox)"
#: Bytes that a job keeps of each text that cannot be read.
_KEPT = 2**15
_HIDDEN = dict.fromkeys(secrets.REPRS, MASK)


def build(app: App, row: Row) -> Batch:
    """What ``delay()`` would store. A plain task gets a job that ends when it is published."""
    if not (name := read_text("task", row.task)):
        raise ValueError("The row's task is NULL or empty")
    task, options = app.tasks[name], _options(row, tenant := _tenant(row))
    with _projects_code(app, row, tenant), collecting() as batch, Collector() as own:
        args, kwargs = _typed_arguments(row)
        if is_reliable(task):
            task.apply_async(args, kwargs, producer=own, **options)
        else:
            send = None if app.conf.task_always_eager else task.apply_async
            own += filter(None, calls.build(app, name, send, args, kwargs, options)[:1])
    batch.calls += own
    if not batch.calls:
        raise ValueError(f"{name}.apply_async is overridden or patched, and sent nothing")
    for call in batch.calls if row.job_id else ():  # its placeholder may have a message out
        call.job.revision = call.job.revision or first_revision()
    return batch


def placeholder(app: App, row: Row) -> NewJob:
    """For a task that is not known here, so neither are its keys, nor which values are secret."""
    args, kwargs = _arguments(row)
    job = _by_name(app, row, _tenant(row), args, kwargs, _HIDDEN).job
    return replace(job, rules=Rules(scope=job.rules.scope, secrets=True))


def bad_call(app: App, row: Row, cause: Exception) -> Call:
    """It keeps the row's arguments, or else the start of their text, which is never shown."""
    tenant = None
    with suppress(ValueError):
        tenant = _tenant(row)
    texts = {"inbox_args": row.args, "inbox_kwargs": row.kwargs}
    unread = {k: v and v[:_KEPT].decode(errors="backslashreplace") for k, v in texts.items()}
    with _hiding(app, row):
        failure = describe(cause)
        try:
            args, kwargs = _typed_arguments(row)
            reprs = {} if _fit(app, row.name, args, kwargs) else _HIDDEN
            call = _by_name(app, row, tenant, args, kwargs, reprs)
        except Exception:
            call = _by_name(app, row, tenant, [], unread, _HIDDEN)
    call.job, call.failure = replace(without_keys(call.job), due=None, expires=None), failure
    return call


def _fit(app: App, name: str, args: Any, kwargs: Any) -> bool:
    """If they do not, a secret may be in the place of any parameter."""
    task = app.tasks.get(name)
    with suppress(TypeError):
        return is_reliable(task) and task.reliable.signature.bind(*args, **kwargs) is not None
    return False


def _by_name(
    app: App, row: Row, tenant: str | None, args: Any, kwargs: Any, reprs: dict[str, str]
) -> Call:
    """So that nothing checks the arguments, or makes keys of them."""
    name = row.name or NO_TASK
    options: dict[str, Any] = _options(row, tenant) | reprs
    task = app.tasks.get(name)
    reliable = task if is_reliable(task) else None
    own: dict[str, Any] = routing_options(task) if task else {}
    call = None
    with suppress(Exception), _projects_code(app, row, tenant), collecting():
        call, _ = calls.build(app, reliable or name, None, args, kwargs, own | options, keyed=False)
    if call is None:  # without any of the project's code, such as a router
        queue = own.get("queue")
        queue = str(queue if calls.is_usable(queue, MAX_NAME) else app.conf.task_default_queue)
        message = blank(row.job_id or calls.new_id(), name, queue)
        message = message.with_payload(args, kwargs, {})
        message.headers |= options["headers"] | _HIDDEN
        job = calls.new_job(app, reliable, message, (args, kwargs, {}), queue, in_canvas=False)
        call = Call(job, message, None, [])
        require_room(job.message)
    call.job.rules = replace(call.job.rules, scope=tenant)
    return call


def _arguments(row: Row) -> tuple[list[Any], dict[str, Any]]:
    if row.size > (limit := settings().max_message_bytes):
        raise MessageTooLarge(
            f"The row's args and kwargs are {row.size:,} bytes, and {PREFIX}MAX_MESSAGE_BYTES is "
            f"{limit:,}. Pass a reference to the data instead."
        )
    return read_arguments(row.args, row.kwargs)


def _typed_arguments(row: Row) -> list[Any]:
    """As a worker reads JSON. A message that none can read would hold its ordering key for days."""
    text = json.dumps(_arguments(row))
    try:
        return list(json.loads(text))
    except UNAVAILABLE:  # in a decoder of the project's
        raise
    except Exception as error:
        cause = type(error).__name__  # its text may quote the value
    raise ValueError(f'The row has an object with "__type__" that Celery cannot read ({cause})')


def _tenant(row: Row) -> str | None:
    tenant = read_text("tenant", row.tenant) or None
    return tenants.of_schema(tenant) if settings().schemas_as_scopes else tenant


def _options(row: Row, tenant: str | None) -> dict[str, Any]:
    job_id = row.job_id and calls.FreshId(row.job_id)
    return {"task_id": job_id, "headers": {} if tenant is None else {SCOPE: tenant}}


@contextmanager
def _projects_code(app: App, row: Row, tenant: str | None) -> Iterator[None]:
    """A row whose key exits would end each sweeper that read it, and none would say why."""
    try:
        with _hiding(app, row), tenants.in_schema(tenant):
            yield
    except SystemExit as error:
        if threading.current_thread() is threading.main_thread():  # it may be a signal's
            raise
        raise RuntimeError(f"Making the call raised {error!r}") from error


def _hiding(app: App, row: Row) -> redaction.hiding:
    def find() -> Secrets:
        args: Any = ()
        kwargs: Any = {}
        with suppress(ValueError, MessageTooLarge):
            args, kwargs = _arguments(row)
        texts = [text.decode(errors="replace") for text in (row.task, row.tenant) if text]
        return secrets.of_call(app, row.name, args, kwargs, texts)

    return redaction.hiding(find)
