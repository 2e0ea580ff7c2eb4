"""The package's part of a worker's main process."""

import atexit
import itertools
import os
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.thread import TaskPool as ThreadPool
from celery.exceptions import Retry, TimeLimitExceeded
from celery.utils.functional import maybe_list
from celery.worker import state

from ..broker.after_commit import dispatch_next
from ..broker.publisher import publisher
from ..calls import redaction, secrets
from ..calls.errors import describe
from ..calls.kinds import is_reliable
from ..conf import settings
from ..db.connections import close_djangos, close_private, retry_while_down
from ..execution import revoking
from ..execution.verdicts import judge
from ..follow_ups.chords import count_plain_members
from ..follow_ups.replay import replay
from ..integrations.protocols import WorkerRequest
from ..integrations.worker import before_revoke_is_handled
from ..ledger import attempts, dispatch, follow_ups, recovery
from ..ledger.claims import ClaimRequest
from ..ledger.rows import rules_or_safest, without_payload
from ..maintenance.background import BackgroundTasks
from ..maintenance.sweeper import Sweeper
from ..models import Job, Reason
from ..models.base import MAX_NAME
from .heartbeat import Heartbeat, Holdings
from .receiving import intercept, mark_of

_SHUTDOWN_PATIENCE = 10


class Runtime:
    def __init__(self, worker: Any) -> None:
        self.worker, self.app = worker, worker.app
        self.name = worker.hostname[:MAX_NAME]
        self.pid = os.getpid()
        self.tokens = map(f"{os.urandom(8).hex()}{{:016x}}".format, itertools.count())
        self.holdings = Holdings(worker)
        self.stopping = False
        self.running = False
        self.closing = threading.Lock()
        count_plain_members(self.app.backend)  # before the pool forks

    def start(self) -> None:
        tasks = [task for task in self.app.tasks.values() if is_reliable(task)]
        leases = [settings().lease, *(task.reliable.lease for task in tasks)]
        self.heartbeat = Heartbeat(self.holdings, min(leases))
        self.heartbeat.start()
        self.background = BackgroundTasks("reliable-background")
        self.sweeper = Sweeper(self.app, self.name, lambda: [r.id for r in self.holdings.started()])
        self.sweeper.start()
        self.running = True
        intercept(self, self.worker.consumer)
        before_revoke_is_handled(_hear_revoke)
        atexit.register(self.close)  # for a worker that ends without stopping its pool

    def pool_stopped(self) -> None:
        """Comes after every kind of shutdown, in the worker's own thread."""
        if isinstance(self.worker.pool, ThreadPool):
            # A cold shutdown leaves its bodies running, and they need their leases until they end.
            closer = threading.Thread(target=self._close_last, name="reliable-close", daemon=True)
            closer.start()
            closer.join(3)  # start_worker() fails if this thread takes ten
        else:
            self.close()
        close_djangos()

    def _close_last(self) -> None:
        self.worker.pool.executor.shutdown()
        self.close()

    def close(self) -> None:
        """End our threads and sessions. The process may go on, as a test run does."""
        if os.getpid() != self.pid:
            return
        with self.closing:
            if not self.running:
                return
            self.running, self.stopping = False, True
            for request in self.holdings.started():
                request.abandon(SystemExit())
            self.background.finish(_SHUTDOWN_PATIENCE)
            self.sweeper.stop()
            self.heartbeat.stop()
            publisher(self.app).close()
            close_private()
        atexit.unregister(self.close)

    def identity(self) -> dict[str, Any]:
        """Chosen here, so that this process can renew and recover a claim that a child makes."""
        return {"token": next(self.tokens), "worker": self.name, "pid": self.pid}

    def attempt_failed(self, request: WorkerRequest, exc_info: Any) -> None:
        """There may be a new due time, sooner than the sweeper means to look."""
        error = getattr(exc_info.exception, "exc", None)
        if isinstance(error, Retry) or isinstance(exc_info.exception, Retry):
            self.sweeper.wake()

    def abandon(self, request: WorkerRequest, error: BaseException) -> None:
        """An attempt ended with no word from its body. Record that once the body cannot go on."""
        token = request.claim_request.token
        told_to_stop = self.stopping or request.was_cancelled or _is_shutting_down()
        pid = request.worker_pid if isinstance(self.worker.pool, PreforkPool) else None
        self.holdings.lingering[token] = request

        def record() -> bool:
            killed = told_to_stop or isinstance(error, TimeLimitExceeded)
            if killed and pid and _is_alive(pid):
                return True
            try:
                job = retry_while_down(partial(self._record, request, error, told_to_stop))
            finally:
                del self.holdings.lingering[token]
            dispatch_next(self.app, job)
            self.sweeper.crashed(job)
            return False

        self.background.add(record)

    def _record(
        self, request: WorkerRequest, error: BaseException, told_to_stop: bool
    ) -> Job | None:
        job_id, token = request.id, request.claim_request.token
        if isinstance(error, TimeLimitExceeded) and (
            job := without_payload().filter(id=job_id).first()
        ):
            result = judge(request.task, rules_or_safest(job), job.attempts, error)
            if recorded := attempts.record(job_id, token, result):
                return recorded
        elif told_to_stop:
            return recovery.hand_back(job_id, token)
        call = (request.name, request.args, request.kwargs, request.request_dict)
        with redaction.hiding(lambda: secrets.of_request(self.app, *call)):
            failure = describe(error)
        return recovery.record_crash(job_id, token, failure)

    def revoke(self, task_ids: Any, revision: int | None = None) -> None:
        self.background.add(
            lambda: retry_while_down(lambda: revoking.revoke(self.app, task_ids, revision))
        )

    def postpone(self, message: Any, why: str) -> None:
        job_id, mark = message.headers["id"], mark_of(message) or {}
        if mark.get("follow_up"):
            self.sweeper.backend_tasks.add(partial(self._follow_up_unknown, job_id))
        else:
            later = partial(dispatch.postpone, job_id, Reason.UNKNOWN_TASK, why)
            self.background.add(lambda: dispatch_next(self.app, retry_while_down(later)))

    def _follow_up_unknown(self, job_id: str) -> None:
        claim_request = ClaimRequest(job_id, 0, next(self.tokens), self.name, settings().lease)
        if job := retry_while_down(lambda: follow_ups.claim(claim_request)):
            replay(self.app, None, job)


def _is_shutting_down() -> bool:
    return any(
        flag is not None and flag is not False
        for flag in (state.should_stop, state.should_terminate)
    )


def _is_alive(pid: int) -> bool:
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def _hear_revoke(consumer: Any, task_ids: Any) -> None:
    """Cancel the jobs that others revoke, such as Flower or a service without this package."""
    if runtime := getattr(consumer.controller, "reliable", None):
        ids = maybe_list(task_ids) or []
        runtime.revoke(ids)  # background tasks run in order, so this precedes the kill's
        for request in runtime.holdings.started():
            if request.id in ids:
                state.requests[request.id] = request  # a duplicate may have removed this entry
