"""The keys at which jobs wait, counted in the index of the gates' queues and not among the jobs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import QuerySet

from ..db.statements import execute, in_batches
from ..ledger.gates.ordering import front
from ..models import Key, Kind, Lane, Limit
from .jobs import key_text

#: Counting stops after so many places in queues. A job may be in several.
MOST_COUNTED = 250_000
#: As people call each kind of key at which jobs may wait.
NAMES = {
    Kind.CONCURRENCY: "concurrency limit",
    Kind.RATE: "rate limit",
    Kind.BREAKER: "breaker",
    Kind.ORDERING: "ordering key",
    Kind.DEBOUNCE: "debounce key",
}
_LIMITS = (Kind.CONCURRENCY, Kind.RATE)
#: Their queues have the job whose turn it is, too.
_TAKING_TURNS = {Kind.ORDERING: "ordering", Kind.DEBOUNCE: "debounce"}

_AT_LIMITS = """
    SELECT l.waits_at AS gate, k.job FROM celery_reliable_lane l
    JOIN celery_reliable_key k ON k.queued_gate = l.id WHERE k.queued_gate IS NOT NULL"""
_AT_BREAKERS = """
    SELECT b.id AS gate, k.job FROM celery_reliable_breakerstate b
    JOIN celery_reliable_key k ON k.queued_gate = b.id
    WHERE b.open_until IS NOT NULL AND k.queued_gate IS NOT NULL"""
#: Any number of jobs may wait for events, which is no backlog and must not use up the count.
_IN_ANY_QUEUE = f"""
    SELECT queued_gate AS gate, job FROM celery_reliable_key
    WHERE queued_gate IS NOT NULL AND kind <> {Kind.EVENT.value} ORDER BY queued_gate"""
_KIND = "(SELECT k.kind FROM celery_reliable_key k WHERE k.queued_gate = queues.gate LIMIT 1)"


class Queue(NamedTuple):
    jobs: int
    #: The number of its oldest job.
    first: int
    gate: str


@dataclass
class Backlog:
    """Of one kind of gate."""

    jobs: int = 0
    keys: int = 0
    longest: list[Queue] = field(default_factory=list)
    #: Counting stopped early, so all of these are lower bounds.
    is_capped: bool = False


def backlogs(listed: int | None) -> dict[str, Backlog]:
    """By kind of gate, each with its `listed` longest queues."""
    found = {}
    for name, places in (("limit", _AT_LIMITS), ("breaker", _AT_BREAKERS)):
        found[name] = backlog = _count(places, listed).get(0, Backlog())
        backlog.is_capped = backlog.jobs >= MOST_COUNTED
    by_kind = _count(_IN_ANY_QUEUE, listed, kind=_KIND, not_waiting=1)
    is_capped = bool(execute(f"{_IN_ANY_QUEUE} LIMIT 1 OFFSET {MOST_COUNTED}").fetchall())
    for kind, name in _TAKING_TURNS.items():
        found[name] = backlog = by_kind.get(kind, Backlog())
        backlog.is_capped = is_capped
    return found


def _count(
    places: str, listed: int | None, kind: str = "0", not_waiting: int = 0
) -> dict[int, Backlog]:
    # Ties go by age. An order by gate would tell a little of a hidden key's digest.
    sql = f"""
        SELECT kind, all_jobs, all_keys, jobs, first_job, gate FROM (
            SELECT kind, jobs, first_job, gate,
                SUM(jobs) OVER (PARTITION BY kind) AS all_jobs,
                COUNT(*) OVER (PARTITION BY kind) AS all_keys,
                ROW_NUMBER() OVER (PARTITION BY kind ORDER BY jobs DESC, first_job) AS place
            FROM (
                SELECT {kind} AS kind, jobs, first_job, gate FROM (
                    SELECT gate, COUNT(*) - {not_waiting} AS jobs, MIN(job) AS first_job
                    FROM ({places} LIMIT {MOST_COUNTED}) places
                    GROUP BY gate HAVING COUNT(*) > {not_waiting}
                ) queues
            ) kinds
        ) ranked WHERE place <= {listed or MOST_COUNTED} ORDER BY place"""
    found: dict[int, Backlog] = {}
    for its_kind, jobs, keys, *queue in execute(sql).fetchall():
        found.setdefault(its_kind, Backlog(int(jobs), keys)).longest.append(Queue(*queue))
    return found


def busiest_keys(
    found: dict[str, Backlog], listed: int | None, *, show_data: bool
) -> list[dict[str, Any]]:
    """Those with the most jobs waiting come first. "id" is that of a `Key` at the gate."""
    every = [queue for backlog in found.values() for queue in backlog.longest]
    queues, rows = sorted(every, key=lambda queue: (-queue.jobs, queue.first))[:listed], []
    for some in in_batches(queues):
        named = Key.objects.filter(job__in=[queue.first for queue in some]).defer("terms")
        keys = {key.gate: key for key in named if key.kind in NAMES}
        limits = Limit.objects.in_bulk([gate for gate in keys if keys[gate].kind in _LIMITS])
        rows += [
            {
                "id": key.id,
                "gate": NAMES[Kind(key.kind)],
                "key": key_text(key.text, show_data=show_data),
                "waiting": queue.jobs,
                "allows": _quotas(limits.get(key.gate)),
            }
            for queue in some
            if (key := keys.get(queue.gate))  # unless its job has just been deleted
        ]
    return rows


def _quotas(limit: Limit | None) -> str:
    return " and ".join(map(str, limit.quotas)) if limit else ""


def waiting_at(key: Key) -> QuerySet[Key]:
    """The keys of the jobs that `busiest_keys` counts at the gate of this one."""
    if key.kind in _LIMITS:
        lanes = Lane.objects.filter(waits_at=key.gate)
        return Key.objects.filter(queued_gate__in=lanes.values("id"))
    queue = Key.objects.filter(queued_gate=key.gate)
    return queue.exclude(job=front(key.gate)) if key.kind in _TAKING_TURNS else queue
