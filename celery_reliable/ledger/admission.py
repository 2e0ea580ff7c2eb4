"""May this job run? Every path to a start asks here, or finds all of its gates open."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..db.clock import Now
from ..db.statements import execute, marks
from ..models import Job, Key, Kind
from ..policy.text import Failure
from . import endings, gates, states
from .gates.base import Wait, Why, Words
from .states import Event

#: The other gates are closed only to a job that knows it when it is stored.
ASKED_AT_CALL = Kind.ORDERING | Kind.BREAKER


def maybe_closed(numbers: Collection[int], kinds: int) -> set[int]:
    """Those of these jobs that must go through `admit`. It takes no lock."""
    among = f"SELECT number FROM celery_reliable_job WHERE number IN ({marks(numbers)})"
    rows = execute(f"{among} AND {gates.maybe_closed(kinds)}", list(numbers)).fetchall()
    return {number for (number,) in rows}


def admit(jobs: Sequence[Job]) -> list[Job]:
    """Of locked jobs that are due, those that may start. The others are held, or give up."""
    keys = _keys_of(jobs)
    every = [key for own in keys.values() for key in own]
    asked = {
        kind.value: gates.GATES[kind](alike)
        for kind in Kind
        if (alike := [key for key in every if key.kind == kind])
    }
    waits: dict[int, tuple[Key, Wait]] = {}
    for job in sorted(jobs, key=lambda job: (job.due_at, job.number)) if every else ():
        for key in keys[job.number]:
            if wait := asked[key.kind].wait(job, key):
                waits[job.number] = key, wait
                break
        closed = waits[job.number][0] if job.number in waits else None
        for key in keys[job.number]:
            asked[key.kind].decided(job, key, admitted=closed is None, held_here=key is closed)
    for gate in asked.values():
        gate.save()
    if waits:
        _hold([(job, *waits[job.number]) for job in jobs if job.number in waits])
    return [job for job in jobs if job.number not in waits]


def _keys_of(jobs: Sequence[Job]) -> dict[int, list[Key]]:
    found = defaultdict(list)
    if numbers := [job.number for job in jobs if job.kinds]:
        for key in sorted(Key.objects.filter(job__in=numbers), key=lambda key: key.kind):
            found[key.job_id].append(key)
    return found


def _hold(waiting: list[tuple[Job, Key, Wait]]) -> None:
    until, marked = {}, {}
    for job, key, wait in waiting:
        if wait.gives_up:
            endings.give_up(job, wait.gives_up[0], Failure(wait.gives_up[1]))
        else:
            until[job.number], marked[key.gate] = wait.until, key.pk
            states.note(Event.HOLD, job, wake_at=wait.until, sends=0)
    if until:
        states.move_all(Event.HOLD, until, wake_at=states.each("wake_at", until), sends=0)
        Key.objects.filter(pk__in=marked.values()).update(look_at=Now())


def why_waiting(job: Job, words: Words) -> Why | None:
    """What the first gate says that keeps a pending job waiting."""
    answers = (gates.GATES[Kind(k.kind)].why(job, k, words) for k in _keys_of([job])[job.number])
    return next(filter(None, answers), None)
