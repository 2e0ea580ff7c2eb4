"""The parts of a job's page that tell what its body has recorded, reported and returned."""

from datetime import datetime
from typing import Any

from django.http import HttpRequest
from django.utils.http import urlencode

from ..models import Job
from ..policy.keys import digest
from ..reports import steps
from ..reports.words import clock
from .base import LedgerAdmin, sees_data

#: The query parameter: how many of the latest steps to leave out.
_SKIP = "skip"


def context(admin: LedgerAdmin, request: HttpRequest, job: Job, now: datetime) -> dict[str, Any]:
    if not sees_data(request):
        return {"step_count": job.steps.count()}
    given = request.GET.get(_SKIP, "")
    skip = int(given) if given.isdecimal() and len(given) < 10 else 0
    found = steps.read(job, now, listed=steps.LISTED, skip=skip)
    for step in found["steps"]:
        goes_on = step["status"] in ("sleeping", "waiting") and step["until"]
        step.update(recorded=clock(step["recorded_at"]), ends=goes_on and clock(step["until"]))
    return found | {
        "tags": _tag_links(admin, job, found["tags"]),
        "progress": found["progress"] and _bar(found["progress"]),
        "step_pages": _pages(request, found["step_count"], len(found["steps"]), skip),
    }


def _tag_links(admin: LedgerAdmin, job: Job, tags: list[str]) -> list[tuple[str, str | None]]:
    """None for a tag that is shown masked, as that text would find nothing."""
    whole = set(job.tag_rows.values_list("digest", flat=True)) if tags else set()
    return [(t, admin.url("job_changelist", tag=t) if digest(t) in whole else None) for t in tags]


def _bar(progress: dict[str, Any]) -> dict[str, str]:
    done, total = progress["done"], progress["total"]
    # As text, because a locale's decimal comma is not HTML.
    share = f"{min(done / total, 1):.3f}" if total else ""
    return {"text": steps.progress_text(progress), "share": share}


def _pages(request: HttpRequest, count: int, shown: int, skip: int) -> dict[str, Any] | None:
    if shown == count:
        return None
    last = max(count - skip, 0)
    links = [("Earlier", skip + shown)] * (last > shown)
    links += [("Later", max(min(skip, count) - steps.LISTED, 0))] * (skip > 0)
    which = f"Steps {last - shown + 1:,} to {last:,}" if shown else "None"
    kept: dict[str, Any] = request.GET.dict()
    return {
        "text": f"{which} of {count:,}.",
        "links": [(label, f"?{urlencode(kept | {_SKIP: number})}") for label, number in links],
    }
