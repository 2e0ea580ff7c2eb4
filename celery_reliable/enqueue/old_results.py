"""Taking a failure out of the result backend when its job's id runs again.

Or ``get()`` would raise the old error at once. This is best effort: the job's next end overwrites
whatever is left.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from ..broker.message import Message
from ..calls.canvas import signatures
from ..calls.chords import counted_in, members_among
from ..db.transactions import transaction
from ..integrations.backends import stored_state
from ..ledger.rows import UNFINISHED, lock, rules_or_safest
from ..models import Job

logger = logging.getLogger("celery_reliable")

#: By backend class: until when, on the monotonic clock, it is not asked again.
_paused: dict[type, float] = {}


@contextmanager
def or_warn(job_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The result backend may still have the old failure of %r: %r", job_id, error)


def forget(backend: Any, job_id: str, later: Sequence[str] = ()) -> None:
    """Call this after the commit, because a rollback would not bring the result back."""
    if isinstance(backend, (DisabledBackend, RPCBackend)):  # neither keeps results
        return
    began = time.monotonic()
    if began < _paused.get(type(backend), 0):
        raise ConnectionError("it failed a moment ago")
    try:
        # A job that stores no result of its own may still have failed a chord.
        if any(stored_state(backend, i) in ("FAILURE", "REVOKED") for i in (job_id, *later)):
            _forget_unless_ended(backend, job_id, later)
    except Exception:
        # Or a retry of thousands of jobs would wait out a timeout for each.
        now = time.monotonic()
        _paused[type(backend)] = now + min(10 * (now - began), 60)
        raise


def _forget_unless_ended(backend: Any, job_id: str, later: Sequence[str]) -> None:
    # A new outcome reaches the ledger before the backend, so the row's lock keeps it out.
    with transaction():
        job = lock(job_id)
        # But a plain task stores its own, as soon as its message is out.
        if job and job.state in UNFINISHED and not (job.sends and rules_or_safest(job).plain):
            for result_id in (job_id, *later):
                backend.forget(result_id)


def later_steps(job: Job) -> list[str]:
    """The ids in its chain, to which Celery has spread the failure. See `is_read_by_chord`."""
    canvas = Message.load(job.message).canvas(["json"]) if rules_or_safest(job).canvas else {}
    options = [step.get("options") or {} for step in canvas.get("chain") or ()]
    later = [each["task_id"] for each in options if each.get("task_id") and "chord" not in each]
    callbacks = [callback for callback, _ in members_among(canvas.get("chain"))]
    callbacks += [canvas["chord"]] if counted_in(canvas.get("chord")) else []
    # The ledger takes the failure back from the chords that it counts, and so from their callbacks.
    later += [i for _, ids in members_among(canvas.get("chain")) for i in ids]
    return later + [
        s["options"]["task_id"] for s in signatures(callbacks) if s["options"].get("task_id")
    ]


def is_read_by_chord(job: Job) -> bool:
    """A chord that has counted this failure would never end if it then found no result."""
    if not rules_or_safest(job).canvas:
        return False
    message = Message.load(job.message)
    if not message.headers.get("group"):
        return False
    if message.content_type != "application/json":  # nothing is unpickled outside a worker
        return True
    callback = message.payload(["json"])[2].get("chord")
    return bool(callback) and not counted_in(callback)
