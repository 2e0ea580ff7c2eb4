"""The traceback that Celery's tracer keeps of an attempt that did not succeed."""

import sys
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.app import trace

from ..policy.text import own_frames
from .state import get_current_task


class _FromOwnFrames(ExceptionInfo):  # type: ignore[misc]
    def __init__(self, exc_info: Any = None, internal: bool = False) -> None:
        kind, error, frames = exc_info or sys.exc_info()
        task = get_current_task()
        if error and task and task.request.get("reliable_attempt"):
            frames = own_frames(error) or frames
        super().__init__((kind, error, frames), internal)


def leave_out_plumbing() -> None:
    """Copying, formatting and pickling the tracer's own frame takes a third of a failed attempt."""
    trace.ExceptionInfo = _FromOwnFrames
