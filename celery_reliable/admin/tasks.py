from typing import Any

from django.http import HttpRequest

from ..reports import figures
from .base import ReportAdmin

_LISTED = 500


class TasksAdmin(ReportAdmin):
    def read(self, request: HttpRequest) -> dict[str, Any]:
        labels = {name: f"Last {name}" for name in figures.WINDOWS}
        window, views = self.choose(request, "window", labels)
        reading = figures.read(window)
        rows = figures.rows(reading, "task", _LISTED)
        for row in rows:
            row.update(figures.in_words(row), has_failures=bool(row["failed_attempts"]))
            if row["task"] != figures.OTHERS:
                row["url"] = self.url("job_changelist", task=row["task"])
                row["errors_url"] = self.url("errors_changelist", task=row["task"])
        return {"rows": rows, "views": views, "coverage": figures.coverage(figures.period(reading))}
