"""A canvas may be applied any number of times.

Celery leaves ids on the canvas that it applies, and uses them again the next time. A plain task
runs all the same, but to the ledger that would be one call sent twice. So Celery gets a copy.
"""

import functools
from collections.abc import Callable
from typing import Any

from celery import Task, canvas

from .canvas import copied, is_lazy, parts_and_links
from .kinds import is_reliable


def apply_copies() -> None:
    for kind in (canvas._chain, canvas.group, canvas.chord):
        kind.apply_async = _on_a_copy(kind.apply_async)
    replace = Task.replace

    @functools.wraps(replace)
    def replace_with_a_copy(self: Any, sig: Any) -> Any:
        return replace(self, copied(sig) if _may_make_jobs(self.app, sig) else sig)

    Task.replace = replace_with_a_copy


def _on_a_copy(apply_async: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply_async)
    def on_a_copy(self: Any, *args: Any, **options: Any) -> Any:
        body = (args[1] or {}).get("body") if args[1:] and isinstance(self, canvas.chord) else None
        if _may_make_jobs(self.app, [self, body]):
            self = copied(self)
        return apply_async(self, *args, **options)

    return on_a_copy


def _may_make_jobs(app: Any, part: Any) -> bool:
    if not isinstance(part, dict):
        return is_lazy(part) or any(_may_make_jobs(app, each) for each in part or ())
    # A task that is not known here may be a reliable one where it runs.
    task = app.tasks.get(part["task"])
    if task is None or is_reliable(task):
        return True
    return _may_make_jobs(app, parts_and_links(part))
