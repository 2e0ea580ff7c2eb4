import shlex
from typing import Any

from django.http import HttpRequest
from django.utils.http import urlencode

from ..db.clock import database_now
from ..reports import errors, periods
from ..reports.words import clock, relative
from . import actions
from .base import ReportAdmin, may, sees_data

_LISTED = 200
_PERIODS = {"all": "All that is kept", "7d": "Last week", "1d": "Last day", "1h": "Last hour"}


class ErrorsAdmin(ReportAdmin):
    def read(self, request: HttpRequest) -> dict[str, Any]:
        period, views = self.choose(request, "since", _PERIODS)
        since, now = None if period == "all" else periods.past(period)(), database_now()
        task = request.GET.get("task", "").replace("\0", "") or None
        report = errors.read(since, _LISTED, task=task, show_data=sees_data(request))
        for row in report["groups"]:
            group = {
                name: row[name] for name in ("task", "error", "place") if row[name] is not None
            }
            row.update(
                {name: (relative(row[name], now), clock(row[name])) for name in errors.SEEN},
                count=f"{row['count']:,}",
                job=row["job"] and self.url("job_change", row["job"]),
                gave_up_text=f"{row['gave_up']:,}{'+' * report['gave_up_is_capped']}",
                url=self.url("job_changelist", state="gave_up", **group),
            )
            if may(request, "retry_job") and row["gave_up"] > actions.BULK_LIMIT:
                options = (f"--{name}={shlex.quote(value)}" for name, value in group.items())
                row["command"] = f"reliable_jobs retry --state=gave_up {' '.join(options)}"
            row["may_retry"] = may(request, "retry_job") and row["can_be_retried"]
        if task:
            also = urlencode({"task": task})
            views = [(text, f"{url}&{also}", is_on) for text, url, is_on in views]
        return {
            "rows": report["groups"],
            "notes": errors.coverage(report),
            "views": views,
            "task": task,
            "retry": actions.RETRY.name,
            "here": request.get_full_path(),
        }
