"""A job that is ready to be stored, and its keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..models import Job, Kind
from ..policy import quotas
from ..policy.debounce import DebounceRules
from ..policy.keys import debounce_gate, digest, held_key, next_key, open_key, ordering_gate
from ..policy.quotas import Term
from ..policy.rules import Rules
from ..policy.secrets import Secrets
from ..policy.tags import scope_digest
from ..policy.text import storable

#: How much of a key is kept for display. Its digest always covers all of it.
KEY_SHOWN = 1000
#: As a key's position: its job's number, which follows the order of the calls.
AT_THE_BACK = -1


class NewKey(NamedTuple):
    kind: int
    text: str
    digest: str | None
    gate: str
    held: str | None = None
    position: int | None = None
    terms: str = ""


@dataclass
class NewJob:
    id: str
    task: str
    queue: str
    priority: int
    #: Compressed only as it is stored, with the rest of its batch. zlib lets go of the GIL, and a
    #: sweeper that did so after building each call would fall behind its worker.
    message: bytes
    rules: Rules
    #: Stored as sent: the caller publishes it, and the sweeper notices if that never happens.
    sent: bool = False
    #: A time, or seconds from now on the database's clock.
    due: datetime | float | None = None
    expires: datetime | float | None = None
    idempotency_key: str | None = None
    #: It runs after the job that holds its idempotency key, and takes the key over.
    inherits_key: bool = False
    arguments_digest: str | None = None
    #: The job whose outcome it takes, in place of running its body.
    original: Job | None = None
    ordering_key: str | None = None
    #: The gate and the position of a job that it is part of the replacement of.
    ordering_place: tuple[str, int] | None = None
    breaker_key: str | None = None
    debounce_key: str | None = None
    debounce: DebounceRules | None = None
    #: Each with its key.
    limits: Sequence[tuple[str, Term]] = ()
    tags: Sequence[str] = ()
    parent_id: str | None = None
    root_id: str | None = None
    family: str | None = None
    schedule_id: int | None = None
    scheduled_for: datetime | None = None
    revision: int = 0
    retried: bool = False
    reused: bool = False
    error: str = ""
    secrets: Secrets = field(default_factory=Secrets)
    #: Set once it is stored, if it has keys or tags.
    number: int = 0

    def shown(self, key: str) -> str:
        """One of its keys as people see it."""
        return storable(self.secrets.cut_key(key), KEY_SHOWN)

    @property
    def key_gate(self) -> str | None:
        """The key by which calls merge into it, among those of its task and its tenant."""
        if self.debounce_key is not None:
            return open_key(self._debounce_gate(self.debounce_key))
        if self.idempotency_key is None:
            return None
        return held_key(self.task, digest(self.idempotency_key), self.rules.scope)

    def _debounce_gate(self, key: str) -> str:
        return debounce_gate(self.task, digest(key), self.rules.scope)

    @property
    def held_key(self) -> str | None:
        gate = self.key_gate
        return next_key(gate) if gate and self.inherits_key else gate

    @property
    def kinds(self) -> int:
        given = (self.original, self.ordering_key, self.idempotency_key, self.breaker_key)
        pairs = zip(_KINDS, (*given, self.debounce_key), strict=True)
        kinds = sum(kind for kind, key in pairs if key is not None)
        for _, term in self.limits:
            kinds |= _kind_of(term) | Kind.LIMITS.value
        return kinds

    @property
    def first_due(self) -> datetime | float | None:
        """`due`, or the end of its debounce's wait if that is later."""
        if self.debounce is None or self.debounce_key is None:
            return self.due
        due = self.due or 0
        wait = (due - datetime.now(UTC)).total_seconds() if isinstance(due, datetime) else due
        return self.due if wait > self.debounce.wait else self.debounce.wait

    @property
    def may_go_at_once(self) -> bool:
        """Its message can go out when it commits, unless a gate turns out to be closed."""
        waits = self.rules.plain or self.inherits_key or self.original
        return self.first_due is None and not waits

    @property
    def has_rows(self) -> bool:
        """In other tables, which need its number."""
        return bool(self.tags or self.kinds)

    def tag_rows(self) -> list[tuple[str, str, str]]:
        scope = scope_digest(self.rules.scope)
        return [(self.shown(tag), digest(tag), scope) for tag in self.tags]

    def key_rows(self) -> list[NewKey]:
        def key(kind: Kind, text: str, gate: str, held: Any = None, position: Any = None) -> None:
            keys.append(NewKey(kind.value, self.shown(text), digest(text), gate, held, position))

        keys: list[NewKey] = []
        if self.original:
            key(Kind.ORIGINAL, self.original.id, str(self.original.number), None, AT_THE_BACK)
        turn = AT_THE_BACK
        if self.ordering_key is not None:
            gate = ordering_gate(digest(self.ordering_key))
            if self.ordering_place and self.ordering_place[0] == gate:
                turn = self.ordering_place[1]
            key(Kind.ORDERING, self.ordering_key, gate, None, turn)
        if (
            text := self.debounce_key
        ) is not None:  # in the same order, or each would wait for ever
            key(Kind.DEBOUNCE, text, self._debounce_gate(text), self.held_key, turn)
        if self.idempotency_key is not None:
            place = AT_THE_BACK if self.inherits_key else None
            key(Kind.IDEMPOTENCY, self.idempotency_key, self.key_gate or "", self.held_key, place)
        if self.breaker_key is not None:
            key(Kind.BREAKER, self.breaker_key, digest(self.breaker_key))
        for text, term in {term.limit: (text, term) for text, term in self.limits}.values():
            key(Kind(_kind_of(term)), text, term.limit)
        if terms := [term for _, term in self.limits]:
            lane = quotas.lane_of(terms)
            keys.append(NewKey(Kind.LIMITS.value, "", None, lane, terms=quotas.dump(terms)))
        return keys


def _kind_of(term: Term) -> int:
    return (Kind.RATE if term.quotas[0].period else Kind.CONCURRENCY).value


_KINDS = [
    kind.value
    for kind in (Kind.ORIGINAL, Kind.ORDERING, Kind.IDEMPOTENCY, Kind.BREAKER, Kind.DEBOUNCE)
]
