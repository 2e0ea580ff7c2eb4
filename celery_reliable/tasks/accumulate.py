"""Celery's own ``accumulate`` is a plain task, so a chain would end if its worker died in it."""

from typing import Any

from ..calls.chords import ACCUMULATE
from .decorator import reliable_task


@reliable_task(name=ACCUMULATE, retry_on=())
def accumulate(results: Any) -> Any:
    return results
