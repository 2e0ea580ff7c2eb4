from typing import Any

from django.http import HttpRequest

from ..db.clock import database_now
from ..ledger.pauses import Target
from ..reports import figures, pauses, queues
from ..reports.words import capped, relative, span
from . import gate_links
from .base import ReportAdmin, may

_LISTED, _WORKERS_NAMED = 500, 5


class QueuesAdmin(ReportAdmin):
    def read(self, request: HttpRequest) -> dict[str, Any]:
        report = queues.read(now := database_now())
        rows, back = report["queues"][:_LISTED], request.get_full_path()
        for row in rows:
            name, pause, oldest = row["queue"], row["pause"], row["oldest_due"]
            row.update(
                words=figures.in_words(row) | {"waiting": queues.waiting_in_words(row)},
                url=self.url("job_changelist", queue=name),
                is_stranded=queues.is_stranded(row),
                named=row["workers"][:_WORKERS_NAMED],
                unnamed=len(row["workers"][_WORKERS_NAMED:]),
            )
            if oldest:
                oldest.update(url=self.url("job_change", oldest["id"]), age=span(oldest["seconds"]))
            switch = "Pause", self.url("pause_add", queue=name, back=back)
            if pause:
                link_name = gate_links.name(Target("queue", name).id)
                switch = "Resume", self.url("pause_resume", link_name, back=back)
                pause.update(
                    ago=relative(pause["paused_at"], now),
                    held=capped(pause["held"], pauses.MOST_HELD),
                    url=self.url("job_changelist", held_by=link_name),
                )
            row["switch"] = switch if may(request, "pause_jobs") else None
        return {
            "rows": rows,
            "more": len(report["queues"]) - len(rows),
            "coverage": figures.coverage(report),
            "workers_url": self.url("workers_changelist"),
        }
