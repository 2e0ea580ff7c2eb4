"""Reading what kombu's serializers have written into the ledger."""

from typing import Any

from kombu import compression, serialization

from .protocols import App


def load_value(app: App, stored: bytes | memoryview | None) -> Any:
    """A line with its content type and encoding, and then its bytes."""
    if stored is None:
        return None
    head, _, data = bytes(stored).partition(b"\n")
    content_type, encoding = head.decode().split()
    accept = {"application/json"}
    if content_type not in accept:  # Celery is slow to look a setting up
        accepted = {*app.conf.accept_content, *(app.conf.result_accept_content or ())}
        accept = serialization.prepare_accept_content(accepted)
    return serialization.loads(data, content_type, encoding, accept=accept)


def load_payload(
    envelope: dict[str, Any], body: bytes, accept: Any
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """A message's arguments, keyword arguments and canvas, if its content type is in `accept`."""
    if method := envelope["headers"].get("compression"):
        body = compression.decompress(body, method)
    accept = serialization.prepare_accept_content(accept)
    args, kwargs, canvas = serialization.loads(
        body, envelope["content_type"], envelope["content_encoding"], accept=accept
    )
    return args, kwargs, canvas or {}
