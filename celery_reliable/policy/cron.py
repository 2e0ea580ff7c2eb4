"""Cron expressions with Debian's meaning.

croniter only ever sees plain lists of numbers and naive wall-clock times, because its own
handling of ranges such as ``5-5``, of the two day fields and of daylight saving is not cron's.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache

from croniter import CroniterBadDateError, croniter

from .cron_dialects import other_notation
from .quoting import quoted

MONTHS = (
    "January February March April May June July August September October November December"
).split()
WEEKDAYS = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
MAX_LENGTH = 1000

_SECOND = timedelta(seconds=1)
_WEEKDAY = r"\d+|(?:sun|mon|tue|wed|thu|fri|sat)\w*"
_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_RANGES = {
    "second": (0, 59),
    "minute": (0, 59),
    "hour": (0, 23),
    "day of month": (1, 31),
    "month": (1, 12),
    "day of week": (0, 7),
}


@dataclass(frozen=True)
class Field:
    values: tuple[int, ...]
    #: In croniter's spelling: "l" (last day), "l5" (last Friday), "5#2" (second Friday).
    special: tuple[str, ...]
    #: Written with a leading "*", which decides cron's day and daylight-saving rules.
    starred: bool
    full: bool

    def alternatives(self) -> list[str]:
        plain = "*" if self.full else ",".join(map(str, self.values))
        return [text for text in (plain, *self.special) if text]


@dataclass(frozen=True)
class Cron:
    second: Field
    minute: Field
    hour: Field
    day: Field
    month: Field
    weekday: Field
    #: Both day fields must match, and not only one of them.
    both_days: bool

    def after(self, moment: datetime, zone: tzinfo) -> datetime | None:
        """The first fire later than `moment`, in UTC."""
        return _after(self, moment.astimezone(UTC).replace(microsecond=0), zone)

    @property
    def follows_clock(self) -> bool:
        """Whether it goes by the clock when that changes, and is not a fixed time of day."""
        return self.minute.starred or self.hour.starred

    def fires_at(self, wall: datetime, zone: tzinfo) -> list[datetime]:
        """When a matching wall-clock time fires: never, once or twice."""
        first, second = readings(wall, zone)
        if first <= second:
            return [first, second] if self.follows_clock else [first]
        return [] if self.follows_clock else [_change(second, first, zone)]


@lru_cache(maxsize=1024)
def parse_cron(expression: str, both_days: bool = False) -> Cron:
    """Read an expression. Raises ``ValueError`` naming the field at fault."""
    parts = split_cron(expression)
    second, minute, hour, day, month, weekday = map(_field, _RANGES, parts)
    both = both_days or day.starred or weekday.starred
    cron = Cron(second, minute, hour, day, month, weekday, both)
    if not _patterns(cron):
        raise ValueError("day of month: no such day falls in the given months, so it never fires")
    return cron


def split_cron(expression: str) -> list[str]:
    """The six fields, with seconds first."""
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"a cron expression is at most {MAX_LENGTH} characters long")
    text = re.sub(
        r"\s*([,/#-])\s*", r"\1", " ".join(expression.lower().split()).replace("\N{EN DASH}", "-")
    )
    if text.startswith("@") and text not in _ALIASES:
        raise ValueError(f"{quoted(text)} is not one of {', '.join(_ALIASES)}")
    if mistake := other_notation(text, _ALIASES):
        raise ValueError(mistake)
    parts = _ALIASES.get(text, text).split()
    if len(parts) not in (5, 6):
        raise ValueError(
            "expected five fields (minute, hour, day of month, month, day of week), "
            f"or six with seconds first, but found {len(parts)}"
        )
    return ["0", *parts][-6:]


def _field(name: str, text: str) -> Field:
    low, high = _RANGES[name]
    values: set[int] = set()
    special = set()
    for item in ("*" if text == "?" else text).split(","):
        try:
            if found := _special(name, item):
                special.add(found)
            else:
                values.update(_expand(name, item))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if name == "day of week":
        values, high = {value % 7 for value in values}, 6
    full = len(values) == high - low + 1
    return Field(tuple(sorted(values)), tuple(sorted(special)), text[0] in "*?", full)


def _special(name: str, item: str) -> str | None:
    if re.match(r"[rh]($|[(/])", item):
        raise ValueError(f"{quoted(item)} picks a time at random; write the time, and use jitter")
    if name == "day of month" and item == "l":
        return item
    if name != "day of week":
        return None
    if match := re.fullmatch(rf"l({_WEEKDAY})|({_WEEKDAY})l", item):
        return f"l{_number(name, match[1] or match[2]) % 7}"
    if match := re.fullmatch(r"(\w+)#(\w+)", item):
        if match[2] not in list("12345"):
            raise ValueError(f"{quoted(item)} needs a week from 1 to 5 after the '#'")
        return f"{_number(name, match[1]) % 7}#{match[2]}"
    return None


def _expand(name: str, item: str) -> list[int]:
    low, high = _RANGES[name]
    match = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([0-9]+))?", item)
    if not match:
        raise ValueError(f"{quoted(item)} is not a value, a range or a step")
    first = _number(name, match[1]) if match[1] else low
    last = _number(name, match[2]) if match[2] else high if match[3] or not match[1] else first
    step = int(match[3] or 1)
    if not 1 <= step <= high + 1:
        raise ValueError(f"the step in {quoted(item)} is not from 1 to {high + 1}")
    if first <= last:
        return list(range(first, last + 1, step))
    top = 6 if name == "day of week" else high
    return [*range(first, top + 1), *range(low, last + 1)][::step]


def _number(name: str, word: str) -> int:
    low, high = _RANGES[name]
    if word.isdecimal() and low <= int(word) <= high:
        return int(word)
    for index, full in enumerate({"month": MONTHS, "day of week": WEEKDAYS}.get(name, [])):
        if len(word) >= 3 and full.lower().startswith(word):
            return low + index
    raise ValueError(f"{quoted(word)} is not from {low} to {high}")


@lru_cache(maxsize=1024)
def _patterns(cron: Cron) -> list[str]:
    """Expressions for croniter whose union is `cron`, without those that never match."""
    days, weekdays = cron.day.alternatives(), cron.weekday.alternatives()
    if cron.both_days:
        pairs = [(day, weekday) for day in days for weekday in weekdays]
    else:
        pairs = [(day, "*") for day in days] + [("*", weekday) for weekday in weekdays]
    second, minute, hour, month = (
        field.alternatives()[0] for field in (cron.second, cron.minute, cron.hour, cron.month)
    )
    patterns = [f"{minute} {hour} {day} {month} {weekday} {second}" for day, weekday in pairs]
    return [pattern for pattern in patterns if _match(pattern, datetime(2000, 1, 1))]


def _match(pattern: str, wall: datetime) -> datetime | None:
    try:
        found: datetime = croniter(pattern, wall, day_or=False).get_next(datetime)
    except (CroniterBadDateError, OverflowError):
        return None
    return found


@lru_cache(maxsize=4096)  # many rows share one expression and fall due together
def _after(cron: Cron, moment: datetime, zone: tzinfo) -> datetime | None:
    starts = _starts(cron, moment, zone)
    found = []
    for pattern in _patterns(cron):
        for start in starts:
            wall: datetime | None = start
            while wall and (wall := _match(pattern, wall)) and wall.year < moment.year + 100:
                if later := [time for time in cron.fires_at(wall, zone) if time > moment]:
                    found.append(min(later))
                    break
                first, second = readings(wall, zone)
                if second < first:  # nor does anything else in this skipped hour fire
                    wall = _wall(_change(second, first, zone), zone) - _SECOND
    return min(found, default=None)


def _starts(cron: Cron, moment: datetime, zone: tzinfo) -> list[datetime]:
    """The wall-clock times after which to look. A repeated hour has thousands that are past."""
    wall = _wall(moment, zone)
    first, second = readings(wall, zone)
    if first == second:
        return [wall]
    before_repeat = _wall(_change(first, second, zone), zone) - _SECOND
    if moment == first:  # earlier wall times are still to come
        return [wall, before_repeat] if cron.follows_clock else [wall]
    return [wall] if cron.follows_clock else [before_repeat + (second - first)]


def _wall(moment: datetime, zone: tzinfo) -> datetime:
    return moment.astimezone(zone).replace(tzinfo=None, fold=0)


def readings(wall: datetime, zone: tzinfo) -> list[datetime]:
    """A wall-clock time in UTC, by the offsets before and after a change of the clocks."""
    return [wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)]


def _change(before: datetime, after: datetime, zone: tzinfo) -> datetime:
    """When the clocks change, between two moments."""
    offset = after.astimezone(zone).utcoffset()
    while (seconds := int((after - before).total_seconds())) > 1:
        middle = before + timedelta(seconds=seconds // 2)
        if middle.astimezone(zone).utcoffset() == offset:
            after = middle
        else:
            before = middle
    return after
