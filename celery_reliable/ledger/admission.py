"""May this job run? Every path to a start asks here, or finds all of its gates open."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from operator import or_

from ..db.clock import Now
from ..db.loading import load
from ..db.statements import dialect, ending_in, execute, marks, one_of
from ..models import Job, Key, Kind
from ..policy.text import Failure
from . import endings, gates, rekeying, states
from .gates.base import Wait, Why, Words
from .states import Event

#: Any other gate is closed only to a job that knows it when it is stored, or is seldom closed.
ASKED_AT_CALL = Kind.ORDERING | Kind.BREAKER | Kind.LIMITS


def maybe_closed(numbers: Collection[int], kinds: Collection[int]) -> set[int]:
    """Those of these jobs, which have these `kinds`, whose gates must be asked. Takes no lock."""
    if not numbers:
        return set()
    among = f"SELECT number FROM celery_reliable_job WHERE number IN ({marks(numbers)})"
    sql = f"{among} AND ({gates.maybe_closed(reduce(or_, kinds))})"
    return {number for (number,) in execute(sql, list(numbers), hot=True).fetchall()}


def admit(jobs: Sequence[Job]) -> list[Job]:
    """Of locked jobs that are due, those that may start, in order. Others are held or give up."""
    jobs = sorted(jobs, key=lambda job: (job.due_at, job.number))
    doubtful = maybe_closed([job.number for job in jobs], {job.kinds for job in jobs})
    waiting = _ask([job for job in jobs if job.number in doubtful]) if doubtful else []
    held = {job.number for job, *_ in waiting}
    admitted = [job for job in jobs if job.number not in held]
    _hold(waiting)
    for job, key, wait in waiting:
        # One that is about to be sent is left to the next look.
        if wait.supersedes and all(wait.supersedes != other.number for other in admitted):
            rekeying.supersede(wait.supersedes, key, job)
    return admitted


def _ask(jobs: Sequence[Job]) -> list[tuple[Job, Key, Wait]]:
    # A look has keys locked while it waits for a shared gate's lock, so they come first here too.
    keys = _keys_of(jobs, lock=any(gates.is_shared(job.kinds) for job in jobs))
    asked = {}
    for kind, gate in gates.GATES.items():
        if theirs := [job for job in jobs if job.kinds & kind.value or gate.is_of_all_jobs]:
            asked[kind.value] = gate(theirs, [key for job in theirs for key in keys[job.number]])
    waiting = []
    for job in jobs:
        closed = None
        for key in keys[job.number]:
            if wait := asked[key.kind].wait(job, key):
                waiting.append((job, closed := key, wait))
                break
        for key in keys[job.number]:
            asked[key.kind].decided(job, key, admitted=closed is None, held_here=key is closed)
    for each in asked.values():
        each.save()
    return waiting


def _keys_of(jobs: Sequence[Job], *, lock: bool = False) -> dict[int, list[Key]]:
    """In the order of their gates. With one that is not stored yet for a gate of all jobs."""
    found = defaultdict(list)
    if numbers := [job.number for job in jobs if job.kinds]:
        for key in load(Key, ending_in(one_of("job", numbers), dialect().for_update * lock)):
            found[key.job_id].append(key)
    for job in jobs:
        lacking = (gate.kind for gate in gates.OF_ALL_JOBS if not job.kinds & gate.kind)
        found[job.number] += [Key(job_id=job.number, kind=kind) for kind in lacking]
        found[job.number].sort(key=lambda key: gates.ORDER[key.kind])
    return found


def _hold(waiting: list[tuple[Job, Key, Wait]]) -> None:
    until = {}
    marked: dict[int, dict[str, int]] = defaultdict(dict)
    for job, key, wait in waiting:
        if wait.gives_up:
            endings.give_up(job, wait.gives_up[0], Failure(wait.gives_up[1]))
            continue
        if wait.needs_look:
            marked[key.kind][key.gate] = job.number
        until[job.number] = wait.until
        states.note(Event.HOLD, job, wake_at=wait.until, sends=0)
    if until:
        states.move_all(Event.HOLD, until, wake_at=states.each("wake_at", until), sends=0)
    for kind, numbers in marked.items():
        Key.objects.filter(job__in=numbers.values(), kind=kind).update(look_at=Now())


def why_waiting(job: Job, words: Words) -> Why | None:
    """What the first gate says that keeps a pending job waiting."""
    answers = (gates.GATES[Kind(k.kind)].why(job, k, words) for k in _keys_of([job])[job.number])
    return next(filter(None, answers), None)
