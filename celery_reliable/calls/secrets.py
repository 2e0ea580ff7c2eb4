"""A call's secrets: finding them, and masking the text that Celery makes of its arguments."""

import inspect
from functools import lru_cache, partial
from typing import Any

from celery.utils.saferepr import saferepr

from ..broker.message import ETA, MARK, MEMBER, PLACE, SCHEDULED_FOR
from ..integrations.protocols import App, Task
from ..policy.masking import Masker, Parameters
from ..policy.parameters import signature_of
from ..policy.reprs import mask_repr
from ..policy.secrets import Secrets

REPRS = ("argsrepr", "kwargsrepr")
_CANVAS = ("callbacks", "errbacks", "chain", "chord")
#: Celery's headers and ours, which need no reading.
_PLAIN_HEADERS = {
    *("lang", "task", "id", "eta", "expires", "group", "group_index", "retries", "timelimit"),
    *("root_id", "parent_id", "origin", "ignore_result", "replaced_task_nesting", "compression"),
    *("stamped_headers", *REPRS),
    *(MARK, ETA, MEMBER, PLACE, SCHEDULED_FOR, "celery_beat_task", "periodic_task_name"),
}
_AS_LISTS = str.maketrans("()", "[]", ",")
_UNKNOWN = Parameters()


def cut_secrets(text: str, app: App, task_name: str, args: Any, kwargs: Any, options: Any) -> str:
    """`text` without the secrets of this call. The call need not be a valid one."""
    return of_call(app, task_name, args, kwargs, options).cut(text)


def of_call(app: App, task_name: str, args: Any, kwargs: Any, options: Any = None) -> Secrets:
    masker = masker_for(app)
    masker.call(task_name, args or (), kwargs or {})
    masker.value(options)
    return Secrets(masker.found)


def of_request(
    app: App, task_name: str, args: Any, kwargs: Any, request: dict[str, Any]
) -> Secrets:
    """`request` is a dict, with the message's headers among its fields."""
    data = (str, bytes, list, tuple, dict)  # and not the worker's own objects
    fields = {n: v for n, v in request.items() if n not in _PLAIN_HEADERS and isinstance(v, data)}
    for name in ("args", "kwargs", "properties", "delivery_info"):
        fields.pop(name, None)
    return of_call(app, task_name, args, kwargs, fields)


def of_payload(app: App, headers: dict[str, Any], payload: Any) -> Secrets:
    """Of a message that someone else has sent, which may have any shape."""
    whole = isinstance(payload, list | tuple) and len(payload) == 3
    args, kwargs, canvas = payload if whole else (None, None, payload)
    return of_request(app, str(headers.get("task")), args, kwargs, {**headers, "canvas": canvas})


def mask_headers(app: App, headers: dict[str, Any], payload: Any) -> Secrets | None:
    """Mask the reprs of a new message. Returns its secrets, or None if it has none."""
    (args, kwargs, canvas), name, masker = payload, headers["task"], masker_for(app)
    masked = masker.call(name, args, kwargs)
    for signatures in filter(None, map((canvas or {}).get, _CANVAS)):
        masker.value(signatures)
    if own := {n: v for n, v in headers.items() if n not in _PLAIN_HEADERS and v}:
        masker.value(own)
    if not masker.hid_any:
        return None
    secrets = Secrets(masker.found)
    for header, clear, hidden in zip(REPRS, (args, kwargs), masked, strict=True):
        given, shown = str(headers.get(header) or ""), written(app, header, hidden)
        if is_among(given, written(app, header, clear), shown):
            headers[header] = secrets.cut(shown)
        elif given:
            headers[header] = secrets.cut(mask_repr(given, masker_for(app), name))
    return secrets


def written(app: App, header: str, value: Any) -> str:
    """As Celery would write one of `REPRS`."""
    limit = getattr(app.amqp, f"{header}_maxsize")
    return str(saferepr(value, maxlen=limit, maxlevels=app.conf.get("task_repr_maxlevels", 3)))


def is_among(text: str, *others: str) -> bool:
    """Of reprs. A message that has been read back has lists where its caller had tuples."""
    return text.translate(_AS_LISTS) in (other.translate(_AS_LISTS) for other in others)


def is_in(secrets: Secrets, value: Any) -> bool:
    """Whether a value, such as a body's result, has one of these secrets in it."""
    masker = Masker()
    masker.hide(value)
    text = "\n".join([*masker.found, *masker.keys])
    return secrets.cut(text) != text


def masker_for(app: App) -> Masker:
    return Masker(partial(parameters_of, app))


def parameters_of(app: App, task_name: str) -> Parameters:
    task = app.tasks.get(task_name)
    return _UNKNOWN if task is None else _parameters(task)


@lru_cache(maxsize=4096)
def _parameters(task: Task) -> Parameters:
    options = getattr(task, "reliable", None)
    try:
        parameters = (options.signature if options else signature_of(task.run)).parameters.values()
    except (TypeError, ValueError):
        return _UNKNOWN
    kinds = {each.kind: each.name for each in parameters}
    positional = [each for each in parameters if each.kind < each.VAR_POSITIONAL]
    return Parameters(
        [each.name for each in positional],
        kinds.get(inspect.Parameter.VAR_POSITIONAL, ""),
        kinds.get(inspect.Parameter.VAR_KEYWORD, ""),
        options.secret_args if options else (),
        options.public_args if options else (),
        sum(each.default is each.empty for each in positional),
    )
