"""The transactions that a body has open."""

from collections.abc import Sequence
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


class Commit:
    """Tells whether what has been done so far in a connection's transaction was rolled back."""

    has_come = False

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        wrapper.on_commit(self)

    def __call__(self) -> None:
        self.has_come = True

    @property
    def is_undone(self) -> bool:
        hooks = reversed(self.wrapper.run_on_commit)
        return not (self.has_come or any(hook[1] is self for hook in hooks))
