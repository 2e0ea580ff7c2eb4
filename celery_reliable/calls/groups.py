"""Which groups a call is in."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def groups_of(headers: dict[str, Any], canvas: Any) -> list[Any]:
    """Outermost first, as far as its message tells."""
    found = [headers.get("group")]
    with suppress(LookupError, TypeError, AttributeError):  # another service may send anything
        found.extend(_marked_ahead(canvas))
    return list(dict.fromkeys(group for group in found if isinstance(group, str)))[::-1]


def _marked_ahead(options: Any) -> Iterator[Any]:
    """Of a chain or a chord in a group, Celery marks only the last step."""
    while last := options["chain"][0] if options.get("chain") else options.get("chord"):
        while last.get("subtask_type") == "chain":
            last = last["kwargs"]["tasks"][-1]
        if last.get("subtask_type"):  # a later group, with an id of its own
            return
        options = last["options"]
        yield options.get("group_id")
