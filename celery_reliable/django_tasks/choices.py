"""What a call chose with ``using()``, which travels in a header of its message."""

import dataclasses
from contextlib import suppress
from datetime import datetime
from typing import Any

HEADER = "reliable_django"


def dump(chosen: Any) -> dict[str, Any]:
    fields = {"backend": chosen.backend, "queue_name": chosen.queue_name}
    run_after = chosen.run_after and chosen.run_after.isoformat()
    return fields | {"priority": int(chosen.priority), "run_after": run_after}


def load(declared: Any, header: Any, aliases: list[str]) -> Any:
    """The task as its caller had it. A backend that is no longer one of `aliases` is left out."""
    given = header if isinstance(header, dict) else {}
    kinds = {"queue_name": str, "priority": int}
    fields = {name: given[name] for name in kinds if isinstance(given.get(name), kinds[name])}
    fields["run_after"] = None  # `declared` may be a copy that another call has made
    with suppress(LookupError, TypeError, ValueError):
        fields["run_after"] = datetime.fromisoformat(given["run_after"])
    backends = (given.get("backend"), declared.backend, *aliases)
    fields["backend"] = next((each for each in backends if each in aliases), declared.backend)
    # Not with using(), which would refuse a queue that the settings have dropped since.
    chosen = object.__new__(type(declared))
    for field in dataclasses.fields(declared):
        object.__setattr__(
            chosen, field.name, fields.get(field.name, getattr(declared, field.name))
        )
    return chosen
