"""Changing the keys of a locked job that is not running, because its arguments have changed."""

from collections.abc import Sequence
from dataclasses import replace

from ..db.statements import for_jobs
from ..models import Job, Key, Kind
from ..models.key import NO_JOB
from . import gates, states
from .gates.debounce import between_attempts
from .new_job import AT_THE_BACK, NewKey
from .new_rows import add_keys
from .rows import is_readable, lock
from .states import Event

ALL_LIMITS = Kind.CONCURRENCY | Kind.RATE | Kind.LIMITS


def change_keys(job: Job, kinds: int, wanted: Sequence[NewKey]) -> bool:
    """Give it the `wanted` keys in place of those of these kinds. False if they are the same."""
    wanted = [key for key in wanted if key.kind & kinds]
    old = [
        key for key in Key.objects.select_for_update().filter(job=job.number) if key.kind & kinds
    ]
    different = {(k.kind, k.gate, k.terms) for k in old} ^ {
        (k.kind, k.gate, k.terms) for k in wanted
    }
    if not (changed := sum({kind for kind, *_ in different})):
        return False
    ending = [each for gate in gates.among(changed & job.kinds) for each in gate.on_end(None)]
    for_jobs([job.number], ending)
    # Their marks must stay until they have been looked at.
    gone = Key.objects.filter(pk__in=[key.pk for key in old if key.kind & changed])
    gone.update(job=NO_JOB, digest=None, text="")
    new = [key for key in wanted if key.kind & changed]
    add_keys([(job.number, key) for key in new])
    job.kinds = job.kinds & ~changed | sum({key.kind for key in new})
    job.has_places = job.has_places and not changed & Kind.LIMITS
    Job.objects.filter(number=job.number).update(kinds=job.kinds, has_places=job.has_places)
    return True


def supersede(number: int, key: Key, later: Job) -> None:
    """A debounced job runs no more attempts, and takes the outcome of a later one instead."""
    job = lock(number, skip_locked=True)
    if job is None or between_attempts(key.gate) != number:
        return
    keys = Key.objects.filter(job=number).values_list("pk")
    if not is_readable(job) or len(keys.select_for_update(skip_locked=True)) < len(keys):
        return
    original = NewKey(Kind.ORIGINAL.value, later.id, None, str(later.number), None, AT_THE_BACK)
    change_keys(job, sum(Kind), [original])
    rules = replace(job.rules, breaker=None, hook=False, watched=True)
    fresh = {"stored_rules": rules.stored, "revision": job.revision + 1, "sends": 0}
    states.move(Event.WAKE, job, **fresh, due_at=job.now, wake_at=job.now)
