"""A worker's claims, from when they are made until a slot starts on them or they are given back."""

import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from django.db import Error

from ..broker.after_commit import dispatch_next
from ..db.connections import UNAVAILABLE
from ..db.retries import retry_while_down
from ..execution.slot import Claimed, claim_alone
from ..integrations.protocols import App
from ..ledger import recovery
from ..maintenance.background import BackgroundTasks
from ..models import Job
from ..policy import pace
from .foreign import report_if_foreign
from .holdings import Holding, Holdings, Offer

logger = logging.getLogger("celery_reliable")


class Offers:
    def __init__(self, app: App, holdings: Holdings, background: BackgroundTasks) -> None:
        self.app, self.holdings, self.background = app, holdings, background
        self.tokens = map(f"{os.urandom(8).hex()}{{:016x}}".format, itertools.count())
        #: The one job here that has to run apart.
        self.apart: Holding | None = None
        self.choosing = threading.Lock()

    def get(self, holding: Holding, claim_with_others: Callable[[Holding], None]) -> Offer | None:
        """For a slot that waits. After a lease without the database, it gets none."""
        lease = holding.claim_request.lease
        if not holding.turn.acquire(timeout=lease):
            return None
        try:
            return self._get(holding, claim_with_others)
        except Error as error:
            line = "Job %r could not be claimed, and will be sent again: %r"
            logger.warning(line, holding.claim_request.job_id, error)
            return None
        finally:
            holding.turn.release()

    def _get(self, holding: Holding, claim_with_others: Callable[[Holding], None]) -> Offer | None:
        if offer := holding.offer:
            if time.monotonic() < offer.start_by:
                return offer
            if not self.holdings.withdraw(holding):  # its slot told of its start just in time
                return offer._replace(start_by=math.inf)
            self._give_back(holding, holding.claim_request.lease)
        follow_up = bool(holding.mark.get("follow_up"))
        if not follow_up:
            claim_with_others(holding)
        if holding.claim:
            return holding.offer
        self.may_have_claimed(holding)
        request, tries = holding.claim_request, [time.monotonic()]
        if found := claim_alone(
            self.app,
            request,
            follow_up=follow_up,
            may_run_apart=partial(self._take_place_apart, holding),
            before_try=lambda: tries.append(time.monotonic()),  # its lease runs from the last
        ):
            self.claimed(holding, found, tries[-1], ahead=False)
        else:
            self.holdings.set_offer(holding, None)
            self.background.add(partial(report_if_foreign, request.job_id, holding.mark))
        return holding.offer

    def claimed(self, holding: Holding, claimed: Claimed, sent_at: float, *, ahead: bool) -> None:
        request, holding.renewed_at = holding.claim_request, sent_at
        life = pace.LIFE if ahead else max(request.lease / 4, pace.LIFE)
        self.holdings.set_offer(holding, Offer(claimed, request.token, time.monotonic() + life))

    def may_have_claimed(self, holding: Holding) -> None:
        """No answer has come. Unless one does, the claim is given back in case it was made."""
        self.holdings.set_offer(holding, Offer(None, holding.claim_request.token, -math.inf))

    def _take_place_apart(self, holding: Holding) -> bool:
        with self.choosing:
            other = self.apart
            if other and other is not holding and other.offer and other.key in self.holdings.all:
                return False
            self.apart = holding
            return True

    def give_back_unstarted(self, now: float) -> None:
        """Those whose time is up, so that other workers can have them."""
        for holding in list(self.holdings.offered.values()):
            if (offer := holding.offer) and offer.start_by < now and holding.turn.acquire(False):
                if holding.offer is offer and self.holdings.withdraw(holding):
                    self.background.add(partial(self._give_back_and_send, holding))
                else:
                    holding.turn.release()

    def _give_back_and_send(self, holding: Holding) -> bool:
        job = None
        try:
            job = self._give_back(holding, patience=0)
        except UNAVAILABLE:
            return True
        except Exception:  # its lease will run out
            logger.exception("The claim of job %r cannot be undone", holding.claim_request.job_id)
            self.holdings.set_offer(holding, None)
        holding.turn.release()
        if job:
            logger.info("Job %r did not get a slot in time, and is offered to all workers", job.id)
        dispatch_next(self.app, job)
        return False

    def _give_back(self, holding: Holding, patience: float) -> Job | None:
        request = holding.claim_request
        job = retry_while_down(partial(recovery.give_back, request.job_id, request.token), patience)
        # This message may still claim the job, and nothing that is late must undo that.
        holding.claim_request = request._replace(token=next(self.tokens))
        self.holdings.set_offer(holding, None)
        return job
