"""The limit on how deeply a call's arguments are nested."""

from itertools import chain
from typing import Any

#: Well within what Python's own recursion allows for pickling, copying and comparing.
MAX_DEPTH = 200
_CONTAINERS = (list, tuple, dict, set, frozenset)


def require_shallow(task: str, args: Any, kwargs: Any) -> None:
    level = [each for each in (args, kwargs) if isinstance(each, _CONTAINERS)]
    seen: set[int] = set()
    for _ in range(MAX_DEPTH + 1):
        seen.update(map(id, level))  # pickle allows a cycle
        items = [*chain.from_iterable(it.values() if isinstance(it, dict) else it for it in level)]
        # By their types first, as the last level has most of the items, and no containers.
        if not (kinds := {kind for kind in set(map(type, items)) if issubclass(kind, _CONTAINERS)}):
            return
        inner = {id(one): one for one in items if type(one) in kinds}
        if not (level := [one for key, one in inner.items() if key not in seen]):
            return
    raise ValueError(
        f"An argument of {task} is nested more than {MAX_DEPTH} deep. "
        "Pass it as text, or pass a reference to it."
    )
