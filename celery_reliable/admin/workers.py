from typing import Any

from django.http import HttpRequest

from ..db.clock import database_now
from ..reports import workers
from ..reports.words import span
from .base import ReportAdmin

#: Of what one worker runs, so many that have run longest are named.
_NAMED = 8


class WorkersAdmin(ReportAdmin):
    def read(self, request: HttpRequest) -> dict[str, Any]:
        rows = workers.read(now := database_now())
        for row in rows:
            named = row["running"][:_NAMED]
            for each in named:
                url = each["is_job"] and self.url("job_change", each["id"])
                each.update(url=url, age=span(each["seconds"]))
            row.update(
                running=named,
                unnamed=max(row["slots_in_use"] - len(named), 0),
                url=self.url("job_changelist", state="running", worker=row["name"]),
                seen=workers.seen_in_words(row, now),
                slots=workers.slots_in_words(row),
            )
        return {"rows": rows, "none": workers.NONE}
