"""Durations: seconds as a number, a ``timedelta``, or text such as ``"1h30m"``."""

import math
import re
from datetime import timedelta

from .quoting import quoted

Duration = float | timedelta | str

MAX_SECONDS = 100 * 365 * 86400

_UNITS = {
    name: size
    for size, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*")
#: As Python and Django write a ``timedelta``.
_CLOCK = re.compile(r"(?:(\d+)\s+(?:days?,?\s+)?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")


def to_seconds(value: object) -> float:
    """Return a duration in seconds, or raise ``ValueError`` with the cause."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _parse(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        raise ValueError(
            f"{quoted(value)} is not a duration: use seconds, a timedelta or text like '5m'"
        )
    if seconds < 0:
        raise ValueError(f"{quoted(value)} is negative")
    if seconds > MAX_SECONDS or math.isnan(seconds):
        raise ValueError(f"{quoted(value)} is not a duration of at most 100 years")
    return float(seconds)


def to_long_seconds(value: object) -> float:
    """`to_seconds`, where months are plausible and minutes in their place would do harm."""
    if isinstance(value, str) and re.match(rf"\s*(?i:every\s+)?{_NUMBER}\s*M(?![A-Za-z])", value):
        raise ValueError(
            f"{quoted(value)} may mean minutes or months: write m for minutes, or use days"
        )
    return to_seconds(value)


def _parse(original: str) -> float:
    text = " ".join(original.lower().split())
    text = re.sub(r"^every (?=([a-z]?))", lambda m: "1" * len(m[1]), text)
    if text.startswith("-"):
        raise ValueError(f"{quoted(original)} is negative")
    if len(text) > 100:
        raise ValueError("a duration is at most 100 characters long")
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return days * 86400 + hours * 3600 + minutes * 60 + seconds
    if short := re.fullmatch(r"(\d+):(\d\d)", text):
        large, small = map(int, short.groups())
        raise ValueError(
            f"{quoted(original)} may mean {large}h{small}m or {large}m{small}s: write one"
        )
    text = text.replace(" and ", " ")
    if not text or _PART.sub("", text):
        raise ValueError(
            f"{quoted(original)} is not a duration: write it like '500ms', '5m' or '1h30m'"
        )
    total = 0.0
    for number, unit in _PART.findall(text):
        if unit not in _UNITS:
            raise ValueError(
                f"{quoted(original)} has the unknown unit {unit!r}: use ms, s, m, h, d or w"
            )
        total += float(number) * _UNITS[unit]
    return total


def format_duration(seconds: float, *, parts: int = 5) -> str:
    """Write seconds as text that `to_seconds` reads, cut to the largest `parts` units."""
    rest = round(seconds * 1000)
    found: list[str] = []
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)):
        count, rest = divmod(rest, size)
        if count or found:
            found.append(f"{count}{unit}" if count else "")
    return "".join(found[:parts]) or "0s"
