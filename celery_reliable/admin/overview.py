from datetime import datetime, timedelta
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.shortcuts import redirect
from django.urls import path
from django.utils import timezone

from .. import operations
from ..ledger.gates import breaker
from ..reports import overview, waits
from ..reports.jobs import key_text
from ..reports.words import capped, relative, span
from . import gate_links
from .base import ReportAdmin, may, sees_data
from .pauses import for_table

_OUTCOMES = ("gave_up", "cancelled", "succeeded")
_WIDTH, _HEIGHT = 480, 100
#: Rows of each table, after "Show more".
_EXPANDED = 2_000


class OverviewAdmin(ReportAdmin):
    def get_urls(self) -> list[Any]:
        reset = self.admin_site.admin_view(self.reset_view)
        return [
            *super().get_urls(),
            path("breakers/<slug:link_name>/reset/", reset, name="celery_reliable_breaker_reset"),
        ]

    def read(self, request: HttpRequest) -> dict[str, Any]:
        expanded = "all" in request.GET
        report = overview.read(
            overview.Limits(),
            cap=overview.COUNT_CAP,
            listed=_EXPANDED if expanded else overview.LISTED,
            show_data=sees_data(request),
        )
        now = report["now"]
        for section, page in (
            *((name, "job_change") for name in ("overdue", "long_running")),
            *((name, "job_change") for name in ("expired_leases", "failing_follow_ups")),
            *((name, "schedule_change") for name in ("broken_schedules", "late_schedules")),
        ):
            for row in report[section]:
                row.update(url=self.url(page, row["id"]), age=span(row.get("seconds", 0)))
        for row in report["failing_tasks"]:
            row["url"] = self.url("errors_changelist", task=row["task"])
        for row in report["open_breakers"]:
            link_name = gate_links.name(row["id"])
            row.update(
                url=self.url("breaker_reset", link_name),
                until=relative(row["open_until"], now),
                jobs=self.url("job_changelist", held_by=link_name),
            )
        report["pauses"] = for_table(self, request, report["pauses"], now)
        for row in report["waiting_keys"]:
            row.update(
                jobs=self.url("job_changelist", held_by=gate_links.key_name(row["id"])),
                waiting=f"{row['waiting']:,}",
            )
        for row in (report["sweepers"], report["beats"]):
            row["ago"] = (
                f"last seen {relative(row['last_seen'], now)}" if row["last_seen"] else "never seen"
            )
        states = [
            (
                state,
                state.replace("_", " "),
                capped(count, overview.COUNT_CAP),
                self.url("job_changelist", state=state),
            )
            for state, count in (report["jobs"] | {"sent": report["sent"]}).items()
            if count or state != "sent"
        ]
        report["suspended"] = [
            (
                f"{capped(count, overview.COUNT_CAP)} {waits.WAITS[name]}",
                self.url("job_changelist", state=name),
            )
            for name, count in report["suspended"].items()
            if count
        ]
        charts = [
            _chart("Last hour", "5 minutes", now, timedelta(minutes=5), 12),
            _chart("Last day", "hour", now, timedelta(hours=1), 24),
        ]
        links = {
            "gave_up_last_day": self.url("job_changelist", state="gave_up", ended="1d"),
            "without_workers": self.url("queues_changelist"),
        }
        report["warnings"] = [
            (text, links.get(name, f"#{name}")) for name, text in report["warnings"].items()
        ]
        footnotes = {
            name: {"text": overview.footnote(report, name), "link": more and not expanded}
            for name, more in report["more"].items()
        }
        report["problems"] = [(it, self._link(*it.about)) for it in report["problems"]]
        report.update(states=states, charts=charts, footnotes=footnotes)
        return report | {"may_reset": may(request, "reset_breaker")}

    def _link(self, part: str, its_id: object) -> str:
        """Where to look into a problem."""
        if part in ("sweepers", "inbox", "overdue"):
            return self.url("queues_changelist" if part == "overdue" else "workers_changelist")
        if its_id is None:
            return f"#{part}"
        return self.url("job_change" if part == "long_running" else "schedule_change", its_id)

    def reset_view(self, request: HttpRequest, link_name: str) -> Any:
        if not may(request, "reset_breaker"):
            raise PermissionDenied
        back = self.url("overview_changelist")
        state = gate_links.find_open(link_name)
        if state:  # the log entry takes its text from this too, and the admin's home page shows it
            state.key = key_text(state.key, show_data=sees_data(request))
        if state and request.method != "POST":
            title, meaning = f"Reset the breaker {state.key}?", operations.reset_breaker.__doc__
            return self.page(
                request, "confirm", title=title, verb="Reset", meaning=meaning, back=back
            )
        if state and breaker.reset(state.pk):
            self.log_change(request, state, "Reset.")
            self.message_user(request, f"The breaker {state.key} is closed.")
        else:
            self.message_user(request, "That breaker is not open.", messages.WARNING)
        return redirect(back)


def _chart(title: str, unit: str, now: datetime, step: timedelta, buckets: int) -> dict[str, Any]:
    rows = overview.outcomes(now, step, buckets)
    peak = max(sum(row[name] for name in _OUTCOMES) for row in rows)
    zone, width, bars = timezone.get_current_timezone(), _WIDTH // buckets, []
    for index, row in enumerate(rows):
        top = float(_HEIGHT)
        for name in filter(row.get, _OUTCOMES):
            height = max(row[name] / peak * (_HEIGHT - 4), 2)  # one in a million still shows
            top -= height
            since = f"{row['start'].astimezone(zone):%H:%M}"
            label = f"From {since}: {row[name]:,} {name.replace('_', ' ')}"
            # As text, because a locale's decimal comma is not SVG.
            box = {"x": index * width + 1, "width": width - 2, "y": top, "height": height}
            bars.append({"state": name, "label": label, **{k: f"{v:.1f}" for k, v in box.items()}})
    totals = [
        (name, name.replace("_", " "), f"{sum(row[name] for row in rows):,}")
        for name in reversed(_OUTCOMES)
    ]
    start = f"{rows[0]['start'].astimezone(zone):%a %H:%M}"
    return {
        "title": title,
        "bars": bars,
        "totals": totals,
        "start": start,
        "scale": f"at most {peak:,} per {unit}",
    }
