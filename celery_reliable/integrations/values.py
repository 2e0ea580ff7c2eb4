"""Reading what kombu's serializers have written into the ledger."""

from typing import Any

from kombu import compression, serialization

from .protocols import App


def load_value(app: App, stored: bytes | memoryview | None) -> Any:
    """A line with its content type and encoding, and then its bytes."""
    if stored is None:
        return None
    head, _, data = bytes(stored).partition(b"\n")
    try:
        content_type, encoding = head.decode().split()
    except ValueError:
        raise ValueError("the stored value is unreadable: it names no content type") from None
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
        try:
            body = compression.decompress(body, method)
        except Exception as error:  # each method has errors of its own
            why = f"cannot be decompressed as {method!r:.80}"
            raise ValueError(f"the job's stored arguments {why}") from error
    accept = serialization.prepare_accept_content(accept)
    payload = serialization.loads(
        body, envelope["content_type"], envelope["content_encoding"], accept=accept
    )
    match payload:
        case [args, kwargs, canvas] if isinstance(canvas or {}, dict):
            return args, kwargs, canvas or {}
    raise ValueError("the job's stored arguments are not in the form of a Celery call")
