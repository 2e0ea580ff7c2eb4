"""kombu's messages, and its virtual transports other than Redis."""

from typing import Any


def set_payload(message: Any, payload: Any) -> None:
    """Have a received message count as decoded, whatever ``accept_content`` allows."""
    message._decoded_cache = payload


def queue_size(channel: Any, queue: str) -> int:
    return int(channel._size(queue))
