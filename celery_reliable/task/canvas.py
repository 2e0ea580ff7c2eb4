"""Looking inside signatures, which may have been serialised to plain dicts."""

from collections.abc import Iterator
from typing import Any

#: Celery's count of the replacements that led to a call, as an option and as a header.
NESTING = "replaced_task_nesting"


def steps_with_id(canvas: Any, job_id: str) -> Iterator[dict[str, Any]]:
    """The tasks that will have this id, among all that a signature or a list of them leads to."""
    if not isinstance(canvas, dict):
        for part in canvas or ():
            yield from steps_with_id(part, job_id)
        return
    options = canvas.get("options") or {}
    if canvas.get("subtask_type") in ("chain", "group", "chord"):
        parts = [canvas["kwargs"].get(name) for name in ("tasks", "header", "body")]
        yield from steps_with_id(parts, job_id)
    elif options.get("task_id") == job_id:
        yield canvas
    yield from steps_with_id([options.get("chain"), options.get("chord")], job_id)
