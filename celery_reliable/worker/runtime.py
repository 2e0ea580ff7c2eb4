"""The package's part of a worker's main process."""

import atexit
import os
import threading
import time
from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery import signals
from celery.concurrency.thread import TaskPool as ThreadPool
from celery.exceptions import Ignore, Retry, TaskRevokedError
from celery.utils.functional import maybe_list
from celery.worker import state

from .. import forks
from ..broker.message import MARK
from ..broker.publisher import publisher
from ..calls.kinds import is_reliable
from ..conf import settings
from ..db.connections import close_djangos, close_private, private
from ..db.retries import retry_while_down
from ..execution import revoking
from ..execution.attempt import GOES_ON_LATER
from ..execution.tracing import claim_request_for
from ..follow_ups.chords import count_plain_members
from ..integrations import pools, tracebacks
from ..integrations.consumer_thread import ConsumerThread
from ..integrations.protocols import WorkerRequest
from ..integrations.shutdown import is_shutting_down
from ..integrations.worker import before_cold_shutdown, before_revoke_is_handled
from ..ledger.processes import About
from ..maintenance.background import BackgroundTasks, unless_locked
from ..maintenance.sweeper import LONGEST_SLEEP, Sweeper
from ..models.base import MAX_NAME
from ..policy.text import Failure
from .abandoned import Abandoned, Stopped
from .about import describe
from .channel import Server
from .client import Client
from .heartbeat import Heartbeat
from .holdings import Holding, Holdings
from .intake import Intake
from .limits import LimitWork
from .receiving import intercept
from .slots import WorkerSlot
from .watchdog import Watchdog

_SHUTDOWN_PATIENCE = 10
#: The share of its memory that Redis may use when a worker starts, and seconds to get there.
_ROOM_TO_START, _TIME_FOR_ROOM = 0.9, 3


class Runtime:
    def __init__(self, worker: Any) -> None:
        """Comes before the pool starts."""
        self.worker, self.app = worker, worker.app
        self.name = worker.hostname[:MAX_NAME]
        self.pid = os.getpid()
        self.holdings = Holdings()
        self.stopping = False
        self.running = False
        self.closing = threading.Lock()
        self.consumer_thread = ConsumerThread(worker)
        self.server = Server(self.app) if pools.is_prefork(worker.pool) else None
        self.is_green = pools.is_gevent(worker.pool)
        count_plain_members(self.app.backend)
        pools.replace_dead_processes_at_once()
        tracebacks.leave_out_plumbing()

    def start(self) -> None:
        app, holdings, server = self.app, self.holdings, self.server
        tasks = [task for task in app.tasks.values() if is_reliable(task)]
        leases = [settings().lease, *(task.reliable.lease for task in tasks)]
        if server:
            holdings.unread = server.unread
            forks.guard()
        self.heartbeat = Heartbeat(self.worker, holdings, min(leases))
        self.client = Client(
            app, holdings, self.heartbeat, self.consumer_thread, server.notices if server else None
        )
        self.background = BackgroundTasks("reliable-background", app)
        self.sweeper = _Sweeper(self)
        self.abandoned = Abandoned(app, holdings, server, self.background, self.sweeper.crashed)
        self.watchdog = Watchdog(self.worker.pool, holdings, self.abandoned)
        self.intake = Intake(
            self.worker, self.name, self.consumer_thread, self.background, self.sweeper
        )
        self.limits = LimitWork(app, holdings, self.sweeper)
        if limited := [task for task in tasks if task.reliable.limits]:
            self.heartbeat.wait_until_tried()
        self.limits.start(limited)  # jobs may have limits that the code no longer has
        self._make_room()
        self.sweeper.start()
        if server:
            server.start(self.ask)
        self.running = True
        intercept(self, self.worker.consumer)
        before_revoke_is_handled(_hear_revoke)
        signals.worker_shutting_down.connect(self.begin_to_stop)  # long before its steps stop
        before_cold_shutdown(self.worker, self.begin_to_stop)
        atexit.register(self.close)  # for a worker that ends without stopping its pool

    def begin_to_stop(self, **_: object) -> None:
        """Safe in a signal handler."""
        self.stopping = True
        if self.server:
            self.server.tell_of_stop()

    def _make_room(self) -> None:
        """Enough to declare our queues, or Celery would exit. The sweeper makes the rest."""
        with suppress(Exception), private():  # the sweeper will come to the same error
            give_up_at = time.monotonic() + _TIME_FOR_ROOM
            for share in self.sweeper.make_room():
                if share < _ROOM_TO_START or (share < 1 and time.monotonic() > give_up_at):
                    break

    def register_with_event_loop(self, hub: Any) -> None:
        self.consumer_thread.register_with_event_loop(hub)
        pools.skip_idle_writers(hub)

    def hold(self, request: WorkerRequest, mark: dict[str, Any]) -> Holding:
        """Its token is chosen here, so that this process can renew and recover the claim."""
        token = next(self.client.offers.tokens)
        claim_request = claim_request_for(request.task, request.id, mark, token, self.name)
        self.holdings.add(holding := Holding(request, claim_request, mark))
        return holding

    def hand_to_pool(self, target: Any, args: tuple[Any, ...], **options: Any) -> Any:
        """Takes the place of the pool's ``apply_async``."""
        pool, request = self.worker.pool, options["callback"].__self__
        holding, events = request.holding, request.eventer
        limits = pools.time_limits(pool, options["soft_timeout"], options["timeout"])
        (holding.soft_limit, holding.hard_limit), holding.is_timed = limits, any(limits)
        is_watched = bool(events and events.enabled and request.task.send_events)
        line = None if self.server else self
        slot = WorkerSlot(
            holding.key, holding.offer, holding.is_timed, is_watched, line, self.is_green
        )
        # The slot reads the arguments from the message's body again.
        fields = args[2] | {MARK: slot, "args": None, "kwargs": None}
        try:
            return pools.apply_untimed(pool, target, (*args[:2], fields, *args[3:]), **options)
        except Exception as error:
            if not self.server:  # the pool has run it
                raise
            request.acknowledge()
            state.task_ready(request)
            self.holdings.release(holding, is_done=True)
            self.intake.refuse(request.id, holding.mark, error)
            raise TaskRevokedError(request.id) from None  # which frees its place in the pool

    def tell(self, notice: tuple[Any, ...]) -> None:
        self.holdings.read(notice)

    def ask(self, question: str, *arguments: Any) -> Any:
        """Answers a slot, in its own thread or in one that stands for its process."""
        return getattr(self, f"_answer_{question}")(*arguments)

    def _answer_claim(self, key: str) -> Any:
        return self.client.claim(key)

    def _answer_finish(self, key: str, fields: Any) -> bool:
        return self.client.finish(key, fields)

    def _answer_step(self, step: Any, patience: float) -> Any:
        return retry_while_down(step, patience)

    def _answer_crash(self, key: str, failure: Failure) -> None:
        if holding := self.holdings.all.get(key):
            self.abandoned.add(holding, failure)

    def _answer_interrupted(self, key: str) -> bool:
        """Returns whether it was we who interrupted it."""
        if holding := self.holdings.all.get(key):
            self.abandoned.add(holding, Stopped())
        return bool(holding and holding.stopped and self.is_green)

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
            self.running = False
            self.begin_to_stop()
            signals.worker_shutting_down.disconnect(self.begin_to_stop)
            for holding in self.holdings.started():
                self.abandoned.add(holding, Stopped())
            self.intake.close()
            self.client.close(patience=_SHUTDOWN_PATIENCE / 2)
            self.background.finish(_SHUTDOWN_PATIENCE)
            self.limits.stop()
            self.sweeper.stop()
            self.watchdog.stop()
            self.heartbeat.stop()
            self.holdings.unread = list
            if self.server:
                self.server.close()
                forks.stop_guarding()
            self.consumer_thread.waker.close()
            publisher(self.app).close()
            close_private()
        atexit.unregister(self.close)

    def attempt_failed(self, exc_info: Any) -> None:
        """There may be a new due time, sooner than the sweeper means to look."""
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if isinstance(error, Retry):
            if not (isinstance(error.when, float) and error.when > 2 * LONGEST_SLEEP):
                self.sweeper.wake()
        elif isinstance(error, Ignore) and GOES_ON_LATER in error.args:
            self.sweeper.wake()

    def abandon(self, holding: Holding, error: BaseException, *, told_to_stop: bool) -> None:
        """Celery says that an attempt ended with no word from its body."""
        if told_to_stop or self.stopping or is_shutting_down():
            error = Stopped()
        self.abandoned.add(holding, error)

    def revoke(self, task_ids: Any, revision: int | None = None) -> None:
        self.background.add(
            lambda: unless_locked(lambda: revoking.revoke(self.app, task_ids, revision))
        )


class _Sweeper(Sweeper):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.app, runtime.name)
        self.holdings, self.heartbeat = runtime.holdings, runtime.heartbeat
        self.runtime = runtime

    def about(self) -> About:
        return describe(self.runtime.worker, is_stopping=self.runtime.stopping)

    def running_jobs(self) -> list[str]:
        return [holding.claim_request.job_id for holding in self.holdings.started()]

    def own_tokens(self) -> set[str]:
        return self.holdings.tokens()

    def run(self) -> None:
        self.heartbeat.wait_until_tried()
        super().run()

    def keep_leases(self) -> None:
        if self.heartbeat.is_failing:
            self.heartbeat.beat()


def _hear_revoke(consumer: Any, task_ids: Any) -> None:
    """Cancel the jobs that others revoke, such as Flower or a service without this package."""
    if runtime := getattr(consumer.controller, "reliable", None):
        ids = maybe_list(task_ids) or []
        runtime.revoke(ids)  # background tasks run in order, so this precedes the kill's
        for holding in runtime.holdings.started():
            if (request := holding.request()) and request.id in ids and not holding.is_done:
                state.requests[request.id] = request  # a duplicate may have removed this entry
