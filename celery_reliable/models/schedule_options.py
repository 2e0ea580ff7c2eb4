"""What a schedule's ``options`` may hold."""

import difflib
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_iso8601
from kombu import compression
from kombu.serialization import registry

from ..db.clock import to_utc
from ..policy.durations import MAX_SECONDS

Check = tuple[Callable[[Any], object], str]


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= MAX_SECONDS


def _as_time(value: Any) -> datetime | None:
    if isinstance(value, str) and "-" in value:  # Celery would read "1800" as a year
        with suppress(ValueError):
            value = maybe_iso8601(value)
    return value if isinstance(value, datetime) else None


def _is_expiry(value: Any) -> bool:
    return bool(_as_time(value)) or (_is_seconds(value) and value > 0)


def refuse_passed_expiry(options: Any, now: datetime) -> None:
    if (time := _as_time((options or {}).get("expires"))) and to_utc(time) <= now:
        raise ValueError("expires has passed, so no job would run")


def _is_compression(value: Any) -> bool:
    with suppress(KeyError, TypeError):
        return not value or bool(compression.get_encoder(value))
    return False


def _are_signatures(value: Any) -> bool:
    signatures = value if isinstance(value, list | tuple) else [value] * bool(value)
    return all(isinstance(each, dict) and isinstance(each.get("task"), str) for each in signatures)


_TEXT: Check = (lambda value: isinstance(value, str), "text")
_SWITCH: Check = (lambda value: value in (True, False), "true or false")
_SECONDS: Check = (_is_seconds, "a number of seconds")
_OPTIONS: dict[str, Check] = {
    **dict.fromkeys(("queue", "exchange", "exchange_type", "routing_key"), _TEXT),
    "shadow": _TEXT,
    **dict.fromkeys(("argsrepr", "kwargsrepr"), (lambda value: True, "anything")),
    **dict.fromkeys(("ignore_result", "retry", "mandatory", "immediate"), _SWITCH),
    **dict.fromkeys(("time_limit", "soft_time_limit"), _SECONDS),
    "countdown": (
        lambda value: type(value) in (int, float) and _is_seconds(abs(value)),
        _SECONDS[1],
    ),
    **dict.fromkeys(("link", "link_error"), (_are_signatures, 'a signature: {"task": "name"}')),
    "expires": (_is_expiry, "a positive number of seconds, without quotes, or an ISO 8601 time"),
    "priority": (
        lambda value: value in range(256) or value in map(str, range(256)),
        "from 0 to 255",
    ),
    "delivery_mode": (lambda value: value in (1, 2, "transient", "persistent"), "1 or 2"),
    "compression": (_is_compression, 'a method that kombu has, such as "gzip"'),
    "retry_policy": (lambda value: isinstance(value, dict), "a JSON object"),
    "serializer": (
        lambda value: value in list(registry.name_to_type),
        'one that kombu has, such as "json"',
    ),
    "headers": (
        lambda value: isinstance(value, dict) and not value.keys() & {"id", "task"},
        'a JSON object, without "id" and "task"',
    ),
    "stamped_headers": (
        lambda value: isinstance(value, list | tuple) and all(isinstance(v, str) for v in value),
        "a list of names",
    ),
}
_OWN_FIELDS = ("jitter", "misfire", "overlap")


def check_options(options: Any, trusted: Collection[str] = ()) -> None:
    """Raises ``ValueError``. It never quotes a value, which may be a secret."""
    if not isinstance(options, dict | None):
        raise ValueError('expected a JSON object, such as {"expires": 3600}')
    given = {name: value for name, value in (options or {}).items() if name not in trusted}
    for name, (accepts, expected) in _OPTIONS.items():
        if given.get(name) is not None and not accepts(given[name]):
            raise ValueError(f"{name} is {expected}")
    stamps = (options or {}).get("stamped_headers") or ()
    if missing := given.get("stamped_headers") and {*stamps} - (options or {}).keys():
        raise ValueError(f"stamped_headers names {min(missing)!r}, which is not among the options")
    for name in sorted(map(str, given.keys() - _OPTIONS.keys() - {*stamps})):
        if name in _OWN_FIELDS:
            raise ValueError(f"{name} is a field of the schedule, and no option")
        guesses = difflib.get_close_matches(name.lower(), _OPTIONS, 1, 0.55)
        raise ValueError(f"unknown option {name!r}" + "".join(f": is it {g!r}?" for g in guesses))
