"""The frame of a job's stored message.

Its contents are a line of JSON, and the body exactly as it is published. In format 1 they follow
the line ``1 <CRC-32 of them, in hex>``. In format 2 they follow the line ``2``, as a zlib stream.
"""

import json
import zlib
from contextlib import suppress

NEWEST_FORMAT = 2
NO_ARGUMENTS = b"[[], {}, {}]"

#: What people are shown of an ended job, and what tells a later call from this one.
_LASTING_HEADERS = (
    *("lang", "task", "id", "root_id", "parent_id", "group", "group_index", "retries"),
    *("argsrepr", "kwargsrepr", "replaced_task_nesting"),
)
#: Format 2 is for contents of up to so many bytes, which PostgreSQL would not compress.
_SMALL = 2000
_HEAD = len(b"1 00000000\n")
#: Part of format 2, so it never changes: what nearly every message has.
_DICTIONARY = (
    b'"reliable_scheduled_for":"20:00:00+00:00","celery_beat_task":true,"periodic_task_name":"'
    b'{"task": ".tasks.", "args": [], "kwargs": {}, "options": {"task_id": "", "reply_to": ""}, '
    b'"subtask_type": null, "immutable": false}'
    b'{"content_type":"application/json","content_encoding":"utf-8","headers":{"lang":"py",'
    b'"task":"","id":"","shadow":null,"eta":null,"expires":null,"group":null,"group_index":null,'
    b'"retries":0,"timelimit":[null,null],"root_id":"","parent_id":null,"argsrepr":"(,)",'
    b'"kwargsrepr":"{}","origin":"gen","ignore_result":false,"replaced_task_nesting":0,'
    b'"stamped_headers":null,"stamps":{}},"properties":{"delivery_mode":2,"correlation_id":"",'
    b'"reply_to":""},"exchange":"","routing_key":"celery","declare":["celery"]}\n'
    b'[[], {}, {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
)
_DAMAGE = (ValueError, LookupError, TypeError, RecursionError)


class NewerFormat(Exception):
    """A later release wrote this, so a later release must read it."""


def pack(envelope: bytes, body: bytes) -> bytes:
    """In format 1, whatever its size."""
    rest = envelope + b"\n" + body
    return b"1 %08x\n" % zlib.crc32(rest) + rest


def compact(packed: bytes) -> bytes:
    """What `pack` gave, in format 2 if it is small. One that is in format 2 stays as it is."""
    if len(packed) > _HEAD + _SMALL or not packed.startswith(b"1 "):
        return packed
    packer = zlib.compressobj(3, wbits=11, memLevel=4, zdict=_DICTIONARY)  # quick to set up
    return b"2\n" + packer.compress(packed[_HEAD:]) + packer.flush()


def unpack(stored: bytes | memoryview) -> tuple[bytes, bytes]:
    """The line of JSON and the body. Raises `NewerFormat`, or ``ValueError`` if it is damaged."""
    head, _, rest = bytes(stored).partition(b"\n")
    version, _, checksum = head.partition(b" ")
    if not (version.isdigit() and len(version) < 10):
        raise ValueError("it does not start with the number of its format")
    if rest and int(version) > NEWEST_FORMAT:
        raise NewerFormat(f"its message has format {int(version)}, which needs an upgrade")
    if head == b"2":
        rest = _expanded(rest)
    elif checksum != b"%08x" % zlib.crc32(rest):
        raise ValueError("wrong checksum")
    envelope, _, body = rest.partition(b"\n")
    return envelope, body


def _expanded(stream: bytes) -> bytes:
    unpacker = zlib.decompressobj(zdict=_DICTIONARY)
    with suppress(zlib.error):
        contents = unpacker.decompress(stream, _SMALL + 1)
        if unpacker.eof and not unpacker.unused_data:  # which it reaches only past its checksum
            return contents
    raise ValueError("wrong checksum")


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
    return compact(pack(json.dumps(envelope, separators=(",", ":")).encode(), NO_ARGUMENTS))


def headers_in(start: bytes | memoryview) -> dict[str, object]:
    """From the start of a stored message, unchecked. Empty if they do not end within it."""
    with suppress(*_DAMAGE):
        head, _, rest = bytes(start).partition(b"\n")
        envelope, _ = (_expanded(rest) if head == b"2" else rest).split(b"\n", 1)
        if int(head.partition(b" ")[0]) <= NEWEST_FORMAT:
            return dict(json.loads(envelope)["headers"])
    return {}
