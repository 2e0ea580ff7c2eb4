"""What is paused, as a reader may be told."""

import re
from datetime import datetime
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from ..models import Key, Pause
from .words import HIDDEN, capped, when

#: Counting the jobs that a pause holds stops here.
MOST_HELD = 250_000
#: So many pauses are named in a sentence, and the rest are counted.
_NAMED = 5


def name(pause: Pause, *, show_data: bool) -> str:
    return pause.name if show_data or pause.kind != "key" else HIDDEN


def title(pause: Pause, *, show_data: bool) -> str:
    return f"{pause.kind} {name(pause, show_data=show_data)}"


def without_key(text: str, pause: Pause) -> str:
    """People repeat a key in the reason that they give."""
    if pause.kind != "key":
        return text
    return re.sub(rf"(?<!\w){re.escape(pause.name.strip())}(?!\w)", HIDDEN, text, flags=re.I)


def reason(pause: Pause, *, show_data: bool) -> str:
    return pause.reason if show_data else without_key(pause.reason, pause)


def history(pause: Pause, now: datetime, *, show_data: bool) -> str:
    """Who, when and why, to follow the word "paused"."""
    who = f"by {pause.paused_by} " if pause.paused_by else ""
    why = f": {reason(pause, show_data=show_data).rstrip('.')}" if pause.reason else ""
    return f"{who}at {when(pause.paused_at, now)}{why}"


def already(pause: Pause, new_reason: str, now: datetime, *, show_data: bool) -> str:
    """For someone who has paused it again."""
    what, since = title(pause, show_data=show_data), history(pause, now, show_data=show_data)
    return f"The {what} was already paused {since}.{' It has your reason now.' * bool(new_reason)}"


def held_by(pause_ids: Any) -> QuerySet[Key]:
    """The keys of the jobs that these pauses hold."""
    return Key.objects.filter(queued_gate__in=pause_ids)


def count_held(pause_ids: Any) -> int:
    """Up to `MOST_HELD`."""
    return held_by(pause_ids).values("queued_gate")[:MOST_HELD].count()


def held_in_words(pause: Pause) -> str:
    held = count_held([pause.id])
    return f"{capped(held, MOST_HELD)} job{'s' * (held != 1)}"


def _newest_first() -> QuerySet[Pause]:
    return Pause.objects.order_by("-paused_at", "task", "queue")


def rows(listed: int | None, *, show_data: bool) -> list[dict[str, Any]]:
    holds_any = Exists(Key.objects.filter(queued_gate=OuterRef("pk")))
    found: Any = _newest_first().annotate(holds_any=holds_any)[:listed]
    return [
        {
            "id": pause.id,
            "kind": pause.kind,
            "name": name(pause, show_data=show_data),
            "held": count_held([pause.id]) if pause.holds_any else 0,
            "paused_by": pause.paused_by,
            "paused_at": pause.paused_at,
            "reason": reason(pause, show_data=show_data),
        }
        for pause in found
    ]


def in_words(*, show_data: bool) -> str:
    """All that is paused, or nothing."""
    named = [f"the {title(pause, show_data=show_data)}" for pause in _newest_first()[:_NAMED]]
    more = Pause.objects.count() - _NAMED
    return ", ".join(named) + (f", and {more:,} more" if more > 0 else "")
