"""Times and zones as people type them."""

import re
from datetime import MAXYEAR, MINYEAR, UTC, datetime, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from .cron import readings
from .quoting import quoted

#: The ends of the calendar are left out, because some zones cannot express them.
EARLIEST = datetime(MINYEAR + 1, 1, 1, tzinfo=UTC)
LATEST = datetime(MAXYEAR - 1, 12, 31, 23, 59, 59, tzinfo=UTC)

# Python's own parser reads "17.45" as 17:00:00.45, and "17-15" as 17:00 at the offset -15:00.
_TIME = re.compile(
    r"""(?P<year>\d{4})(?P<dash>[-/.]?)(?P<month>\d\d?)(?P=dash)(?P<day>\d\d?)
    (?:(?:T|,?\s+)(?P<hour>\d\d?)
       (?:(?P<colon>[:.]?)(?P<minute>\d\d)(?:(?P=colon)(?P<second>\d\d(?:[.,]\d+)?))?)?
       \s*(?:(?P<half>[AP])\.?M\.?)?
       \s*(?P<offset>Z|UTC|(?(minute)[+-]\d\d(?::?\d\d)?|(?!)))?
    )?""",
    re.VERBOSE | re.ASCII,
)
#: What people most often mean by an abbreviation.
_LIKELY_ZONES = {
    abbreviation: zone
    for zone, abbreviations in {
        "America/New_York": "est edt et eastern",
        "America/Chicago": "cst cdt ct central",
        "America/Denver": "mst mdt mt mountain",
        "America/Los_Angeles": "pst pdt pt pacific",
        "Europe/London": "bst",
        "Europe/Paris": "cest",
        "Asia/Kolkata": "ist",
        "Asia/Tokyo": "jst",
        "Australia/Sydney": "aest aedt",
    }.items()
    for abbreviation in abbreviations.split()
}
#: Zones that never change their clocks, unlike most places that use their names.
_WITHOUT_SUMMER = {"EST": "America/Panama", "MST": "America/Phoenix"}


def parse_time(text: str) -> datetime:
    """Naive if the text names no offset. Raises ``ValueError`` with the cause."""
    plain = " ".join(text.upper().split())
    found = _TIME.fullmatch(plain) if len(plain) < 100 else None
    if not found or not (found["dash"] or len(found["month"] + found["day"]) == 4):
        raise ValueError(f"{quoted(text)} is not a time such as '2027-01-31 09:30'")
    hour = int(found["hour"] or 0)
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(f"{quoted(text)}: with am or pm, an hour is from 1 to 12")
        hour = hour % 12 + 12 * (found["half"] == "P")
    day = f"{found['year']}-{found['month']:0>2}-{found['day']:0>2}"
    clock = f"{hour:02}:{found['minute'] or '00'}:{found['second'] or '00'}"
    offset = (found["offset"] or "").replace("UTC", "Z")
    if not re.fullmatch(r"Z?|[+-]([01]\d|2[0-3])(:?[0-5]\d)?", offset):
        raise ValueError(
            f"{quoted(text)}: an offset is from -23:59 to +23:59, with at most 59 minutes"
        )
    try:
        return in_range(datetime.fromisoformat(f"{day}T{clock}{offset}"))
    except ValueError as error:
        raise ValueError(f"{quoted(text)}: {error}") from None


def in_range(time: datetime) -> datetime:
    if not MINYEAR < time.year < MAXYEAR:
        raise ValueError(f"a year is from {MINYEAR + 1} to {MAXYEAR - 1}, not {time.year}")
    return time


def place(wall: datetime, zone: tzinfo) -> datetime:
    """A wall-clock time in UTC. Raises ``ValueError`` if the zone has it twice, or not at all."""
    first, second = readings(in_range(wall), zone)
    if first != second:
        raise ValueError(f"The clocks change at {wall} in {zone}, so give that time in UTC.")
    return first


@cache
def zone_names() -> dict[str, str]:
    """By lower-case name. Cached, because listing them reads the whole zone database."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def find_zone(name: str) -> ZoneInfo:
    """An IANA zone, in any case and with spaces for underscores."""
    plain = "_".join(name.lower().split())
    if found := zone_names().get(plain):
        return ZoneInfo(found)
    cities = (zone for key, zone in sorted(zone_names().items()) if key.endswith(f"/{plain}"))
    if likely := _LIKELY_ZONES.get(plain) or next(cities, None):
        raise ValueError(f"{quoted(name)} is not an IANA time zone: did you mean {likely!r}?")
    raise ValueError(f"{quoted(name)} is not an IANA time zone such as 'Europe/Paris'")


def refuse_misleading_zone(name: str) -> None:
    if name in _WITHOUT_SUMMER:
        raise ValueError(
            f"{name!r} has no daylight saving, so it is an hour off in summer: write "
            f"{_LIKELY_ZONES[name.lower()]!r}, or {_WITHOUT_SUMMER[name]!r} if you want none"
        )
