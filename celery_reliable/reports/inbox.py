"""Calls that were written in SQL, and that no sweeper has made jobs of yet."""

from datetime import datetime
from typing import Any

from ..ledger.inbox import open_rows


def backlog(now: datetime, cap: int | None) -> dict[str, Any]:
    """How many rows there are, up to `cap`, and for how long the first of them has waited.

    Not those of an unknown task: each has a job, which is reported if it is overdue.
    """
    first = open_rows().order_by("id").values_list("inserted_at", flat=True).first()
    if first is None:
        return {"rows": 0, "seconds": 0}
    rows = open_rows().values("id")[:cap].count()
    return {"rows": rows, "seconds": max((now - first).total_seconds(), 0)}
