"""A return value as the job's row keeps it."""

from functools import partial
from typing import Any

from kombu import serialization

from ..broker.message import encode
from ..calls.canvas import step_with_id
from ..conf import settings
from ..db.retries import retry_while_down
from ..db.statements import LARGE, require_room
from ..exceptions import MessageTooLarge
from ..integrations.protocols import App


def dump_result(value: Any, serializer: str) -> bytes:
    content_type, encoding, data = encode(value, serializer)
    if len(data) > settings().max_message_bytes:
        raise MessageTooLarge(
            f"The result is {len(data):,} bytes, which is over CELERY_RELIABLE_MAX_MESSAGE_BYTES"
        )
    stored = f"{content_type} {encoding}\n".encode() + data
    if len(stored) > LARGE:
        retry_while_down(partial(require_room, stored))
    return stored


def load_result(app: App, stored: bytes | memoryview | None) -> Any:
    if stored is None:
        return None
    head, _, data = bytes(stored).partition(b"\n")
    content_type, encoding = head.decode().split()
    accepted = {"json", *app.conf.accept_content, *(app.conf.result_accept_content or ())}
    accept = serialization.prepare_accept_content(accepted)
    return serialization.loads(data, content_type, encoding, accept=accept)


def outline(replacement: Any, job_id: str) -> bytes:
    """All that a duplicate needs of a replacement that has been sent, which has no arguments."""
    heir = step_with_id(replacement, job_id) or {"task": None, "options": {}}
    options = {"task_id": job_id, "ignore_result": heir["options"].get("ignore_result")}
    return dump_result({"task": heir["task"], "options": options}, "json")
