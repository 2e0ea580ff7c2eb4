"""Events. A job is in an event's queue from when it is suspended until it may go on.

The sender of an event has no key, so it leaves its mark on a row that belongs to no job.
"""

from collections.abc import Sequence

from ...db.base import Statement
from ...db.connections import connection
from ...db.statements import dialect, execute
from ...db.transactions import transaction
from ...models import Job, Key, Kind, SentEvent
from ...models.key import NO_JOB
from .base import Gate, Look, Mark, Wait, Why, Words, first_held

_EVENT = (
    "INTO celery_reliable_sentevent (id, name, stored_payload, sent_at) VALUES (%s, %s, %s, {now})"
)
_MARK = f"""
    INSERT INTO celery_reliable_key (job, kind, gate, look_at)
    VALUES ({NO_JOB}, {Kind.EVENT.value}, %s, {{now}})"""


def send(gate: str, name: str, payload: bytes) -> bool:
    """In the caller's transaction. False if an earlier event had this name."""
    with transaction(savepoint=True):
        with dialect().one_inserter(connection(), gate):
            is_first = execute(dialect().insert_ignoring(_EVENT), [gate, name, payload]).rowcount
        if is_first:
            execute(_MARK, [gate])
    return bool(is_first)


def payload_of(gate: str) -> bytes | None:
    """None if the event has not been sent."""
    sql = "SELECT stored_payload FROM celery_reliable_sentevent WHERE id = %s"
    return next((bytes(payload) for (payload,) in execute(sql, [gate]).fetchall()), None)


def _sent(gates: set[str]) -> set[str]:
    return set(SentEvent.objects.filter(pk__in=gates).values_list("pk", flat=True))


class Event(Gate):
    kind = Kind.EVENT
    maybe_closed = "k.position IS NOT NULL"

    def __init__(self, jobs: Sequence[Job], keys: Sequence[Key]) -> None:
        self.sent = _sent({k.gate for k in keys if k.kind == self.kind and k.position is not None})
        self.passed: list[Key] = []
        self.now = jobs[0].now

    def wait(self, job: Job, key: Key) -> Wait | None:
        if key.position is None:
            return None
        if key.gate not in self.sent and not (key.held_until and key.held_until <= job.now):
            return Wait(key.held_until)
        job.due_at = self.now  # or it would be overdue, and go first at its other gates
        self.passed.append(key)
        return None

    def save(self) -> None:
        self.set_positions(dict.fromkeys(key.pk for key in self.passed))
        Job.objects.filter(number__in=[key.job_id for key in self.passed]).update(due_at=self.now)

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        return [] if key_ttl is not None else [cls.update("position = NULL")]

    @classmethod
    def look_at_all(cls, marks: Sequence[Mark]) -> dict[str, Look]:
        return {gate: first_held(gate) for gate in sorted(_sent({each.gate for each in marks}))}

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        if key.position is None:
            return None
        named = f"the event {key.text}" if words.show_data else "an event"
        until = f", until {words.when(key.held_until)}" if key.held_until else ""
        return Why(f"Waiting for {named}{until}.")
