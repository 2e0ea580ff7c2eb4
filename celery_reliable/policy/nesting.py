"""The limit on how deeply a call's arguments are nested."""

from typing import Any

#: Well within what Python's own recursion allows for pickling, copying and comparing.
MAX_DEPTH = 200
_CONTAINERS = (list, tuple, dict, set, frozenset)


def require_shallow(task: str, args: Any, kwargs: Any) -> None:
    level = [each for each in (args, kwargs) if isinstance(each, _CONTAINERS)]
    seen: set[int] = set()
    for _ in range(MAX_DEPTH + 1):
        seen.update(map(id, level))  # pickle allows a cycle
        items = (each.values() if isinstance(each, dict) else each for each in level)
        inner = {id(one): one for some in items for one in some if isinstance(one, _CONTAINERS)}
        if not (level := [one for key, one in inner.items() if key not in seen]):
            return
    raise ValueError(
        f"An argument of {task} is nested more than {MAX_DEPTH} deep. "
        "Pass it as text, or pass a reference to it."
    )
