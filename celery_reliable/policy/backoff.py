"""How long a job waits between attempts, and how many it gets."""

import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .durations import MAX_SECONDS, Duration, to_seconds
from .quoting import quoted

MAX_ATTEMPTS = 10_000


@dataclass(frozen=True, init=False)
class Backoff:
    """The waits between attempts: five waits make six attempts, and none make one.

    Args:
        waits: A list of durations, such as `["1m", "5m"]`.
        jitter: Each wait is lengthened by a random share of itself, of at most this much, so that
            jobs which failed together do not return together. From 0 to 1.
    """

    waits: tuple[float, ...]
    jitter: float

    def __init__(self, waits: Iterable[Duration], *, jitter: float = 0.1) -> None:
        if isinstance(waits, str | bytes | set | dict) or not isinstance(waits, Iterable):
            raise ValueError(f"expected a list of waits such as ['1m', '5m'], not {quoted(waits)}")
        if not isinstance(jitter, int | float) or jitter is True or not 0 <= jitter <= 1:
            raise ValueError(f"jitter is a share of the wait from 0 to 1, not {quoted(jitter)}")
        seconds = []
        for wait in waits:
            seconds.append(to_seconds(wait))
            if len(seconds) >= MAX_ATTEMPTS:
                raise ValueError(f"a job has at most {MAX_ATTEMPTS} attempts")
        object.__setattr__(self, "waits", tuple(seconds))
        object.__setattr__(self, "jitter", float(jitter))

    @classmethod
    def exponential(
        cls,
        *,
        initial: Duration = 1,
        factor: float = 2,
        cap: Duration | None = None,
        attempts: int = 6,
        jitter: float = 0.1,
    ) -> "Backoff":
        """Waits that start at `initial` and grow by `factor` up to `cap`.

        Args:
            initial: The first wait.
            factor: Each wait is this many times the one before. At least 1.
            cap: The longest wait, before jitter.
            attempts: How many attempts there are, including the first. At most 10,000.
            jitter: As for `Backoff`.
        """
        if type(attempts) is not int or not 1 <= attempts <= MAX_ATTEMPTS:
            raise ValueError(
                f"attempts is a whole number from 1 to {MAX_ATTEMPTS}: {quoted(attempts)}"
            )
        if not isinstance(factor, int | float) or not factor >= 1:
            raise ValueError(f"factor is a number of at least 1, not {quoted(factor)}")
        limit = MAX_SECONDS if cap is None else to_seconds(cap)
        factor = min(factor, sys.float_info.max)  # 0 times infinity is no number
        waits = [min(to_seconds(initial), limit)]
        while len(waits) < attempts:
            waits.append(min(waits[-1] * factor, limit))
        return cls(waits[:-1], jitter=jitter)

    @property
    def attempts(self) -> int:
        return len(self.waits) + 1

    def wait_after(self, attempt: int, draw: Callable[[], float] = random.random) -> float:
        """The wait after attempt number `attempt`. Past the end, the last wait repeats."""
        if not self.waits:
            return 0.0
        return self.waits[min(attempt, len(self.waits)) - 1] * (1 + self.jitter * draw())


DEFAULT_BACKOFF = Backoff(["1m", "5m", "30m", "2h", "6h"])


def growing(tries: int, *, first: float, cap: float) -> float:
    """A wait that doubles with each try, for the package's own retries."""
    return min(first * 2.0 ** min(max(tries - 1, 0), 40), cap)
