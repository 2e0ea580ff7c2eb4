"""Times and counts as people read them."""

from datetime import datetime, tzinfo

from django.utils import timezone

from ..policy.durations import format_duration


def clock(moment: datetime, zone: tzinfo | None = None) -> str:
    return f"{moment.astimezone(zone or timezone.get_current_timezone()):%Y-%m-%d %H:%M:%S %Z}"


def span(seconds: float) -> str:
    if 1 <= seconds < 10:
        return f"{round(seconds, 1):g}s"
    return format_duration(seconds if seconds < 1 else round(seconds), parts=2)


def relative(moment: datetime, now: datetime) -> str:
    seconds = round((moment - now).total_seconds())
    return f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"


def when(moment: datetime, now: datetime, zone: tzinfo | None = None) -> str:
    return f"{clock(moment, zone)} ({relative(moment, now)})"


def capped(count: int, cap: int) -> str:
    return f"{count:,}{'+' * (count >= cap)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
