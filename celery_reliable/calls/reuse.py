"""A canvas may be applied any number of times.

Celery leaves ids on the canvas that it applies, and uses them again the next time. A plain task
runs all the same, but to the ledger that would be one call sent twice. So Celery gets a copy.
"""

from typing import Any

from ..integrations.canvas import is_lazy
from ..integrations.protocols import App
from .canvas import copied, parts_and_links
from .kinds import is_reliable


def copy_if_it_makes_jobs(app: App, canvas: Any, body: Any) -> Any:
    return copied(canvas) if _may_make_jobs(app, [canvas, body]) else canvas


def _may_make_jobs(app: App, part: Any) -> bool:
    if not isinstance(part, dict):
        return is_lazy(part) or any(_may_make_jobs(app, each) for each in part or ())
    # A task that is not known here may be a reliable one where it runs.
    task = app.tasks.get(part["task"])
    if task is None or is_reliable(task):
        return True
    return _may_make_jobs(app, parts_and_links(part))
