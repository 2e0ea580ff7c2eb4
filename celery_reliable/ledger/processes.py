"""Which sweepers and beats are alive."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache
from importlib import metadata
from typing import TypedDict

from django.db.models import Q, QuerySet

from ..conf import settings
from ..db.clock import Now
from ..models import Job, Phase, Process
from ..models.base import MAX_NAME
from . import follow_ups

#: Seconds between an idle process's reports.
REPORT_EVERY = 5


class About(TypedDict, total=False):
    #: "worker", "beat" or "sweeper". The rest is a worker's.
    role: str
    version: str
    pool: str
    can_stop: bool
    slots: int
    #: Those that it consumes, so none once it is stopping.
    queues: list[str]
    is_stopping: bool
    #: How many plain tasks it runs, and the name, id and start of the oldest few.
    plain_count: int
    plain: list[tuple[str, str, float]]


@cache
def version() -> str:
    with suppress(metadata.PackageNotFoundError):  # it was copied, and not installed
        return metadata.version("celery-reliable")
    return ""


def silence_limit() -> float:
    return max(settings().lease, 2 * REPORT_EVERY)


def living(kind: str) -> QuerySet[Process]:
    return Process.objects.filter(kind=kind, gone=False, seen_at__gt=Now(-silence_limit()))


def pool_that_cannot_stop(worker: str) -> str | None:
    """The pool of the living workers with this name, if none of them can end a body."""
    abouts = living(Process.SWEEPER).filter(name=worker).values_list("about", flat=True)
    pools = [it["pool"] if it and it.get("can_stop") is False else None for it in abouts]
    return str(pools[0]) if pools and all(pools) else None


def report(
    process_id: str, kind: str, name: str, holding: list[str], about: About | None = None
) -> None:
    """Without `about`, what it last said stays."""
    fields = {"seen_at": Now(), "holding": holding, "gone": False}
    if about:
        fields["about"] = about | {"version": version()}
    if not Process.objects.filter(pk=process_id).update(**fields):
        fields |= {"kind": kind, "name": name[:MAX_NAME], "started_at": Now()}
        Process.objects.create(id=process_id, **fields)


def leave(process_id: str) -> None:
    Process.objects.filter(pk=process_id).update(gone=True, seen_at=Now(), stopped_at=Now())


def remove_dead() -> Iterator[None]:
    """A worker may have died between a job's success and storing its result: store those again."""
    silent = Process.objects.filter(gone=False, seen_at__lt=Now(-silence_limit()))
    for process in silent:
        margin = timedelta(seconds=1)
        window = (
            process.seen_at - margin,
            process.seen_at + timedelta(seconds=REPORT_EVERY) + margin,
        )
        last = Q(phase=Phase.SUCCEEDED, wake_at__range=window)
        for among in (last, Q(id__in=process.holding)) if process.kind == Process.SWEEPER else ():
            jobs = Job.objects.filter(among, worker=process.name, stored_result__isnull=False)
            jobs = jobs.filter(stored_rules__contains='"watched"')  # no other has a backend
            for number in list(jobs.values_list("number", flat=True)):
                follow_ups.owe_result_of(number)
                yield
        silent.filter(pk=process.pk).update(gone=True)
