"""Publishing at once what a change has made due. If that fails, the sweeper does it."""

import logging
from collections.abc import Callable
from functools import partial

from ..db.connections import private
from ..integrations.protocols import App
from ..ledger.claims import Claim
from ..ledger.gates import among
from ..models import Job
from . import sending

logger = logging.getLogger("celery_reliable")


def dispatch_next(app: App, job: Job | None) -> None:
    if job:
        _best_effort(partial(sending.after_change, app, job))


def after_success(app: App, claim: Claim) -> None:
    if claim.kinds and (claim.asked or any(gate.marks_each_end for gate in among(claim.kinds))):
        _best_effort(partial(sending.after_end, app, claim.number, claim.kinds, asked=claim.asked))


def _best_effort(step: Callable[[], object]) -> None:
    try:
        with private():
            step()
    except Exception as error:
        logger.warning("Leaving the next step to the sweeper: %r", error)
