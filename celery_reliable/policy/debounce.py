"""The `debounce` option."""

from dataclasses import dataclass
from typing import NamedTuple

from .durations import Duration, to_seconds
from .keys import Key


class DebounceRules(NamedTuple):
    wait: float
    max_wait: float | None


@dataclass(frozen=True)
class Debounce:
    """Calls with one key merge into the job that has not started, which takes their arguments.

    It runs `wait` after the last call, or `max_wait` after the first if that is sooner.
    """

    key: Key
    wait: Duration
    max_wait: Duration | None = None

    def rules(self) -> DebounceRules:
        """Raises ``ValueError`` with the cause."""
        wait = to_seconds(self.wait)
        max_wait = None if self.max_wait is None else to_seconds(self.max_wait)
        if not wait:
            raise ValueError("its wait must be longer than 0")
        if max_wait is not None and max_wait < wait:
            raise ValueError(f"its max_wait {self.max_wait!r} is less than its wait {self.wait!r}")
        return DebounceRules(wait, max_wait)
