"""Receiving a built call instead of storing it."""

from typing import Any, Self


class Collector(list[Any]):
    """Given as ``producer``, it receives the built call, and nothing is stored."""

    #: Off for a retry of the same call, whose job has its keys already.
    with_keys = True
    #: An override of ``apply_async`` may put the call off until nobody would read it here.
    is_open = True
    #: The call that was put off has been collected some other way, so it must not be stored too.
    made_up_for = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_open = False
