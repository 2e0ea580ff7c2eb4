"""Looking inside signatures, which may have been serialised to plain dicts, and copying them.

The *heir* of a replaced job is the step of its replacement that takes over its id.
"""

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from celery.canvas import maybe_signature
from celery.utils.functional import regen

from ..broker.message import HEIR, PLACE
from ..integrations.canvas import is_lazy
from ..integrations.protocols import App, Request
from ..policy.keys import digest
from ..policy.values import typed

_CONTAINERS = ("chain", "group", "chord")
_PARTS = ("tasks", "header", "body")
_AHEAD = ("chain", "chord")
_LINKS = ("link", "link_error")
_IDS = ("task_id", "group_id")


def signatures(canvas: Any, *, ahead: bool = True) -> Iterator[dict[str, Any]]:
    """All that a signature, or a list of them, leads to."""
    if not isinstance(canvas, dict):
        for part in canvas or ():
            yield from signatures(part, ahead=ahead)
        return
    yield canvas
    if _is_container(canvas):
        yield from signatures(map(canvas["kwargs"].get, _PARTS), ahead=ahead)
    if ahead:
        yield from signatures(ahead_of(canvas["options"]))


def ahead_of(options: dict[str, Any]) -> list[Any]:
    """The signatures that follow a call, from its options or its message's canvas."""
    return [options.get(name) for name in _AHEAD]


def _is_container(signature: dict[str, Any]) -> bool:
    return signature.get("subtask_type") in _CONTAINERS


def steps(canvas: Any) -> Iterator[dict[str, Any]]:
    """The single calls that a canvas is made of."""
    return (step for step in signatures(canvas, ahead=False) if not _is_container(step))


def task_names(canvas: Any) -> Iterator[str]:
    return (step["task"] for step in steps(canvas))


def step_ids(canvas: Any) -> list[str]:
    return [step["options"].get("task_id") for step in steps(canvas)]


def place_of(headers: dict[str, Any], canvas: dict[str, Any]) -> str | None:
    """Tells apart what would follow two calls. None if nothing would."""
    links = steps([canvas.get("callbacks"), canvas.get("errbacks")])
    place: list[Any] = [[link["task"], link["args"], link["kwargs"]] for link in links]
    place += step_ids([canvas.get("chord"), canvas.get("chain")])
    if canvas.get("chord"):
        place += [headers.get("group"), headers.get("group_index")]
    return digest(typed(place)) if place else None


def _has_id(signature: dict[str, Any], job_id: str) -> bool:
    return not _is_container(signature) and signature["options"].get("task_id") == job_id


def step_with_id(canvas: Any, job_id: str) -> dict[str, Any] | None:
    return next((step for step in signatures(canvas) if _has_id(step, job_id)), None)


def heir_mark(job_id: str, revision: int) -> str:
    return digest(job_id, str(revision))


def mark_heir(replacement: Any, job_id: str, marks: list[str]) -> None:
    for signature in signatures(replacement):
        headers = signature["options"].get("headers") or {}
        # A container's headers overwrite those of its steps.
        if _has_id(signature, job_id) or (headers and _is_container(signature)):
            every = sorted({*headers.get(HEIR, ()), *marks})
            signature["options"]["headers"] = {**headers, HEIR: every}


def pass_on_heirs_marks(request: Request, replacement: Any) -> None:
    """A plain task that replaced a job may replace itself too, and Celery drops its headers."""
    if marks := request.get(HEIR):
        mark_heir(replacement, request.id, marks)


def keep_place(replacement: Any, gate: str, position: int) -> None:
    """Its steps that have the replaced job's ordering key take that job's place in the queue."""
    for signature in signatures(replacement, ahead=False):
        headers = signature["options"].get("headers") or {}
        if headers or not _is_container(signature):
            signature["options"]["headers"] = {**headers, PLACE: [gate, position]}


def as_data(canvas: Any) -> Any:
    """With plain dicts for signatures. msgpack takes a group's length for that of its dict."""
    if not isinstance(canvas, dict):
        return None if canvas is None else [as_data(part) for part in canvas]

    def converted(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
        return {key: as_data(value) if key in names else value for key, value in fields.items()}

    data = dict(dict.items(canvas))
    data["options"] = converted(data["options"], (*_AHEAD, *_LINKS))
    if _is_container(data):
        data["kwargs"] = converted(data["kwargs"], _PARTS)
    return data


def copied(canvas: Any) -> Any:
    """A copy that Celery may freeze. Its own ``clone`` and ``deepcopy`` share nested steps."""
    if canvas is None:
        return None
    if isinstance(canvas, list | tuple) and not is_lazy(canvas):
        return [copied(part) for part in canvas]
    if not isinstance(canvas, dict):
        return regen(copied(part) for part in canvas)
    copy = dict.__new__(type(canvas))
    dict.update(copy, dict.items(canvas))
    if type(canvas) is not dict:
        vars(copy).update(vars(canvas))
    options = copy["options"] = dict(canvas["options"])
    options.update({name: copied(options[name]) for name in _LINKS if options.get(name)})
    if _is_container(canvas):
        fields = canvas["kwargs"]
        copy["kwargs"] = fields | {name: copied(fields[name]) for name in _PARTS if name in fields}
    return copy


def derived_id(*parts: str) -> str:
    return str(UUID(digest(*parts), version=4))


def with_ids(app: App, canvas: Any, seed: str) -> Any:
    """A frozen copy, whose new ids follow from `seed`. Sending it twice makes each job once."""
    frozen = maybe_signature(copied(canvas), app=app)
    ids = {s["options"].get(name) for s in signatures(frozen) for name in _IDS} | {None}
    renamed = {given: given for given in ids}
    frozen.freeze()
    for options in {id(s["options"]): s["options"] for s in signatures(frozen)}.values():
        for name in _IDS:
            if old := options.get(name):
                options[name] = renamed.setdefault(old, derived_id(seed, str(len(renamed))))
    return frozen


def parts_and_links(signature: dict[str, Any]) -> list[Any]:
    parts = map(signature["kwargs"].get, _PARTS) if _is_container(signature) else ()
    return [*parts, *map(signature["options"].get, _LINKS)]
