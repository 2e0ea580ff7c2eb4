"""Pausing and resuming. `gates.pause` holds the jobs."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import BooleanField
from django.db.models.expressions import RawSQL

from ..conf import settings
from ..db.clock import Now, database_now
from ..db.statements import in_batches
from ..db.transactions import transaction
from ..models import Job, Key, Kind, Pause, Phase
from ..models.base import MAX_NAME
from ..models.key import NO_JOB
from ..policy.inline_secrets import MASK
from ..policy.keys import digest
from ..policy.text import storable
from . import admission
from .gates.pause import pause_of_job
from .new_job import KEY_SHOWN
from .rows import without_payload

MAX_REASON = 1000
_READ, _COMPARED = 2000, 100


class Target(NamedTuple):
    #: "task", "queue" or "key".
    kind: str
    name: str

    @property
    def id(self) -> str:
        return digest("pause", *self)


def add(target: Target, reason: str, by: str) -> Pause:
    """One that is there already stays, and takes a new reason."""
    fields = {target.kind: target.name, "paused_by": storable(by, MAX_NAME)}
    if target.kind == "key":
        fields |= {"key": _as_jobs_show(target.name), "digest": digest(target.name)}
    row = Pause.objects.filter(pk=target.id)
    with transaction(savepoint=True):
        Pause.objects.bulk_create([Pause(id=target.id, **fields)], ignore_conflicts=True)
        pause = row.select_for_update().get()
        if MASK in (shown := pause.key or ""):
            reason = re.sub(re.escape(target.name), lambda _: shown, reason, flags=re.I)
            pause.key = target.name  # for the caller, who has it, to cut it from what it logs
        if reason:
            pause.reason, pause.paused_by = storable(reason, MAX_REASON), fields["paused_by"]
            row.update(reason=pause.reason, paused_by=pause.paused_by)
        return pause


def _as_jobs_show(key: str) -> str:
    """Only a call can tell which part of a key is a secret."""
    texts = Key.objects.filter(digest=digest(key)).values_list("text", flat=True)[:_COMPARED]
    return next((text for text in texts if MASK in text), storable(key, KEY_SHOWN))


def remove(pause_id: str) -> Pause | None:
    with transaction(savepoint=True):
        if pause := Pause.objects.select_for_update().filter(pk=pause_id).first():
            Pause.objects.filter(pk=pause_id).delete()
            # A mark of its own, as jobs may still be held until this commits.
            Key.objects.create(job_id=NO_JOB, kind=Kind.PAUSE, gate=pause_id, look_at=Now())
        return pause


def is_paused() -> RawSQL:
    """Of a `Job`, not in a subquery: a pause covers it, whether or not that holds it yet."""
    return RawSQL(f"{pause_of_job()} IS NOT NULL", [], BooleanField())


class SentSearch:
    """Holds the paused jobs whose messages are out, without waiting for a worker to get those.

    So they give up their places in limits, and are sent again in their order.
    """

    def __init__(self) -> None:
        self.newest_pause: datetime | None = None
        self.since: datetime | None = None

    def hold(self) -> Iterator[None]:
        newest = max(Pause.objects.values_list("paused_at", flat=True), default=None)
        since, began = self.since if newest == self.newest_pause else None, database_now()
        sent = Job.objects.filter(phase=Phase.SENT).order_by("wake_at")
        while True:
            rest = sent.filter(wake_at__gte=since) if since else sent
            page = list(rest.values_list("number", "wake_at", is_paused())[:_READ])
            paused = [number for number, _, is_so in page if is_so]
            for some in in_batches(paused):
                _hold(some)
                yield
            if len(page) < _READ:
                break
            since = page[-1][1] + timedelta(microseconds=page[-1][1] == since)
            yield
        # A job may commit this long after its stamp, and is stamped again if it is later still.
        self.newest_pause, self.since = newest, began - timedelta(seconds=settings().lease / 4)


def _hold(numbers: Sequence[int]) -> None:
    with transaction():
        rows = without_payload().filter(number__in=numbers).select_for_update(skip_locked=True)
        admission.admit([job for job in rows if job.phase == Phase.SENT])
