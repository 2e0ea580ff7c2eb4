"""Telling the result backend and the canvas how a job ended, as Celery's tracer would."""

import logging
from collections.abc import Iterator
from typing import Any

from celery import group
from celery.backends.redis import RedisBackend
from celery.canvas import maybe_signature
from kombu.exceptions import OperationalError

from ..calls.canvas import steps, with_ids
from ..calls.kinds import is_reliable
from ..db.connections import UNAVAILABLE
from ..integrations.backends import call_errback
from ..integrations.protocols import App, Request

logger = logging.getLogger("celery_reliable")


def successors(app: App, request: Request, value: Any, seed: str) -> None:
    """Send the links and the next step. Their ids are fixed, so sending twice makes one job."""
    options: dict[str, Any] = {"parent_id": request.id, "root_id": request.root_id or request.id}
    if app.conf.task_inherit_parent_priority:
        options["priority"] = request.delivery_info.get("priority")
    links = [maybe_signature(link, app=app) for link in request.callbacks or ()]
    if len(links) > 1:
        singles = [link for link in links if not isinstance(link, group)]
        links = [link for link in links if isinstance(link, group)]
        links += [group(singles, app=app)] if singles else []
    for index, link in enumerate(links):
        with_ids(app, link, f"{seed} link {index}").apply_async((value,), **options)
    if request.chain:
        step = maybe_signature(request.chain[-1], app=app)
        step.apply_async((value,), chain=request.chain[:-1], **options)


def errbacks(backend: Any, request: Request, error: BaseException, trace: str, seed: str) -> None:
    """Call or send each errback. Before Celery 5.7, one that raises would stop all that follows."""
    for index, given in enumerate(request.errbacks or ()):
        try:
            errback = with_ids(backend.app, given, f"{seed} errback {index}")
            call_errback(backend, request, errback, error, trace)
        except (OperationalError, *UNAVAILABLE):
            raise
        except Exception:
            logger.exception("An errback of job %r raised", request.id)


def takes_value(request: Request) -> bool:
    """Whether what follows a job is given its return value."""
    following = [request.callbacks, (request.chain or [])[-1:]]
    return bool(request.chord) or not all(step.get("immutable") for step in steps(following))


def all_reliable(app: App, signatures: list[Any]) -> bool:
    return all(is_reliable(app.tasks.get(name)) for name in _names(signatures))


def _names(signatures: Any) -> Iterator[str]:
    for signature in signatures:
        if signature.get("subtask_type") in ("group", "chain"):
            yield from _names(signature["kwargs"]["tasks"])
        elif signature.get("subtask_type") == "chord":
            header = signature["kwargs"]["header"]
            yield from _names([header] if isinstance(header, dict) else header)
        else:
            yield signature["task"]


def release_chord(backend: Any, request: Request) -> None:
    """Celery 5.7 lets one part claim a chord's callback. Undo that, in case it crashed."""
    if request.chord and request.group and isinstance(backend, RedisBackend):
        backend.client.delete(backend.get_key_for_group(request.group, ".c"))
