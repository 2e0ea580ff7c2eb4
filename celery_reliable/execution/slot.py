"""What an attempt needs from the worker in which it runs."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ..broker.after_commit import after_success, dispatch_next
from ..db.retries import retry_while_down
from ..integrations.protocols import App
from ..ledger import attempts, claims, follow_ups, gates
from ..ledger.attempts import Success
from ..ledger.claims import Claim, ClaimRequest
from ..ledger.limits import starts
from ..ledger.limits.starts import Start
from ..models import Job, State

logger = logging.getLogger("celery_reliable")

#: A job's claim, or the job whose follow-up is claimed.
Claimed = Claim | Job


class Slot:
    """A place in a pool, for one message."""

    def claim(self) -> Claimed | None:
        """None if the message has nothing to run."""
        raise NotImplementedError

    def succeed(self, success: Success, *, wait: bool) -> bool:
        """Have it recorded. False if the claim is lost, which only those who `wait` can learn."""
        raise NotImplementedError

    def succeeded(self, claim: Claim) -> None:
        """The attempt has recorded its own success."""
        raise NotImplementedError

    def body_begins(self, claim: Claim) -> None:
        """Comes just before the body."""

    def is_worker_stopping(self) -> bool:
        """Cheap enough to ask between any two items."""
        return False

    def body_ended(self, *, succeeded: bool) -> None:
        """Comes before any write of the attempt's own that ends the claim."""

    def waiting(self) -> AbstractContextManager[object]:
        """A block that waits for the ledger, and so does not count against a time limit."""
        return nullcontext()

    def abandon(self, error: BaseException) -> bool:
        """The attempt has not recorded how it ended. True if `error` is to go no further."""
        return False

    def close(self) -> None:
        """All is done, and recorded or passed on."""


class SoleSlot(Slot):
    """With no worker around it, as in a test's own thread."""

    def __init__(self, app: App, request: ClaimRequest, *, follow_up: bool) -> None:
        self.app, self.request, self.follow_up = app, request, follow_up

    def claim(self) -> Claimed | None:
        claimed = claim_alone(self.app, self.request, follow_up=self.follow_up)
        if isinstance(claimed, Claim) and gates.counts_starts(claimed.kinds):
            retry_while_down(partial(starts.record, [Start(claimed.number, claimed.token, 0)]))
        return claimed

    def succeed(self, success: Success, *, wait: bool) -> bool:
        return succeed_alone(self.app, success)

    def succeeded(self, claim: Claim) -> None:
        after_success(self.app, [claim])


def claim_alone(
    app: App,
    request: ClaimRequest,
    *,
    follow_up: bool,
    may_run_apart: Callable[[], bool] = lambda: True,
    before_try: Callable[[], None] = lambda: None,
) -> Claimed | None:
    """For one job, whatever has to be asked or waited for. Raises if that takes over a lease."""
    if follow_up:
        return retry_while_down(partial(follow_ups.claim, request), request.lease)

    def claim() -> list[Claim | Job | None]:
        before_try()
        return claims.claim([request], may_run_apart)

    (found,) = retry_while_down(claim, request.lease)
    if isinstance(found, Claim):
        return found
    dispatch_next(app, found)
    return None


def succeed_alone(app: App, success: Success, patience: float = math.inf) -> bool:
    claim = success.claim
    if recorded := retry_while_down(
        lambda: bool(attempts.succeed([success])) or has_succeeded(claim), patience
    ):
        after_success(app, [claim])
    else:
        stand_down(app, claim, patience)
    return recorded


def has_succeeded(claim: Claim) -> bool:
    """The answer to a commit may have been lost."""
    return attempts.state_under(claim) == State.SUCCEEDED


def stand_down(app: App, claim: Claim, patience: float = math.inf) -> None:
    """The lease was lost, or the job cancelled."""
    job = retry_while_down(partial(attempts.stand_down, claim), patience)
    logger.info("Job %r was taken over or cancelled, so this attempt is void", claim.job_id)
    dispatch_next(app, job)
