"""The transactions that a body has open."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from django.db import connections

#: By connection: how many atomic blocks a test or an eager caller has open around the body.
Depths = dict[object, int]


def depths_now() -> Depths:
    return {each: len(each.atomic_blocks) for each in connections.all(initialized_only=True)}


def open_among(wrappers: Sequence[Any], around: Depths) -> list[Any]:
    return [each for each in wrappers if len(each.atomic_blocks) > around.get(each, 0)]


def commits_by_hand(wrapper: Any) -> bool:
    """As with ``AUTOCOMMIT`` off."""
    return not (wrapper.autocommit or wrapper.in_atomic_block or wrapper.connection is None)


def on_commit_first(wrapper: Any, hook: Callable[[], object], around: Depths) -> None:
    """Django drops the hooks behind one that raises. Not in a test, which counts on their order."""
    wrapper.on_commit(hook)
    if not around.get(wrapper):
        wrapper.run_on_commit.insert(0, wrapper.run_on_commit.pop())


class Commit:
    """Tells whether what has been done so far in a connection's transaction was rolled back.

    Django then lets go of the hook. Its list of hooks would not tell: that is empty while they run.
    """

    has_come = False

    def __init__(self, wrapper: Any, around: Depths) -> None:
        def hook() -> None:
            self.has_come = True

        on_commit_first(wrapper, hook, around)
        self.wrapper, self.hook = wrapper, weakref.ref(hook)

    @property
    def is_undone(self) -> bool:
        return self.hook() is None and not self.has_come
