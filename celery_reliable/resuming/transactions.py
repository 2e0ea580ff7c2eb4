"""The transactions that a body has open."""

from collections.abc import Callable, Sequence
from typing import Any

from django.db import connections

#: By alias: how many atomic blocks a test or an eager caller has open around the body.
Depths = dict[str, int]


def depths_now() -> Depths:
    return {each.alias: len(each.atomic_blocks) for each in connections.all(initialized_only=True)}


def open_among(wrappers: Sequence[Any], around: Depths) -> list[Any]:
    return [each for each in wrappers if len(each.atomic_blocks) > around.get(each.alias, 0)]


def commits_by_hand(wrapper: Any) -> bool:
    """As with ``AUTOCOMMIT`` off."""
    return not (wrapper.autocommit or wrapper.in_atomic_block or wrapper.connection is None)


def on_commit_first(wrapper: Any, hook: Callable[[], object], around: Depths) -> bool:
    """Django drops the hooks behind one that raises. Not in a test, which counts on their order."""
    wrapper.on_commit(hook)
    if is_first := not around.get(wrapper.alias):
        wrapper.run_on_commit.insert(0, wrapper.run_on_commit.pop())
    return is_first


class Commit:
    """Tells whether what has been done so far in a connection's transaction was rolled back."""

    has_come = False

    def __init__(self, wrapper: Any, around: Depths) -> None:
        self.wrapper, self.is_first = wrapper, on_commit_first(wrapper, self, around)

    def __call__(self) -> None:
        self.has_come = True

    @property
    def is_undone(self) -> bool:
        hooks = (iter if self.is_first else reversed)(self.wrapper.run_on_commit)
        return not (self.has_come or any(hook[1] is self for hook in hooks))
