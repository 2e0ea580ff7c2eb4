"""The `breaker` option."""

from dataclasses import dataclass

from .durations import Duration, to_seconds
from .keys import Key


@dataclass(frozen=True, init=False)
class Breaker:
    """Holds back the jobs of one key after `failures` retryable failures in a row.

    Args:
        key: Names the service. All tasks, tenants and workers share it.
        failures: How many failures in a row open the breaker.
        cool_off: How long it stays open before one job is let through to probe.
        max_wait: A job that is held for longer gives up, with the reason `breaker_open`. So `0`
            skips jobs while the service is down.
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
