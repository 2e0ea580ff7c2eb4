from collections.abc import Sequence
from copy import copy
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any
from uuid import UUID

from celery import current_app
from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.utils.html import format_html, format_html_join
from django.utils.text import Truncator

from .. import operations
from ..db.clock import database_now
from ..models import Schedule, Skip
from ..models.schedule import TIMING_FIELDS
from ..policy.keys import digest
from ..reports import arguments
from ..reports import schedules as reports
from ..reports.words import clock, counted, error_text, relative
from ..scheduling.checking import unknown_task
from .base import LedgerAdmin, badge, may, sees_data
from .schedule_filters import HealthFilter, OriginFilter
from .schedule_form import ScheduleForm

_MOST_NOTES = 10
_STATUS = ("standing", "next_fire", "last_fire", "runs", "full_error", "its_jobs", "skipped")


class OnceForm(ActionForm):
    #: Names this copy of the page, so that a double click is one action.
    page = forms.CharField(widget=forms.HiddenInput, required=False, initial=token_hex, label="")


class ScheduleList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        _prepare(request, self.result_list)


class ScheduleAdmin(LedgerAdmin):
    form = ScheduleForm
    action_form = OnceForm
    list_display = ("title", "in_words", "standing", "next_fire", "last_fire", "runs")
    list_filter = ("enabled", HealthFilter, OriginFilter, "task")
    search_fields = ("name", "task", "description")
    ordering = ("name",)
    actions = ("enable", "disable", "run_now")
    readonly_fields = ("preview", *_STATUS)

    class Media:
        css = {"all": ["celery_reliable/schedules.css"]}
        js = ["celery_reliable/preview.js"]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return ScheduleList

    def get_object(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if row := super().get_object(request, *args, **kwargs):
            # A copy, because what is worked out for show must not be saved.
            row.shown = copy(row)
            _prepare(request, [row.shown])
            row.name = row.shown.name  # it differs only for those who cannot save
        return row

    def get_search_results(self, request: HttpRequest, rows: Any, term: str) -> Any:
        if not term or may(request, "change_schedule"):
            return super().get_search_results(request, rows, term)
        with_arguments = Q(declared__isnull=False, name__contains="(")
        found, _ = super().get_search_results(request, rows.exclude(with_arguments), term)
        return found | rows.filter(with_arguments, task__icontains=term), False

    def get_fieldsets(self, request: HttpRequest, obj: Schedule | None = None) -> Any:
        limits = ("both_days", "starts_at", "ends_at")
        more = (*limits, "jitter", "misfire", "overlap", "queue", "priority")
        call, options, hidden = ["args", "kwargs"], ["options"], ["opened"]
        if obj and not self.has_change_permission(request, obj):
            call, options, hidden = ["masked_args", "masked_kwargs"], ["masked_options"], []
            if not _may_see_data(request):
                call, options = ["hidden_arguments"], []
        timing = "When: give one of cron, every and at"
        if obj and obj.custom:
            timing = "When: leave cron, every and at empty, and the code decides"
        return [
            (None, {"fields": ("name", "description", "task", *call, "enabled", *hidden)}),
            (timing, {"fields": ("cron", "every", "at", "timezone", "preview")}),
            (
                "Limits, policies and routing",
                {"fields": (*more, *options), "classes": ["collapse"]},
            ),
            *([("Status", {"fields": _STATUS})] if obj else []),
        ]

    def get_readonly_fields(self, request: HttpRequest, obj: Schedule | None = None) -> Any:
        switch = "disable_schedule" if obj and obj.enabled else "enable_schedule"
        locked = ["enabled"] if obj and not may(request, switch) else []
        # The name is what ties a row to its entry in code.
        return [*self.readonly_fields, *locked, *(["name"] if obj and obj.declared else [])]

    def save_model(self, request: HttpRequest, obj: Schedule, form: Any, change: bool) -> None:
        obj.save(update_fields=form.touched if change else None)
        if note := unknown_task(form.app, obj.task):
            self.message_user(request, note, messages.WARNING)
        if change and obj.enabled and "enabled" in form.touched:
            self._warn(request, reports.after_enabling(obj, form.now))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        listed, *rest = super().get_deleted_objects(objs, request)
        notes = filter(None, map(reports.after_deleting, objs))
        return [*(format_html("<strong>{}</strong>", note) for note in notes), *listed], *rest

    def delete_model(self, request: HttpRequest, obj: Schedule) -> None:
        super().delete_model(request, obj)
        self._warn(request, reports.after_deleting(obj))

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Schedule]) -> None:
        notes = [reports.after_deleting(row) for row in queryset]
        super().delete_queryset(request, queryset)
        self._warn(request, *notes)

    def _warn(self, request: HttpRequest, *notes: str) -> None:
        said = list(filter(None, notes))
        for note in said[:_MOST_NOTES]:
            self.message_user(request, note, messages.WARNING)
        if more := said[_MOST_NOTES:]:
            self.message_user(request, f"Likewise {len(more):,} more.", messages.WARNING)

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
        switch = ["enabled"] if "enabled_shown" in request.GET else []
        form_class = forms.modelform_factory(
            Schedule,
            ScheduleForm,
            (*TIMING_FIELDS, "jitter", *switch),
            formfield_callback=lambda f: self.formfield_for_dbfield(f, request),
        )
        form = form_class(request.GET, instance=saved)
        if form.is_valid():
            return JsonResponse({"lines": _preview(form.instance), "valid": True})
        lines = [f"{name}: {' '.join(map(str, errors))}" for name, errors in form.errors.items()]
        return JsonResponse({"lines": lines, "valid": False})

    @admin.display(description="Next five fires")
    def preview(self, row: Schedule) -> str:
        try:
            lines = _preview(row)
        except ValidationError:
            lines = []
        return format_html(
            '<span id="reliable-preview" role="status" data-url="{}" data-schedule="{}">{}</span>',
            *(self.url("schedule_preview"), row.pk or "", "\n".join(lines)),
        )

    @admin.display(description="Arguments")
    def hidden_arguments(self, row: Schedule) -> str:
        return "Hidden: they need the permission to view job data, or to change schedules."

    @admin.display(description="Args")
    def masked_args(self, row: Schedule) -> str:
        return _masked(row)[0]

    @admin.display(description="Kwargs")
    def masked_kwargs(self, row: Schedule) -> str:
        return _masked(row)[1]

    @admin.display(description="Options")
    def masked_options(self, row: Schedule) -> str:
        return _masked(row)[2]

    @admin.display(description="schedule", ordering="name")
    def title(self, row: Schedule) -> str:
        return format_html(
            '<span title="{}">{}</span><br><small class="quiet">{}</small>',
            *(row.description, Truncator(row.name).chars(100), Truncator(row.task).chars(100)),
        )

    @admin.display(description="when")
    def in_words(self, row: Schedule) -> str:
        zone = "" if row.is_custom else reports.zone_of(row) or row.timezone
        words = Truncator(row.describe()).chars(150)
        return format_html('{}<br><small class="quiet">{}</small>', words, zone)

    @admin.display(description="state", ordering="enabled")
    def standing(self, row: Any) -> str:
        faults = []
        if hasattr(row, "shown"):
            row = row.shown
            faults.append(unknown_task(current_app._get_current_object(), row.task.strip()))
        else:
            faults.append(Truncator(row.last_error).chars(100))
            faults.append("unknown task" if reports.has_unknown_task(row) else "")
        notes = format_html_join(
            "", '<br><small class="reliable-fault">{}</small>', zip(filter(None, faults))
        )
        return format_html("{}{}", reports.standing(row), notes)

    @admin.display(ordering="next_fire_at")
    def next_fire(self, row: Schedule) -> str:
        row = _shown(row)
        if row.next_fire_at is None:
            return "-"
        asked = "asked again " if row.is_custom else ""
        return format_html(
            '{}<br><small class="quiet">{}{}</small>',
            clock(row.next_fire_at, reports.zone_of(row)),
            *(asked, relative(row.next_fire_at, datetime.now(UTC))),
        )

    @admin.display(ordering="last_fired_at")
    def last_fire(self, row: Schedule) -> str:
        if row.last_fired_at is None:
            return "-"
        time = clock(row.last_fired_at, reports.zone_of(row))
        if job := _shown(row).last_job:
            link = self.url("job_change", job.pk)
            return format_html('{}<br><a href="{}">{}</a>', time, link, badge(job))
        return time

    @admin.display(ordering="total_run_count")
    def runs(self, row: Schedule) -> str:
        return f"{row.total_run_count:,}"

    @admin.display(description="Last error")
    def full_error(self, row: Schedule) -> str:
        return str(_shown(row).last_error or "-")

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
        changed = list(rows.exclude(enabled=enabled).only("name", "declared"))
        count = operations.set_enabled(rows, enabled)
        for row in changed:
            self.log_change(request, row, f"{word.capitalize()}.")
        self.message_user(request, f"{counted(count, 'schedule')} {word}.")
        if enabled:
            now, ids = database_now(), {row.pk for row in changed}
            # Not `rows` again: its filter may have been on `enabled`.
            odd = Schedule.objects.filter(Q(next_fire_at=None) | Q(at__lt=now), enabled=True)
            self._warn(request, *(reports.after_enabling(r, now) for r in odd if r.pk in ids))

    @admin.action(description="Run selected schedules now", permissions=["run"])
    def run_now(self, request: HttpRequest, rows: QuerySet[Schedule]) -> None:
        page = request.POST.get("page") or token_hex()
        for row in rows:
            once = str(UUID(digest(page, str(row.pk))))
            try:
                job_id = operations.run_schedule(row, job_id=once).id
            except operations.Refused as refusal:
                cause = error_text(str(refusal), show_data=_may_see_data(request))
                self.message_user(request, f"{row} was not run: {cause}", messages.ERROR)
            else:
                self.log_change(request, row, f"Run now, as job {job_id}.")
                link = self.url("job_change", job_id)
                self.message_user(
                    request, format_html('{} was sent as <a href="{}">a job</a>.', row, link)
                )


def _masked(row: Schedule) -> tuple[str, str, str]:
    return arguments.of_schedule(row.task, row.args, row.kwargs, row.options)


def _may_see_data(request: HttpRequest) -> bool:
    return sees_data(request) or may(request, "change_schedule")


def _prepare(request: HttpRequest, rows: Sequence[Any]) -> None:
    """Add to rows what their columns show, and take away what this person may not see."""
    reports.bring_up_to_date(rows)
    jobs, show_data = reports.last_jobs(rows), _may_see_data(request)
    for row in rows:
        row.last_job = jobs.get(row.pk)
        row.last_error = error_text(row.last_error, show_data=show_data)
        if not may(request, "change_schedule"):
            row.name = str(row)


def _shown(row: Schedule) -> Any:
    return getattr(row, "shown", row)


def _preview(row: Schedule) -> list[str]:
    return list(reports.preview_lines(row, reports.preview(row, 5, database_now())))
