"""What people type in place of a cron expression, and how to write it here."""

import re
from collections.abc import Collection
from contextlib import suppress

from .durations import format_duration, to_seconds
from .text import printable

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")


def other_notation(text: str, aliases: Collection[str]) -> str | None:
    """Why `text`, in lower case, is refused. None if it is in no other notation that we know."""
    if f"@{text}" in aliases:
        return f"write it as '@{text}'"
    if clock := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", text):
        return f"for every day at {text}, write '{int(clock[2])} {int(clock[1])} * * *'"
    if not text.isdecimal():
        with suppress(ValueError):
            interval = format_duration(to_seconds(re.sub(r"^rate ?\((.*)\)$", r"\1", text)))
            return f"that is an interval: leave cron empty, and give every as '{interval}'"
    if text.startswith("every "):
        return "write an expression such as '0 9 * * mon', or give an interval such as 5m as every"
    parts = re.sub(r"^cron ?\((.*)\)$", r"\1", text).split()
    # AWS needs a "?" in one of its day fields. Here those would be the hour and the month.
    if len(parts) == 6 and "?" in (parts[2], parts[4]) and "?" not in (parts[3], parts[5]):
        return f"that is AWS's dialect, whose sixth field is the year: {_ours(parts)}"
    if len(parts) == 7 and "?" in (parts[3], parts[5]):
        return f"that is Quartz's dialect, whose seventh field is the year: {_ours(parts)}"
    return None


def _ours(parts: list[str]) -> str:
    *rest, weekday, year = (part.replace("?", "*") for part in parts)
    if re.search(r"w|l-", rest[-2]):
        return f"its day of month, {printable(rest[-2][:20].upper())}, has no spelling here"
    weekday = "7" if weekday == "l" else weekday
    # Both dialects count the days of the week from Sunday as 1.
    weekday = re.sub(r"(?<![#/\d])[1-7](?!\d)", lambda day: _DAYS[int(day[0]) - 1], weekday)
    years = "" if year == "*" else ", and give the years as starts_at and ends_at"
    return f"write {' '.join([*rest, weekday])!r}{years}"
