"""The rules that a job carries, so that any process can recover it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

from .backoff import DEFAULT_BACKOFF, MAX_ATTEMPTS, Backoff
from .durations import to_seconds
from .quoting import quoted

T = TypeVar("T")

#: Goes up when a process that ignored the change would do wrong. Version 1 did not name itself.
VERSION = 2
#: What rules of version 2 leave out. It is part of that version, whatever the defaults become.
_USUAL = {"waits": [60, 300, 1800, 7200, 21600], "attempts": 6, "jitter": 0.1, "key_ttl": 86400}


class NewerRules(ValueError):
    """A later release wrote these, so only a later release may run the job."""


class BreakerRules(NamedTuple):
    failures: int
    cool_off: float
    max_wait: float


@dataclass(frozen=True)
class Rules:
    backoff: Backoff = DEFAULT_BACKOFF
    #: How long a success keeps its idempotency key.
    key_ttl: float = 0
    breaker: BreakerRules | None = None
    #: The task has a give-up hook.
    hook: bool = False
    #: A result backend or a canvas must be told how the job ends.
    watched: bool = False
    #: Celery's `max_retries` limits the retries, so only crashes count against the backoff.
    celery_retries: bool = False
    #: An error is not retried, so the backoff is for crashes, and for a body that asks.
    errors_are_final: bool = False
    #: Not a reliable task: the job ends when its message is published.
    plain: bool = False
    #: Other tasks depend on how the job ends.
    canvas: bool = False
    #: An operator has retried it, which overrules the revokes that workers remember.
    retried: bool = False
    #: Its id may have been revoked as another job's, which workers remember and must ignore.
    reused: bool = False
    #: A digest of its arguments, if a later call with its id or its key is compared with it.
    arguments: str | None = None
    #: Its body asked for this very message again, with ``Reject(requeue=True)``.
    requeued: bool = False
    #: It retries what an attempt of another job, or a plain task, has failed at.
    is_retry: bool = False
    #: The tenant that its idempotency key and its chosen id belong to.
    scope: str | None = None
    #: Its message has masked values, and is emptied when it has succeeded and owes nothing.
    secrets: bool = False
    #: Stands for what follows it, which an emptied message no longer tells.
    place: str | None = None
    #: Its return value is kept only while a successor or a duplicate needs it.
    brief_result: bool = False

    def wait_after_failure(self, attempts: int) -> float | None:
        """Seconds until the next attempt, or None when the attempts are spent."""
        return self.backoff.wait_after(attempts) if attempts < self.backoff.attempts else None

    def wait_after_crash(self, attempts: int, crashes: int) -> float | None:
        """As `wait_after_failure`, but the first crash is seldom the job's fault."""
        wait = self.wait_after_failure(crashes if self.celery_retries else attempts)
        return 0.0 if wait is not None and crashes == 1 else wait

    def retries(self, attempts: int, crashes: int) -> int:
        """Celery's `request.retries` during attempt number `attempts`."""
        return max(attempts - 1 - (crashes if self.celery_retries else 0), 0)

    def __reduce__(self) -> tuple[object, ...]:
        return load_rules, (self.stored,)  # which remembers them

    @cached_property
    def stored(self) -> str:
        """Compact JSON. A repeated last wait is written once, and usual values not at all."""
        waits = list(self.backoff.waits)
        while len(waits) > 1 and waits[-1] == waits[-2]:
            waits.pop()
        numbers = (waits, self.backoff.attempts, self.backoff.jitter, self.key_ttl)
        fields = {n: v for n, v in zip(_USUAL, numbers, strict=True) if v != _USUAL[n]}
        names = ("breaker", "place", "arguments", *_FLAGS)
        fields |= {name: value for name in names if (value := getattr(self, name))}
        fields |= {} if self.scope is None else {"scope": self.scope}
        return json.dumps({"v": VERSION} | fields, separators=(",", ":"))


_FLAGS = (
    "hook",
    "watched",
    "celery_retries",
    "errors_are_final",
    "plain",
    "canvas",
    "retried",
    "reused",
    "requeued",
    "is_retry",
    "secrets",
    "brief_result",
)


@lru_cache(maxsize=512)
def load_rules(stored: str) -> Rules:
    """Read `Rules.stored`. Raises `NewerRules`, or ``ValueError`` if it is damaged."""
    try:
        data = json.loads(stored)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise ValueError("the job's rules are unreadable: they are not a JSON object")

    def read(name: str, convert: Callable[[Any], T], default: object = None) -> T:
        value = data.get(name, default)
        try:
            return convert(value)
        except (ValueError, TypeError):
            why = f"{name} is {quoted(value)}" if name in data else f"{name} is missing"
            raise ValueError(f"the job's rules are unreadable: {why}") from None

    if (version := read("v", _count, 1)) > VERSION:
        raise NewerRules(f"its rules have version {quoted(version)}, which needs an upgrade")
    if version > 1:
        data = _USUAL | data
    waits = read("waits", lambda waits: Backoff(waits).waits)
    attempts = read("attempts", lambda attempts: _count(attempts, MAX_ATTEMPTS))
    waits += waits[-1:] * (attempts - 1 - len(waits))
    return Rules(
        read("jitter", lambda jitter: Backoff(waits, jitter=jitter)),
        read("key_ttl", to_seconds, 0),
        read("breaker", _breaker),
        **{flag: bool(data.get(flag)) for flag in _FLAGS},
        scope=read("scope", _text),
        place=read("place", _text) or None,
        arguments=read("arguments", _text) or None,
    )


def _count(value: object, most: float = math.inf) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError
    return value


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise ValueError


def _breaker(value: Any) -> BreakerRules | None:
    if not value:
        return None
    failures, cool_off, max_wait, *_ = value
    return BreakerRules(_count(failures), to_seconds(cool_off), to_seconds(max_wait))
