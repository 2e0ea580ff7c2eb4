"""Which group a call is in."""

from contextlib import suppress
from typing import Any


def group_of(headers: dict[str, Any], canvas: Any) -> Any:
    """Of a chain in a group, Celery marks only the last step, which a message lists first."""
    with suppress(LookupError, TypeError):  # it has no chain
        return headers.get("group") or canvas["chain"][0]["options"]["group_id"]
    return None
