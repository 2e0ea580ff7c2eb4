"""The `breaker` option."""

from dataclasses import dataclass

from .durations import Duration, to_seconds
from .keys import Key


@dataclass(frozen=True, init=False)
class Breaker:
    """Holds back the jobs of one key after `failures` retryable failures in a row.

    After `cool_off` one job probes. A job that is held for longer than `max_wait` gives up.
    """

    key: Key
    failures: int
    cool_off: float
    max_wait: float

    def __init__(
        self, key: Key, failures: int = 5, cool_off: Duration = "5m", max_wait: Duration = "3d"
    ) -> None:
        if type(failures) is not int or failures < 1:
            raise ValueError(f"a Breaker's failures is a whole number from 1, not {failures!r}")
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "failures", failures)
        for name, value in (("cool_off", cool_off), ("max_wait", max_wait)):
            try:
                object.__setattr__(self, name, to_seconds(value))
            except ValueError as error:
                raise ValueError(f"a Breaker's {name}: {error}") from None
