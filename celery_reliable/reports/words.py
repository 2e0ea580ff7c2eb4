"""Times, counts and errors as people read them."""

from datetime import datetime, tzinfo

from django.utils import timezone

from ..models import Schedule
from ..policy.durations import format_duration
from ..policy.errors import class_of

HIDDEN = "(hidden)"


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


def error_class(error: str) -> str:
    """The class that a stored error starts with, or the schedule's field that it blames.

    For people without `view_job_data`, so any other text is `HIDDEN`: it may quote an argument.
    """
    head, colon, _ = error.partition(": ")
    is_field = colon and any(head == field.name for field in Schedule._meta.fields)
    return head if class_of(error) or is_field or not error else HIDDEN


def error_text(error: str, *, show_data: bool) -> str:
    return error if show_data else error_class(error)
