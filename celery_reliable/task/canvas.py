"""Looking inside signatures, which may have been serialised to plain dicts.

The *heir* of a replaced job is the step of its replacement that takes over its id.
"""

from collections.abc import Iterator
from typing import Any

from ..broker.message import HEIR
from ..policy.keys import digest

_CONTAINERS = ("chain", "group", "chord")
_PARTS = ("tasks", "header", "body")
_AHEAD = ("chain", "chord")
_LINKS = ("link", "link_error")


def _signatures(canvas: Any) -> Iterator[dict[str, Any]]:
    """All that a signature, or a list of them, leads to."""
    if not isinstance(canvas, dict):
        for part in canvas or ():
            yield from _signatures(part)
        return
    yield canvas
    if _is_container(canvas):
        yield from _signatures(map(canvas["kwargs"].get, _PARTS))
    yield from _signatures(ahead_of(canvas["options"]))


def ahead_of(options: dict[str, Any]) -> list[Any]:
    """The signatures that follow a call, from its options or its message's canvas."""
    return [options.get(name) for name in _AHEAD]


def _is_container(signature: dict[str, Any]) -> bool:
    return signature.get("subtask_type") in _CONTAINERS


def _has_id(signature: dict[str, Any], job_id: str) -> bool:
    return not _is_container(signature) and signature["options"].get("task_id") == job_id


def step_with_id(canvas: Any, job_id: str) -> dict[str, Any] | None:
    return next((step for step in _signatures(canvas) if _has_id(step, job_id)), None)


def heir_mark(job_id: str, revision: int) -> str:
    return digest(job_id, str(revision))


def mark_heir(replacement: Any, job_id: str, marks: list[str]) -> None:
    for signature in _signatures(replacement):
        headers = signature["options"].get("headers") or {}
        # A container's headers overwrite those of its steps.
        if _has_id(signature, job_id) or (headers and _is_container(signature)):
            every = sorted({*headers.get(HEIR, ()), *marks})
            signature["options"]["headers"] = {**headers, HEIR: every}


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
