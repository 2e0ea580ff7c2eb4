"""Recording the attempts that ended with no word from their bodies."""

import logging
from collections.abc import Callable
from functools import partial

from celery.exceptions import TimeLimitExceeded

from ..broker.after_commit import dispatch_next
from ..calls import redaction, secrets
from ..calls.errors import describe
from ..db.connections import UNAVAILABLE
from ..execution.verdicts import judge
from ..integrations import pools
from ..integrations.protocols import App
from ..ledger import recovery
from ..maintenance.background import BackgroundTasks, unless_locked
from ..models import Job, State
from ..policy.text import Failure
from .channel import Server
from .holdings import Holding, Holdings

logger = logging.getLogger("celery_reliable")


class Stopped(Exception):
    """The worker ended the attempt, which is not the job's fault."""

    def __str__(self) -> str:
        return "its worker stopped"


class CutOff(Stopped):
    def __str__(self) -> str:
        return "its lease could not be renewed, and its key was about to pass on"


class Lost(Stopped):
    def __str__(self) -> str:
        return "it was taken over, so this attempt is void"


class Halted(Stopped):
    def __str__(self) -> str:
        return "an operator stopped it"


class Abandoned:
    def __init__(
        self,
        app: App,
        holdings: Holdings,
        server: Server | None,
        background: BackgroundTasks,
        crashed: Callable[[Job | None], None],
    ) -> None:
        self.app, self.holdings, self.server = app, holdings, server
        self.background, self.crashed = background, crashed

    def has_left(self, holding: Holding) -> bool:
        """Whether the pool process that started it has ended."""
        return bool(self.server and self.server.has_left(holding.runner))

    def add(self, holding: Holding, why: BaseException | Failure) -> None:
        """Its lease is renewed until this is recorded. Safe in a signal handler."""
        self.background.add(partial(self._begin, holding, why))

    def _begin(self, holding: Holding, why: BaseException | Failure) -> None:
        self.holdings.read()
        if holding.is_abandoned or holding.is_done:
            return
        if holding.stopped and not isinstance(why, Failure):
            why = holding.stopped[0]
        if not holding.started_at and self._is_dropped(holding):
            return
        holding.is_abandoned = True
        self.background.add(partial(self._record_when_over, holding, why))

    def _is_dropped(self, holding: Holding) -> bool:
        """A claim that it has is then given back, like any that does not start."""
        self.holdings.withdraw(holding)
        if holding.started_at:
            return False
        self.holdings.release(holding, is_done=True)
        return True

    def _record_when_over(self, holding: Holding, why: BaseException | Failure) -> bool:
        if self._may_go_on(holding, why):
            return True
        self.holdings.read()
        job = None
        try:
            if not holding.is_done:  # or its body has got to its end after all
                job = unless_locked(partial(self._record, holding, why))
        except UNAVAILABLE:
            return True
        except Exception:  # its lease will run out
            logger.exception("The end of job %r cannot be recorded", holding.claim_request.job_id)
        self.holdings.release(holding, is_abandoned=False, is_done=True)
        if job and job.state == State.PENDING and isinstance(why, Stopped):
            logger.warning("Job %r is handed back, with no attempt used, because %s", job.id, why)
        dispatch_next(self.app, job)
        self.crashed(job)
        return False

    def _may_go_on(self, holding: Holding, why: BaseException | Failure) -> bool:
        if holding.is_finishing:
            return True
        if self.server is None or holding.is_done or self.has_left(holding):
            return False
        is_killed = isinstance(why, Stopped | TimeLimitExceeded)
        # What it asked for before it died may be its success.
        is_answered = self.server.is_answering(holding.runner) and not isinstance(why, Failure)
        return is_answered or (is_killed and pools.is_alive(holding.runner))

    def _record(self, holding: Holding, why: BaseException | Failure) -> Job | None:
        job_id, token, claim = (
            holding.claim_request.job_id,
            holding.claim_request.token,
            holding.claim,
        )
        if isinstance(why, Stopped):
            job = recovery.hand_back(job_id, token, str(why))
            if claim and job is None and isinstance(why, CutOff):
                recovery.forgive(claim, holding.claim_request.worker, str(why))
            return job
        if claim and isinstance(why, TimeLimitExceeded):
            result = judge(holding.task, claim.rules, claim.attempts, why)
            if job := recovery.record_killed(job_id, token, result):
                return job
        failure = why if isinstance(why, Failure) else self._describe(holding, why)
        return recovery.record_crash(job_id, token, failure)

    def _describe(self, holding: Holding, error: BaseException) -> Failure:
        if (request := holding.request()) is None:
            return describe(error)
        call = (request.name, request.args, request.kwargs, request.request_dict)
        with redaction.hiding(lambda: secrets.of_request(self.app, *call)):
            return describe(error)
