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
        WHERE job = %s AND EXISTS (SELECT 1 {claimed.sql})"""
    into = f"""INTO celery_reliable_report ({", ".join(columns)}, job, reported_at)
        SELECT {marks(values)}, %s, {{now}} {claimed.sql}"""
    params = [*values, fence.number, *claimed.params]
    first_that_writes([Statement(sql, params) for sql in (update, dialect().insert_ignoring(into))])
