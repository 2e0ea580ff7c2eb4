"""Publishing at once what a change has made due. If that fails, the sweeper does it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from ..db.retries import retry_while_down
from ..integrations.protocols import App
from ..ledger import gates
from ..ledger.claims import Claim
from ..models import Job
from . import sending

logger = logging.getLogger("celery_reliable")


def dispatch_next(app: App, job: Job | None) -> None:
    if job:
        _best_effort(partial(sending.after_change, app, job))


def may_free_others(claim: Claim) -> bool:
    """Whether its success calls for `after_success`."""
    return bool(claim.kinds and (claim.asked or gates.marks_left(claim.kinds)))


def after_success(app: App, claims: Sequence[Claim]) -> bool:
    """Returns whether any job was waiting for these."""
    if not (keyed := [claim for claim in claims if may_free_others(claim)]):
        return False
    known = not any(claim.asked or gates.is_shared(claim.kinds) for claim in keyed)
    marks = sum(gates.marks_left(claim.kinds) for claim in keyed) if known else None
    return _best_effort(partial(sending.after_end, app, [claim.number for claim in keyed], marks))


def _best_effort(step: Callable[[], object]) -> bool:
    try:
        return bool(retry_while_down(step, patience=0))
    except Exception as error:
        logger.warning("Leaving the next step to the sweeper: %r", error)
        return False
