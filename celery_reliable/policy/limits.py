"""The `limits` option."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .durations import format_duration, to_long_seconds
from .keys import Key
from .quoting import quoted

#: Each place is a row, which a limit that is nearly full has to count.
MOST = 1_000_000
SHORTEST_PERIOD, LONGEST_PERIOD = 0.01, 366 * 86400

_RATE = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d+)\s*(?:/|per\b|every\b|an?\b)\s*(\S.*)", re.I | re.A)


class Quota(NamedTuple):
    """So many starts in any `period` of seconds, or with no period so many bodies at once."""

    size: int
    period: float = 0

    def __str__(self) -> str:
        if not self.period:
            return f"{self.size:,} at once"
        return f"{self.size:,}/{re.sub(r'^1(?=[a-z]+$)', '', format_duration(self.period))}"


@dataclass(frozen=True)
class Concurrency:
    """At most `n` bodies of one key run at once, across all tasks and workers.

    A job that backs off, snoozes, sleeps or waits frees its place.

    Args:
        key: Names what is limited. Text without fields is one key for all calls.
        n: From 1 to 1,000,000. It may be a callable of the task's arguments, which runs in the
            caller and returns `None` for no limit.
    """

    key: Key
    n: int | Callable[..., int | None]


@dataclass(frozen=True)
class Rate:
    """No window of the rate's period holds more starts of one key than it allows.

    Retries count as starts. An idle key may use a whole period's starts at once, so to space them
    out write `"1/100ms"` in place of `"10/s"`.

    Args:
        key: Names what is limited. Text without fields is one key for all calls.
        rate: Text such as `"10/s"` or `"100/15m"`: from 1 to 1,000,000 starts, in a unit or a
            duration from 10 ms to a year. It may be a callable, as for `Concurrency`.
    """

    key: Key
    rate: str | Callable[..., str | None]


def parse_concurrency(value: object) -> Quota:
    """Raises ``ValueError`` with the cause. Digits are taken, as settings often are text."""
    digits = isinstance(value, str) and re.fullmatch(r"[0-9]{1,20}", value.strip())
    count = int(digits[0]) if digits else value
    if not isinstance(count, int) or isinstance(count, bool):
        raise ValueError(f"a Concurrency is a whole number, not {quoted(value)}")
    return Quota(_checked(count))


def parse_rate(value: object) -> Quota:
    """Raises ``ValueError`` with the cause."""
    text = " ".join(value.split()) if isinstance(value, str) else ""
    if len(text) > 100 or not (m := _RATE.fullmatch(text)):
        raise ValueError(
            f"{quoted(value)} is not a rate: write a whole number and a period, "
            "like '10/s' or '100/15m'"
        )
    size, period = _checked(int(re.sub("[,_]", "", m[1]))), m[2]
    try:
        seconds = to_long_seconds(f"1{period}" if period.isalpha() else period)
    except ValueError as error:
        raise ValueError(f"the period of {quoted(value)}: {error}") from None
    if not SHORTEST_PERIOD <= seconds <= LONGEST_PERIOD:
        raise ValueError(f"the period of {quoted(value)} is not from 10 ms to a year")
    return Quota(size, round(seconds, 3))


def _checked(size: int) -> int:
    if not 1 <= size <= MOST:
        hint = ". To stop a task, pause it" if size == 0 else ""
        raise ValueError(f"a limit is from 1 to {MOST:,}, not {quoted(size)}{hint}")
    return size
