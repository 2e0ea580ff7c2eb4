"""From a call, or a message that someone else sent, to a job that is ready to store."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypeVar

from celery.backends.base import DisabledBackend
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.serialization import registry

from ..broker.message import ETA, PLACE, SCOPE, Message, round_trip
from ..broker.recording import Recorder
from ..calls import redaction
from ..calls.canvas import place_of
from ..calls.groups import groups_of
from ..calls.secrets import REPRS, mask_headers
from ..conf import settings
from ..db.statements import require_room
from ..exceptions import MessageTooLarge
from ..integrations.protocols import App, Task
from ..integrations.tasks import celery_checks_arguments
from ..ledger.new_job import NewJob
from ..models.base import MAX_ID, MAX_NAME
from ..policy.durations import to_seconds
from ..policy.ids import first_revision, job_id
from ..policy.keys import digest, typed_text
from ..policy.nesting import require_shallow
from ..policy.rules import Rules
from ..policy.tags import read_tags
from ..policy.text import Failure, storable
from ..policy.values import plain_text
from . import scopes

T = TypeVar("T")

_CANVAS = ("link", "link_error", "chain", "chord", "group_id")
_PLAIN = Rules(plain=True)


class FreshId(str):
    """An id that the package chose, and that no earlier call can have."""


@dataclass
class Call:
    job: NewJob
    message: Message
    result: Any
    events: list[tuple[Any, dict[str, Any]]]
    #: Something waits on this very id, so a duplicate must still come to an end under it.
    in_canvas: bool = False
    literal_key: bool = False
    chose_id: bool = False
    #: It comes from a canvas or from the broker, so it may come twice, and nobody hears an error.
    unattended: bool = False
    #: The broker has delivered this very message before.
    redelivered: bool = False
    #: Why it cannot run. It is stored as a job that gave up.
    failure: Failure | None = None
    #: It has taken the id of a job whose failure is in the result backend.
    hides_failure: bool = False
    #: It was merged into another job, and nothing was stored.
    dropped: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """For a worker's main process. The stored message has all that it needs of our objects."""
        return vars(self) | {"message": None, "result": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, message=Message.load(state["job"].message))

    @property
    def canvas(self) -> dict[str, Any]:
        return self.message.canvas([self.message.content_type])


def build(
    app: App,
    task: Task | str,
    send: Callable[..., Any] | None,
    args: Any,
    kwargs: Any,
    options: dict[str, Any],
    *,
    keyed: bool = True,
    predecessor: Any = None,
) -> tuple[Call | None, Any]:
    """Let Celery make the message. `task` is a reliable task, or the name of a plain one.

    Returns the call and Celery's result. There is no call if Celery is patched to send nothing.
    """
    options = dict(options)
    name, reliable = (task, None) if isinstance(task, str) else (task.name, task)
    literal = options.pop("idempotency_key", None)
    tags = read_tags(options.pop("tags", None)) if reliable and "tags" in options else ()
    for unused in ("connection", "publisher"):
        options.pop(unused, None)
    given_id = options.get("task_id")
    chose_id = not isinstance(given_id, FreshId | None)
    # A frozen signature, such as a chain's last step, has an id and a reply_to.
    in_canvas = any(map(options.get, _CANVAS)) or (chose_id and "reply_to" in options)
    options["task_id"] = new_id() if given_id is None else str(given_id)
    if reliable and (scope := scopes.of_call(predecessor)) is not None:
        options["headers"] = {SCOPE: scope, **(options.get("headers") or {})}
    due = _due(app, name, options.pop("countdown", None), options.pop("eta", None))
    if isinstance(options.get("expires"), timedelta):
        options["expires"] = options["expires"].total_seconds()
    expires = options.get("expires", reliable.expires if reliable else None)

    require_shallow(name, args, kwargs)
    recorder = Recorder(app)
    options["retry"] = False  # or Celery 5.7 would ask the recorder about its connection
    result = (send or partial(app.send_task, name))(args, kwargs, producer=recorder, **options)
    message, recorder.closed = recorder.message, True
    if message is None:
        return None, result
    result.duplicate = False
    if due is not None:
        message.headers[ETA] = (
            due if isinstance(due, datetime) else app.now() + timedelta(seconds=due)
        ).isoformat()
    size, limit = len(message.body), settings().max_message_bytes
    if size > limit:
        raise MessageTooLarge(
            f"The call of {name} is {size:,} bytes, and CELERY_RELIABLE_MAX_MESSAGE_BYTES is "
            f"{limit:,}. Pass a reference to the data instead."
        )
    job = new_job(app, reliable, message, recorder.payload, recorder.queue, in_canvas=in_canvas)
    for event, _ in recorder.events if job.rules.secrets else ():
        event.update(zip(("args", "kwargs"), map(message.headers.get, REPRS), strict=True))
    require_room(job.message)
    job.due = due
    job.expires = (
        expires if expires is None or isinstance(expires, int | float) else moment(app, expires)
    )
    if keyed and reliable:
        set_keys(job, reliable, message, args, kwargs, literal, compare=chose_id and not in_canvas)
    if tags:
        job.tags = read_tags([*job.tags, *tags])
    if chose_id and reliable:
        job.revision = first_revision()
    kind = (in_canvas, literal is not None, chose_id, predecessor is not None)
    return Call(job, message, result, recorder.events, *kind), result


def new_id() -> str:
    return job_id(time.time_ns() // 1_000_000, os.urandom(9).hex())


def new_job(
    app: App, task: Task | None, message: Message, payload: Any, queue: str, *, in_canvas: bool
) -> NewJob:
    """Also masks the text that the message has for its arguments."""
    headers = message.headers
    for label, text, limit in (
        ("id", headers["id"], MAX_ID),
        ("name", headers["task"], MAX_NAME),
        ("queue", queue, MAX_NAME),
    ):
        if not is_usable(text, limit):
            raise ValueError(
                f"A task's {label} is 1 to {limit} characters, with no NUL: {str(text)[:80]!r}"
            )
    priority = int(message.properties.get("priority") or 0)
    if not 0 <= priority <= 255:
        raise ValueError(f"The priority of {headers['task']} is {priority}, and not from 0 to 255")
    if task is None:
        rules = _PLAIN
    elif in_canvas:
        rules = task.reliable.canvas_rules
    elif stores(task, headers.get("ignore_result"), errors=True):
        rules = task.reliable.watched_rules
    else:
        rules = task.reliable.rules
    if task is not None and (scope := scopes.of_message(headers)) is not None:
        rules = replace(rules, scope=scope)
    secrets = mask_headers(app, headers, payload)
    job = NewJob(headers["id"], headers["task"], queue, priority, message.packed(), rules)
    if is_usable(parent := headers.get("parent_id"), MAX_ID):
        root = headers.get("root_id")
        job.parent_id, job.root_id = parent, root if is_usable(root, MAX_ID) else parent
        job.family = job.root_id
    elif in_canvas and (groups := groups_of(headers, payload[2])) and is_usable(groups[0], MAX_ID):
        job.family = groups[0]
    match headers.get(PLACE):
        case [str(gate), int(position)] if 0 <= position < 2**63:
            job.ordering_place = gate, position
    if secrets is not None:
        redaction.also_hide(secrets)
        place = place_of(headers, message.canvas([message.content_type])) if in_canvas else None
        job.rules, job.secrets = replace(rules, secrets=True, place=place), secrets
    return job


def is_usable(text: object, limit: int) -> bool:
    """As an id or a name, which is stored as it is."""
    return isinstance(text, str) and text != "" and storable(text, limit) == text


def set_keys(
    job: NewJob,
    task: Task,
    message: Message,
    args: Any,
    kwargs: Any,
    literal: object = None,
    *,
    compare: bool = False,
) -> None:
    options = task.reliable
    unchecked = task.typing and not celery_checks_arguments(task)
    if not (options.has_keys or unchecked or compare or literal is not None):
        return
    call = options.bind(args, kwargs)
    as_sent = partial(round_trip, serializer=registry.type_to_name[message.content_type])

    def render(option: str, renderer: Callable[..., T] | None) -> T | None:
        try:
            return renderer(call, as_sent) if renderer else None
        except Exception as error:
            error.add_note(f"in the {option} of task {task.name}")
            raise

    if literal is None:
        job.idempotency_key = render("idempotency_key", options.idempotency_key)
    elif options.debounce:
        raise TypeError(f"{task.name} is debounced, so a call of it takes no idempotency_key")
    elif not (text := plain_text(literal)).strip():
        raise ValueError(f"The idempotency_key of this call of {task.name} is empty")
    else:
        job.idempotency_key = text
    job.ordering_key = render("ordering_key", options.ordering_key)
    job.breaker_key = render("breaker", options.breaker_key)
    job.debounce_key, job.debounce = render("debounce", options.debounce_key), options.debounce
    job.limits = render("limits", options.limits.of_call) or ()
    job.tags = render("tags", options.tags) or ()
    if job.idempotency_key is not None or compare:
        job.arguments_digest = digest(typed_text(call, as_sent))


def ignores(task: Task, ignore_result: bool | None) -> bool:
    """A call's own ``ignore_result`` comes before its task's."""
    return bool(task.ignore_result if ignore_result is None else ignore_result)


def stores(task: Task, ignore_result: bool | None, *, errors: bool = False) -> bool:
    """Whether Celery would store this call's result, or its error."""
    wanted = not ignores(task, ignore_result) or (errors and task.store_errors_even_if_ignored)
    return bool(wanted) and has_backend(task.backend)


def has_backend(backend: Any) -> bool:
    return not isinstance(backend, DisabledBackend)


def moment(app: App, value: Any, what: str = "it") -> datetime:
    """A time as a worker would read it."""
    try:
        aware: datetime = maybe_make_aware(maybe_iso8601(value), app.timezone)
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{what} is not a datetime or ISO 8601 text: {value!r}") from None
    return aware


def _due(app: App, name: str, countdown: Any, eta: Any) -> datetime | float | None:
    try:
        if isinstance(countdown, int | float) and countdown < 0:
            return None
        if countdown:
            return to_seconds(countdown) or None
        return moment(app, eta) if eta else None
    except (ValueError, TypeError) as error:
        raise type(error)(f"The {'countdown' if countdown else 'eta'} of {name}: {error}") from None
