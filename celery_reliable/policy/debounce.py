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

    Args:
        key: Names what the calls are about. It belongs to its task and its tenant.
        wait: The job runs when there has been no call for this long. It must be longer than 0.
        max_wait: The job runs this long after the first call at the latest. It is at least `wait`.
            Without it, calls that never stop put the job off for ever.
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
