from copy import copy
from secrets import token_hex
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.utils.html import format_html

from .. import operations
from ..db.clock import database_now
from ..models import Schedule
from ..models.schedule_definition import TIMING_FIELDS
from ..policy.keys import digest
from ..reports import schedules as reports
from ..reports.words import counted, error_text
from ..scheduling.checking import unknown_task
from .base import may
from .schedule_columns import ScheduleColumns, may_see_data, prepare, preview_of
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
        prepare(request, self.result_list)


class ScheduleAdmin(ScheduleColumns):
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
            prepare(request, [row.shown])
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
            if not may_see_data(request):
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
            return JsonResponse({"lines": preview_of(form.instance), "valid": True})
        lines = [f"{name}: {' '.join(map(str, errors))}" for name, errors in form.errors.items()]
        return JsonResponse({"lines": lines, "valid": False})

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
                cause = error_text(str(refusal), show_data=may_see_data(request))
                self.message_user(request, f"{row} was not run: {cause}", messages.ERROR)
            else:
                self.log_change(request, row, f"Run now, as job {job_id}.")
                link = self.url("job_change", job_id)
                self.message_user(
                    request, format_html('{} was sent as <a href="{}">a job</a>.', row, link)
                )
