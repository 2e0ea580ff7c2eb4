"""The lists' filters. None of them reads the whole job table to list its choices."""

from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import QuerySet

from ..db.clock import database_now
from ..models import Job, Schedule
from ..policy.durations import to_seconds
from ..reports import jobs as reports


class _Filter(admin.SimpleListFilter):
    parameter_name: str

    def has_output(self) -> bool:
        return bool(self.lookup_choices or self.value())  # or Django would ignore the value

    def queryset(self, request: Any, queryset: QuerySet[Job]) -> QuerySet[Job]:
        if (value := self.value()) is None:
            return queryset
        try:
            return self.narrow(queryset, value)
        except (KeyError, ValueError) as error:
            raise IncorrectLookupParameters(error) from None

    def lookups(self, request: Any, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, value) for value in reports.distinct(self.parameter_name)]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return jobs.filter(**{self.parameter_name: value.replace("\0", "")})


class StateFilter(_Filter):
    title = parameter_name = "state"

    def lookups(self, request: Any, model_admin: Any) -> list[tuple[str, str]]:
        return [(state, state.replace("_", " ")) for state in reports.PHASES]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return reports.in_state(jobs, value)


class TimeFilter(_Filter):
    title, parameter_name = "time enqueued", "enqueued"

    def lookups(self, request: Any, model_admin: Any) -> list[tuple[str, str]]:
        return [
            *(("1h", "last hour"), ("1d", "last day"), ("7d", "last week")),
            *(("over-1d", "over a day ago"), ("over-7d", "over a week ago")),
        ]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        moment = database_now() - timedelta(seconds=to_seconds(value.removeprefix("over-")))
        return jobs.filter(
            **{"enqueued_at__lt" if value.startswith("over-") else "enqueued_at__gte": moment}
        )


class TaskFilter(_Filter):
    title = parameter_name = "task"


class QueueFilter(_Filter):
    title = parameter_name = "queue"


class ScheduleFilter(_Filter):
    """Shown only when a schedule's page has linked here."""

    title = parameter_name = "schedule"

    def lookups(self, request: Any, model_admin: Any) -> list[tuple[str, str]]:
        value = self.value() or ""
        rows = Schedule.objects.filter(pk=value) if value.isdecimal() else Schedule.objects.none()
        return [(value, name) for name in rows.values_list("name", flat=True)]

    def narrow(self, jobs: QuerySet[Job], value: str) -> QuerySet[Job]:
        return jobs.filter(schedule_id=int(value))
