from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.utils.html import format_html, format_html_join
from django.utils.text import Truncator

from .. import operations
from ..models import Schedule, Skip
from ..models.schedule import TIMING_FIELDS
from ..reports import arguments
from ..reports import schedules as reports
from ..reports.words import clock, counted, when
from ..scheduling.fires import unknown_task
from .base import LedgerAdmin, badge, may
from .schedule_filters import HealthFilter, OriginFilter
from .schedule_form import ScheduleForm

_STATUS = ("standing", "next_fire", "last_fire", "last_error", "its_jobs", "skipped")


class ScheduleList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        jobs = reports.last_jobs(self.result_list)
        for row in self.result_list:
            row.last_job = jobs.get(row.pk)


class ScheduleAdmin(LedgerAdmin):
    form = ScheduleForm
    list_display = ("name", "task", "in_words", "standing", "next_fire", "last_fire", "error")
    list_filter = ("enabled", HealthFilter, OriginFilter, "task")
    search_fields = ("name", "task")
    ordering = ("name",)
    actions = ("enable", "disable", "run_now")
    readonly_fields = ("preview", *_STATUS)

    class Media:
        js = ["celery_reliable/preview.js"]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return ScheduleList

    def get_fieldsets(self, request: HttpRequest, obj: Schedule | None = None) -> Any:
        limits = ("both_days", "starts_at", "ends_at")
        more = (*limits, "jitter", "misfire", "overlap", "queue", "priority", "options")
        call = ("args", "kwargs")
        if obj and not self.has_change_permission(request, obj):
            call, more = ("masked_args", "masked_kwargs"), (*more[:-1], "masked_options")
        return [
            (None, {"fields": ("name", "task", *call, "enabled")}),
            (
                "When: give one of cron, every and at",
                {"fields": ("cron", "every", "at", "timezone", "preview")},
            ),
            ("Limits, policies and routing", {"fields": more, "classes": ["collapse"]}),
            *([("Status", {"fields": _STATUS})] if obj else []),
        ]

    def get_readonly_fields(self, request: HttpRequest, obj: Schedule | None = None) -> Any:
        switch = "disable_schedule" if obj and obj.enabled else "enable_schedule"
        locked = ["enabled"] if obj and not may(request, switch) else []
        # The name is what ties a row to its entry in code.
        return [*self.readonly_fields, *locked, *(["name"] if obj and obj.declared else [])]

    def save_model(self, request: HttpRequest, obj: Schedule, form: Any, change: bool) -> None:
        obj.save()
        if note := unknown_task(form.app, obj.task):
            self.message_user(request, note, messages.WARNING)

    def get_urls(self) -> list[Any]:
        preview = self.admin_site.admin_view(self.preview_view)
        return [
            path("preview/", preview, name="celery_reliable_schedule_preview"),
            *super().get_urls(),
        ]

    def preview_view(self, request: HttpRequest) -> JsonResponse:
        if not (self.has_view_permission(request) or self.has_add_permission(request)):
            raise PermissionDenied
        key = request.GET.get("schedule", "")
        saved = Schedule.objects.filter(pk=key).first() if key.isdecimal() else None
        form_class = forms.modelform_factory(
            Schedule,
            ScheduleForm,
            TIMING_FIELDS,
            formfield_callback=lambda f: self.formfield_for_dbfield(f, request),
        )
        form = form_class(request.GET, instance=saved)
        if not form.is_valid():
            return JsonResponse(
                {
                    "lines": [f"{k}: {' '.join(map(str, v))}" for k, v in form.errors.items()],
                    "valid": False,
                }
            )
        return JsonResponse({"lines": list(_preview(form.instance)), "valid": True})

    @admin.display(description="Next five fires")
    def preview(self, row: Schedule) -> str:
        try:
            lines = list(_preview(row))
        except ValidationError:
            lines = []
        return format_html(
            '<span id="reliable-preview" role="status" data-url="{}" data-schedule="{}">{}</span>',
            *(self.url("schedule_preview"), row.pk or "", "\n".join(lines)),
        )

    @admin.display(description="Args")
    def masked_args(self, row: Schedule) -> str:
        return _masked(row)[0]

    @admin.display(description="Kwargs")
    def masked_kwargs(self, row: Schedule) -> str:
        return _masked(row)[1]

    @admin.display(description="Options")
    def masked_options(self, row: Schedule) -> str:
        return _masked(row)[2]

    @admin.display(description="when")
    def in_words(self, row: Schedule) -> str:
        zone = reports.zone_of(row) or row.timezone
        return format_html('{}<br><span class="quiet">{}</span>', row.describe(), zone)

    @admin.display(description="state", ordering="enabled")
    def standing(self, row: Schedule) -> str:
        return reports.standing(row)

    @admin.display(ordering="next_fire_at")
    def next_fire(self, row: Schedule) -> str:
        return (
            when(row.next_fire_at, datetime.now(UTC), reports.zone_of(row))
            if row.next_fire_at
            else "-"
        )

    @admin.display(ordering="last_fired_at")
    def last_fire(self, row: Schedule) -> str:
        if row.last_fired_at is None:
            return "-"
        job = row.last_job if hasattr(row, "last_job") else reports.last_jobs([row]).get(row.pk)
        time = clock(row.last_fired_at, reports.zone_of(row))
        return (
            format_html('{} <a href="{}">{}</a>', time, self.url("job_change", job.pk), badge(job))
            if job
            else time
        )

    def error(self, row: Schedule) -> str:
        return Truncator(row.last_error).chars(100)

    @admin.display(description="Jobs")
    def its_jobs(self, row: Schedule) -> str:
        return format_html(
            '<a href="{}">Jobs of this schedule</a>', self.url("job_changelist", schedule=row.pk)
        )

    @admin.display(description="Latest skips")
    def skipped(self, row: Schedule) -> str:
        zone = reports.zone_of(row)
        lines = [
            f"{clock(skip.first, zone)}: {skip.reason}"
            if skip.count == 1
            else f"{clock(skip.first, zone)} to {clock(skip.last, zone)}: "
            f"{skip.count or 'many'}, {skip.reason}"
            for skip in Skip.objects.filter(schedule=row).order_by("-id")[:10]
        ]
        return format_html_join("", "{}<br>", zip(lines)) or "-"

    def has_enable_permission(self, request: HttpRequest) -> bool:
        return may(request, "enable_schedule")

    def has_disable_permission(self, request: HttpRequest) -> bool:
        return may(request, "disable_schedule")

    def has_run_permission(self, request: HttpRequest) -> bool:
        return may(request, "run_schedule")

    @admin.action(description="Enable selected schedules", permissions=["enable"])
    def enable(self, request: HttpRequest, rows: QuerySet[Schedule]) -> None:
        self._switch(request, rows, enabled=True)

    @admin.action(description="Disable selected schedules", permissions=["disable"])
    def disable(self, request: HttpRequest, rows: QuerySet[Schedule]) -> None:
        self._switch(request, rows, enabled=False)

    def _switch(self, request: HttpRequest, rows: QuerySet[Schedule], *, enabled: bool) -> None:
        word = "enabled" if enabled else "disabled"
        for row in rows.exclude(enabled=enabled).only("name"):
            self.log_change(request, row, f"{word.capitalize()}.")
        count = operations.set_enabled(rows, enabled)
        self.message_user(request, f"{counted(count, 'schedule')} {word}.")

    @admin.action(description="Run selected schedules now", permissions=["run"])
    def run_now(self, request: HttpRequest, rows: QuerySet[Schedule]) -> None:
        for row in rows:
            try:
                job_id = operations.run_schedule(row).id
            except operations.Refused as refusal:
                self.message_user(request, f"{row.name} was not run: {refusal}", messages.ERROR)
            else:
                self.log_change(request, row, f"Run now, as job {job_id}.")
                link = self.url("job_change", job_id)
                self.message_user(
                    request, format_html('{} was sent as <a href="{}">a job</a>.', row.name, link)
                )


def _masked(row: Schedule) -> tuple[str, str, str]:
    return arguments.of_schedule(row.task, row.args, row.kwargs, row.options)


def _preview(row: Schedule) -> Iterator[str]:
    times = row.upcoming(5)
    yield f"{row.describe()} ({row.zone})"
    yield from (f"{time.astimezone(row.zone):%a} {clock(time, row.zone)}" for time in times)
    if not times:
        yield "It has no fires left."
