"""Publishing at once what a change has made due. If that fails, the sweeper does it."""

import logging
from collections.abc import Callable
from functools import partial

from ..db.connections import private
from ..integrations.protocols import App
from ..models import Job
from . import dispatch

logger = logging.getLogger("celery_reliable")


def dispatch_next(app: App, job: Job | None) -> None:
    if job:
        _best_effort(partial(dispatch.after_change, app, job))


def pass_turn(app: App, line: str) -> None:
    _best_effort(partial(dispatch.pass_turn, app, line))


def send_now(app: App, job_id: str) -> None:
    _best_effort(partial(dispatch.send_due, app, [job_id]))


def _best_effort(step: Callable[[], object]) -> None:
    try:
        with private():
            step()
    except Exception as error:
        logger.warning("Leaving the next step to the sweeper: %r", error)
