"""The frame of a job's stored message.

Format 1 is the line ``1 <CRC-32 of the rest, in hex>``, a line of JSON, and the body exactly as
it is published.
"""

import json
import zlib
from contextlib import suppress

FORMAT = 1
NO_ARGUMENTS = b"[[], {}, {}]"

#: What people are shown of an ended job, and what tells a later call from this one.
_LASTING_HEADERS = (
    *("lang", "task", "id", "root_id", "parent_id", "group", "group_index", "retries"),
    *("argsrepr", "kwargsrepr", "replaced_task_nesting"),
)
_DAMAGE = (ValueError, LookupError, TypeError, RecursionError)


class NewerFormat(Exception):
    """A later release wrote this, so a later release must read it."""


def pack(envelope: bytes, body: bytes) -> bytes:
    rest = envelope + b"\n" + body
    return b"%d %08x\n" % (FORMAT, zlib.crc32(rest)) + rest


def unpack(stored: bytes | memoryview) -> tuple[bytes, bytes]:
    """The line of JSON and the body. Raises `NewerFormat`, or ``ValueError`` if it is damaged."""
    head, _, rest = bytes(stored).partition(b"\n")
    version, _, checksum = head.partition(b" ")
    if not (version.isdigit() and len(version) < 10):
        raise ValueError("it does not start with the number of its format")
    if rest and int(version) > FORMAT:
        raise NewerFormat(f"its message has format {int(version)}, which needs an upgrade")
    if checksum != b"%08x" % zlib.crc32(rest):
        raise ValueError("wrong checksum")
    envelope, _, body = rest.partition(b"\n")
    return envelope, body


def emptied(stored: bytes | memoryview) -> bytes:
    """The message without its arguments, its canvas and the caller's headers.

    The body is dropped unread, so this needs neither its serializer nor its task.
    """
    try:
        envelope = json.loads(unpack(stored)[0])
        headers = {name: v for name, v in envelope["headers"].items() if name in _LASTING_HEADERS}
    except (NewerFormat, AttributeError, *_DAMAGE):
        return b""
    envelope.update(
        headers=headers, properties={}, content_type="application/json", content_encoding="utf-8"
    )
    return pack(json.dumps(envelope, separators=(",", ":")).encode(), NO_ARGUMENTS)


def headers_in(start: bytes | memoryview) -> dict[str, object]:
    """From the start of a stored message, unchecked. Empty if they do not end within it."""
    with suppress(*_DAMAGE):
        version, envelope, _ = bytes(start).split(b"\n", 2)
        if int(version.partition(b" ")[0]) <= FORMAT:
            return dict(json.loads(envelope)["headers"])
    return {}
