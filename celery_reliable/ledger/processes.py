"""Which sweepers and beats are alive."""

from collections.abc import Iterator
from datetime import timedelta

from django.db.models import Q, QuerySet

from ..conf import settings
from ..db.clock import Now
from ..models import Job, Phase, Process
from ..models.base import MAX_NAME
from . import follow_ups

#: Seconds between an idle process's reports.
REPORT_EVERY = 5


def silence_limit() -> float:
    return max(settings().lease, 2 * REPORT_EVERY)


def living(kind: str) -> QuerySet[Process]:
    return Process.objects.filter(kind=kind, gone=False, seen_at__gt=Now(-silence_limit()))


def report(process_id: str, kind: str, name: str, holding: list[str]) -> None:
    fields = {"seen_at": Now(), "holding": holding, "gone": False}
    if not Process.objects.filter(pk=process_id).update(**fields):
        Process.objects.create(id=process_id, kind=kind, name=name[:MAX_NAME], **fields)


def leave(process_id: str) -> None:
    Process.objects.filter(pk=process_id).update(gone=True, seen_at=Now())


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
