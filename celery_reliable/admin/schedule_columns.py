"""What the schedules' pages show of a row."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from django.contrib import admin
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.text import Truncator

from ..db.clock import database_now
from ..integrations.state import get_current_app
from ..models import Schedule, Skip
from ..reports import arguments
from ..reports import schedules as reports
from ..reports.words import clock, error_text, relative
from ..scheduling.checking import unknown_task
from .base import LedgerAdmin, badge, may, sees_data


class ScheduleColumns(LedgerAdmin):
    @admin.display(description="Next five fires")
    def preview(self, row: Schedule) -> str:
        try:
            lines = preview_of(row)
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
            faults.append(unknown_task(get_current_app(), row.task.strip()))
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
            link = self.url("job_change", job.id)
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


def _masked(row: Schedule) -> tuple[str, str, str]:
    return arguments.of_schedule(row.task, row.args, row.kwargs, row.options)


def may_see_data(request: HttpRequest) -> bool:
    return sees_data(request) or may(request, "change_schedule")


def prepare(request: HttpRequest, rows: Sequence[Any]) -> None:
    """Add to rows what their columns show, and take away what this person may not see."""
    reports.bring_up_to_date(rows)
    jobs, show_data = reports.last_jobs(rows), may_see_data(request)
    for row in rows:
        row.last_job = jobs.get(row.pk)
        row.last_error = error_text(row.last_error, show_data=show_data)
        if not may(request, "change_schedule"):
            row.name = str(row)


def _shown(row: Schedule) -> Any:
    return getattr(row, "shown", row)


def preview_of(row: Schedule) -> list[str]:
    return list(reports.preview_lines(row, reports.preview(row, 5, database_now())))
