"""Sending what follows a job in its canvas, as Celery's tracer would."""

import logging
from collections.abc import Callable
from typing import Any

from celery import group
from celery.backends.redis import RedisBackend
from celery.canvas import maybe_signature
from kombu.exceptions import EncodeError, OperationalError

from ..calls.canvas import copied, steps, with_ids
from ..calls.chords import counted_in, first_steps
from ..db.connections import UNAVAILABLE
from ..enqueue import next_steps
from ..enqueue.enqueuing import Batch, collecting
from ..integrations.backends import call_errback, keeping_chord_counters
from ..integrations.chords import ignore, overriding
from ..integrations.protocols import App, Request

logger = logging.getLogger("celery_reliable")


#: Sending it again would fail again, so the canvas fails, as it does in Celery.
_PERMANENT = (TypeError, ValueError, EncodeError, NotImplementedError)


class Unsendable(Exception):
    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class Successors:
    """What follows a success: its links and next step, or its `replacement`."""

    def __init__(self, app: App, request: Request, seed: str, value: Any, replacement: Any) -> None:
        self.app, self.request, self.seed = app, request, seed
        self.value, self.replacement = value, replacement
        self.signatures = [*(request.callbacks or ()), *(request.chain or ())[-1:]]
        if replacement is not None:
            self.signatures = [replacement]

    def as_jobs(self) -> Batch | None:
        """Built, if they are all reliable, and so can commit with the success."""
        counts = [first_steps(self.app, signature) for signature in self.signatures]
        if None in counts or self.app.conf.task_always_eager:
            return None
        batch = self.send()
        # An override of apply_async may have put a call off, or dropped it.
        return batch if len(batch.calls) == sum(filter(None, counts)) else None

    def send(self) -> Batch:
        """Send the plain ones, and return the reliable ones. Their ids are the same each time."""
        return collect(self.app, self.request, self._apply)

    def _apply(self) -> None:
        app, request = self.app, self.request
        if self.replacement is not None:
            maybe_signature(copied(self.replacement), app=app).delay()
            return
        options: dict[str, Any] = {
            "parent_id": request.id,
            "root_id": request.root_id or request.id,
        }
        if app.conf.task_inherit_parent_priority:
            options["priority"] = request.delivery_info.get("priority")
        links = [maybe_signature(link, app=app) for link in request.callbacks or ()]
        if len(links) > 1:
            singles = [link for link in links if not isinstance(link, group)]
            links = [link for link in links if isinstance(link, group)]
            links += [group(singles, app=app)] if singles else []
        for index, link in enumerate(links):
            with_ids(app, link, f"{self.seed} link {index}").apply_async((self.value,), **options)
        if request.chain:
            step = maybe_signature(request.chain[-1], app=app)
            step.apply_async((self.value,), chain=request.chain[:-1], **options)


def collect(app: App, request: Request, apply: Callable[[], object]) -> Batch:
    """Apply signatures that follow `request`. Raises `Unsendable` if that can never work."""
    try:
        with (
            next_steps.sending(request),
            collecting() as batch,
            keeping_chord_counters(app.backend),
            # Nobody waits for these results, and subscribing would wait for the backend.
            overriding(app.backend, add_pending_result=ignore),
        ):
            apply()
    except _PERMANENT as error:
        raise Unsendable(error) from None
    return batch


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


def release_chord(backend: Any, request: Request) -> None:
    """Celery 5.7 lets one part claim a chord's callback. Undo that, in case it crashed."""
    if (
        request.chord
        and not counted_in(request.chord)
        and request.group
        and isinstance(backend, RedisBackend)
    ):
        backend.client.delete(backend.get_key_for_group(request.group, ".c"))
