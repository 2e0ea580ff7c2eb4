"""Pausing and resuming. `gates.pause` holds the jobs."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import BooleanField
from django.db.models.expressions import RawSQL

from ..conf import settings
from ..db.clock import Now, database_now
from ..db.transactions import transaction
from ..models import Job, Key, Kind, Pause, Phase
from ..models.base import MAX_NAME
from ..models.key import NO_JOB
from ..policy.keys import digest
from ..policy.text import storable
from . import admission
from .gates.pause import pause_of_job
from .new_job import KEY_SHOWN
from .rows import without_payload

MAX_REASON = 1000
_READ, _LOCKED = 2000, 500


class Target(NamedTuple):
    #: "task", "queue" or "key".
    kind: str
    name: str

    @property
    def id(self) -> str:
        return digest("pause", *self)


def add(target: Target, reason: str, by: str) -> Pause:
    """One that is there already stays, and takes a new reason."""
    about = {"reason": storable(reason, MAX_REASON), "paused_by": storable(by, MAX_NAME)}
    fields = {target.kind: target.name}
    if target.kind == "key":
        fields = {"key": storable(target.name, KEY_SHOWN), "digest": digest(target.name)}
    with transaction(savepoint=True):
        Pause.objects.bulk_create([Pause(id=target.id, **fields, **about)], ignore_conflicts=True)
        if reason:
            Pause.objects.filter(pk=target.id).update(**about)
        return Pause.objects.select_for_update().get(pk=target.id)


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
            for start in range(0, len(paused), _LOCKED):
                _hold(paused[start : start + _LOCKED])
                yield
            if len(page) < _READ:
                break
            since = page[-1][1] + timedelta(microseconds=page[-1][1] == since)
            yield
        # A job may commit this long after its stamp, and is stamped again if it is later still.
        self.newest_pause, self.since = newest, began - timedelta(seconds=settings().lease / 4)


def _hold(numbers: list[int]) -> None:
    with transaction():
        rows = without_payload().filter(number__in=numbers).select_for_update(skip_locked=True)
        admission.admit([job for job in rows if job.phase == Phase.SENT])
