"""Merging a debounced call into the job that has not started, in the caller's transaction.

The job stays locked until that commits, so it cannot start with arguments that are not the last.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from ..db.clock import Now
from ..models import Job, Key, Kind, Phase
from . import gates, rekeying, states
from .gates.base import queue
from .new_job import NewJob
from .rows import is_readable, of_job
from .states import Event

_FROM_ARGUMENTS = Kind.ORDERING | Kind.BREAKER | rekeying.ALL_LIMITS


def merge(
    found: Key, new: NewJob, with_new_arguments: Callable[[bytes], bytes | None]
) -> Job | None:
    """Returns the job of this key, or None if it takes no more calls and `new` needs its own."""
    assert new.debounce
    # Locking reads see past a snapshot. By their own ids, MySQL locks no gaps beside them.
    rows = Job.objects.defer("stored_result").annotate(now=Now()).select_for_update()
    job = next(iter(rows.filter(number=found.job_id)), None)
    key = next(iter(Key.objects.select_for_update().filter(pk=found.pk)), None)
    if job is None or key is None or key.held != new.held_key:
        return None
    due, is_late = job.now + timedelta(seconds=new.debounce.wait), False
    if new.debounce.max_wait is not None:
        latest = job.enqueued_at + timedelta(seconds=new.debounce.max_wait)
        due, is_late = min(due, latest), latest <= job.now
    # Or calls that never stop would keep it locked, and its message out of date.
    must_go = (is_late and _is_about_to_start(job, key)) or not is_readable(job)
    if must_go or (message := with_new_arguments(bytes(job.message))) is None:
        Key.objects.filter(pk=key.pk).update(held=None)
        return None
    due = max(due, _time(new.due, job.now) or due)
    rules = replace(job.rules, secrets=job.rules.secrets or new.rules.secrets, arguments=None)
    columns = {
        "message": message,
        "stored_rules": rules.stored,
        "revision": job.revision + 1,
        "expires_at": _time(new.expires, job.now),
    }
    kinds = (job.kinds | new.kinds) & _FROM_ARGUMENTS
    has_new_keys = kinds and rekeying.change_keys(job, kinds, new.key_rows())
    if job.phase == Phase.HELD and due <= job.now and not has_new_keys:
        return states.move(Event.HOLD, job, **columns)
    if job.phase != Phase.WAITING or job.wake_at <= job.now or job.has_places:
        gates.stand_aside(job)
    return states.move(Event.WAKE, job, **columns, due_at=due, wake_at=due, sends=0)


def _is_about_to_start(job: Job, key: Key) -> bool:
    if job.phase == Phase.HELD and job.kinds != Kind.DEBOUNCE:
        return False
    others = queue(key.gate).exclude(job=job.number).values_list("held", of_job("phase"))
    return all(held == key.gate and phase in states.PENDING for held, phase in others)


def _time(when: datetime | float | None, now: datetime) -> datetime | None:
    return now + timedelta(seconds=when) if isinstance(when, int | float) else when
