"""Storing what a body says of itself, under its claim."""

from collections.abc import Mapping

from ..db.base import Statement
from ..db.statements import dialect, marks
from .steps import Fence, first_that_writes, under


def save(fence: Fence, columns: Mapping[str, object]) -> None:
    """Takes no lock of the job's row."""
    claimed, values = under(fence), list(columns.values())
    assignments = "".join(f"{name} = %s, " for name in columns)
    update = f"""UPDATE celery_reliable_report SET {assignments}reported_at = {{now}}
        WHERE job = %s AND EXISTS (SELECT 1 {claimed.sql}) AND closed_by <> %s"""
    into = f"""INTO celery_reliable_report ({", ".join(columns)}, job, reported_at)
        SELECT {marks(values)}, %s, {{now}} {claimed.sql}"""
    params = [*values, fence.number, *claimed.params]
    updating = Statement(update, [*params, fence.token])
    # The third is for when another connection has just made the row.
    first_that_writes([updating, Statement(dialect().insert_ignoring(into), params), updating])
