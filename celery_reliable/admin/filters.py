"""The lists' filters. None of them reads the whole job table to list its choices."""

from collections.abc import Callable, Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.exceptions import DisallowedModelAdminLookup
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator

from ..ledger.states import CLAIMED
from ..models import Job, Key, Kind, Schedule
from ..reports import errors, overview, pauses, periods, waiting
from ..reports import jobs as reports
from . import gate_links
from .base import sees_data

#: A filter lists so many tasks or queues.
CHOICES = 200


class _Filter(admin.SimpleListFilter):
    template = "admin/celery_reliable/filter.html"
    parameter_name: str
    #: Text boxes below the choices: the label of each query parameter.
    inputs: dict[str, str] = {}
    #: Further query parameters that only links set.
    also: tuple[str, ...] = ()
    placeholder = note = error = ""

    def has_output(self) -> bool:
        return bool(self.lookup_choices or self.value())  # or Django would ignore the value

    def expected_parameters(self) -> list[str | None]:
        return [self.parameter_name, *self.inputs, *self.also]

    def choices(self, changelist: Any) -> Iterator[Any]:
        own = dict.fromkeys(self.expected_parameters())
        self.boxes = [(n, label, changelist.params.get(n, "")) for n, label in self.inputs.items()]
        self.kept = [item for item in changelist.params.items() if item[0] not in own]
        typed = any(value for name, _, value in self.boxes if name != self.parameter_name)
        for value, label in [(None, "All"), *self.lookup_choices]:
            yield {
                "selected": value == self.value() and not typed,
                "query_string": changelist.get_query_string(own | {self.parameter_name: value}),
                "display": label,
            }

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        if (value := self.value()) is None:
            return queryset
        try:
            return self.narrow(queryset, value)
        except (KeyError, ValueError) as error:
            raise IncorrectLookupParameters(error) from None

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        values = list(reports.distinct(self.parameter_name, CHOICES + 1))
        if len(values) > CHOICES:
            self.note = f"Only the first {CHOICES} are listed."
            self.inputs = {self.parameter_name: "Whole name"}
        return [(value, value) for value in values[:CHOICES]]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return jobs.filter(**{self.parameter_name: value.replace("\0", "")})


class StateFilter(_Filter):
    """The list shows its choices as views, above the jobs."""

    title = parameter_name = "state"
    template = "admin/celery_reliable/no_filter.html"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return list(reports.STATES.items())

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return reports.in_state(jobs, value)


class _TimeFilter(_Filter):
    within: Callable[..., Q]
    placeholder = "2027-01-31 09:30, or 2h"

    def __init__(self, request: HttpRequest, params: dict[str, Any], *args: Any) -> None:
        super().__init__(request, params, *args)
        self.typed = {name: params.pop(name)[-1] for name in self.inputs if name in params}

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [
            *(("1h", "last hour"), ("1d", "last day"), ("7d", "last week")),
            *(("over-1d", "over a day ago"), ("over-7d", "over a week ago")),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        texts = {name.rpartition("_")[2]: text for name, text in self.typed.items() if text.strip()}
        try:
            bounds = {bound: periods.past(text)() for bound, text in texts.items()}
        except ValueError as error:
            self.error = str(error)
            return queryset.none()  # and not every job, which an action might then be given
        jobs = super().queryset(request, queryset)
        return jobs.filter(self.within(**bounds)) if bounds else jobs

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        bound = "before" if value.startswith("over-") else "since"
        return jobs.filter(self.within(**{bound: periods.past(value.removeprefix("over-"))()}))


class EndedFilter(_TimeFilter):
    title, parameter_name = "time ended", "ended"
    inputs = {"ended_since": "Since", "ended_before": "Before"}
    within = staticmethod(periods.ended)


class EnqueuedFilter(_TimeFilter):
    title, parameter_name = "time enqueued", "enqueued"
    inputs = {"enqueued_since": "Since", "enqueued_before": "Before"}
    within = staticmethod(periods.enqueued)


class TaskFilter(_Filter):
    title = parameter_name = "task"


class QueueFilter(_Filter):
    title = parameter_name = "queue"


class TagFilter(_Filter):
    """Only for those who may see tags."""

    title = parameter_name = "tag"
    inputs = {"tag": "Whole tag"}

    def has_output(self) -> bool:
        return True

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return []

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return reports.tagged(jobs, value) if value.strip() else jobs


class HeldFilter(_Filter):
    """Shown only when the overview has linked here."""

    title, parameter_name = "what holds it", "held_by"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        value = self.value() or ""
        label, self.held = _holder(value, show_data=sees_data(request)) if value else ("", None)
        return [(value, Truncator(label).chars(100))] if label else []

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return jobs.none() if self.held is None else jobs.filter(number__in=self.held.values("job"))


def _holder(link_name: str, *, show_data: bool) -> tuple[str, QuerySet[Key] | None]:
    """The gate's name, and the keys of the jobs that it holds."""
    if key := gate_links.find_key(link_name):
        text = reports.key_text(key.text, show_data=show_data)
        return f"{waiting.NAMES[Kind(key.kind)]} {text}", waiting.waiting_at(key)
    if pause := gate_links.find_pause(link_name):
        return f"pause of the {pauses.title(pause, show_data=show_data)}", pauses.held_by(
            [pause.pk]
        )
    if breaker := gate_links.find_open(link_name):
        text = reports.key_text(breaker.key, show_data=show_data)
        return f"breaker {text}", overview.held_by([breaker.pk])
    return "", None


class WorkerFilter(_Filter):
    """Shown only when the workers' page has linked here."""

    title = parameter_name = "worker"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, value) for value in filter(None, [self.value()])]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return super().narrow(jobs.filter(phase__in=CLAIMED), value)  # no index has the worker


class ErrorFilter(_Filter):
    """Shown only when the errors' page has linked here."""

    title, parameter_name, also = "last error", "error", ("place",)

    def __init__(self, request: HttpRequest, params: dict[str, Any], *args: Any) -> None:
        self.place = params.pop("place")[-1].replace("\0", "") if "place" in params else None
        if self.place is not None and not ("error" in params and sees_data(request)):
            raise DisallowedModelAdminLookup("Filtering by place not allowed")
        super().__init__(request, params, *args)

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        where = f" at {self.place}" if self.place else ""
        return [(value, f"{value}{where}") for value in filter(None, [self.value()])]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return errors.of_group(jobs, value.replace("\0", ""), self.place)


class KeyFilter(_Filter):
    """Shown only when a job's page has linked here, and only for those who may see keys."""

    title = parameter_name = "key"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        self.key = gate_links.find_key(value) if (value := self.value()) else None
        return [(str(value), Truncator(self.key.text).chars(100))] if self.key else []

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        if self.key is None:
            return jobs.none()
        alike = Key.objects.filter(digest=self.key.digest, gate=self.key.gate, kind=self.key.kind)
        return jobs.filter(number__in=alike.values("job"))


class ScheduleFilter(_Filter):
    """Shown only when a schedule's page has linked here."""

    title = parameter_name = "schedule"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        value = self.value() or ""
        is_id = value.isdecimal() and len(value) < 19
        rows = Schedule.objects.filter(pk=value) if is_id else Schedule.objects.none()
        return [(value, str(row)) for row in rows.only("name", "declared")]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return jobs.filter(schedule_id=int(value))
