"""A return value, or an error, as the job's row keeps it."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from celery.exceptions import WorkerLostError

from ..broker.message import encode
from ..calls.canvas import step_with_id
from ..conf import settings
from ..db.retries import retry_while_down
from ..db.statements import LARGE, require_room
from ..exceptions import GiveUp, MessageTooLarge
from ..ledger.rows import of_last_attempt
from ..models import Job, Reason


def dump_result(
    value: Any, serializer: str, what: str = "The result", most: int | None = None
) -> bytes:
    """For `load_value`."""
    content_type, encoding, data = encode(value, serializer)
    if most and len(data) > most:
        raise MessageTooLarge(f"{what} is {len(data):,} bytes, and the limit is {most:,}")
    if len(data) > settings().max_message_bytes:
        raise MessageTooLarge(
            f"{what} is {len(data):,} bytes, which is over CELERY_RELIABLE_MAX_MESSAGE_BYTES"
        )
    stored = f"{content_type} {encoding}\n".encode() + data
    if len(stored) > LARGE:
        retry_while_down(partial(require_room, stored))
    return stored


def outline(replacement: Any, job_id: str) -> bytes:
    """All that a duplicate needs of a replacement that has been sent, which has no arguments."""
    heir = step_with_id(replacement, job_id) or {"task": None, "options": {}}
    options = {"task_id": job_id, "ignore_result": heir["options"].get("ignore_result")}
    return dump_result({"task": heir["task"], "options": options}, "json")


def rebuild_error(backend: Any, job: Job, stored: bytes | memoryview | None) -> BaseException:
    with suppress(Exception):
        error: BaseException = backend.exception_to_python(json.loads(bytes(stored or b"")))
        return error
    if job.reason == Reason.CRASHED:
        lost: BaseException = WorkerLostError(job.error.removeprefix("WorkerLostError: "))
        return lost
    return GiveUp(job.error)


def last_traceback(number: int) -> str | None:
    return next(iter(of_last_attempt("traceback", number)), None)
