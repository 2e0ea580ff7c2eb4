"""Which chords the ledger counts, and how their members can tell."""

from collections.abc import Iterator
from typing import Any

from ..integrations.protocols import App
from .canvas import signatures, step_ids, steps, task_names
from .kinds import is_reliable

#: The option of a callback that names its chord, if the ledger counts that.
COUNTED = "reliable_chord"
#: Our own step, which gives the results of a group the id of the job that the group replaced.
ACCUMULATE = "celery.reliable_accumulate"


def all_reliable(app: App, canvas: Any) -> bool:
    """It reads a generator only as far as its first plain task."""
    known = (is_reliable(app.tasks.get(name)) for name in task_names(canvas))
    return next(known, False) and all(known)


def headers_are_reliable(chain: Any) -> bool:
    """Whether each chord that Celery would make of this chain is one that the ledger counts."""
    headers = [
        part["kwargs"]["header"] if part.get("subtask_type") == "chord" else part
        for part in signatures(chain, ahead=False)
        if part.get("subtask_type") in ("chord", "group")
    ]
    last = (chain["kwargs"]["tasks"] or [None])[-1]  # a group there is no chord
    members = list(steps([header for header in headers if header is not last]))
    return not members or all_reliable(chain.app, members)


def counted_in(callback: Any) -> str | None:
    """The id of the chord of this callback, if the ledger counts it."""
    group_id: str | None = (callback.get("options") or {}).get(COUNTED) if callback else None
    return group_id


def members_among(canvas: Any) -> Iterator[tuple[Any, list[str]]]:
    """The counted chords that wait for steps of this canvas: each one's callback, and those ids."""
    for part in signatures(canvas, ahead=False):
        if counted_in(callback := part["options"].get("chord")):
            yield callback, [task_id for task_id in step_ids(part) if task_id]


def waiting_for(member_id: str, callback: Any, chain: Any) -> list[tuple[Any, list[str]]]:
    """As `members_among`, for a step that has this callback and this rest of a chain."""
    own = [(callback, [member_id])] if counted_in(callback) else []
    return [*members_among(chain), *own]


def outer_members(callback: Any) -> list[tuple[Any, list[str]]]:
    """As `members_among`, for a chord's callback and what follows that."""
    return list(members_among([callback, callback["options"].get("chain")]))


def outer_chords(callback: Any) -> set[str]:
    """The ids of the chords that wait for this callback, if only through others."""
    found: set[str] = set()
    for outer, _ in outer_members(callback):
        found |= {counted_in(outer) or "", *outer_chords(outer)}
    return found


def first_steps(app: App, signature: Any) -> int | None:
    """How many jobs applying this makes at once. None if it also needs a broker or a backend."""
    kind, fields = signature.get("subtask_type"), signature["kwargs"]
    if kind not in ("chain", "group", "chord"):
        return 1 if all_reliable(app, signature) else None
    parts = fields["header"] if kind == "chord" else fields["tasks"]
    parts = [parts] if isinstance(parts, dict) else list(parts)[: 1 if kind == "chain" else None]
    counts = [first_steps(app, part) for part in parts]
    # A group at the front of a chain becomes a chord.
    if None in counts or (kind != "group" and not all_reliable(app, parts)):
        return None
    return sum(filter(None, counts)) or None
