"""Renewing the leases of the messages that a worker has."""

import _thread
import logging
import sys
import threading
import time
from typing import Any
from weakref import WeakValueDictionary

from celery.worker import state

from ..conf import settings
from ..db.connections import PrivateConnection
from ..integrations.protocols import WorkerRequest
from ..integrations.request import is_in_prefork_pool
from ..ledger import recovery

logger = logging.getLogger("celery_reliable")


class Holdings:
    """The requests of one worker, by claim token: a task id may stand for several."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.requests: WeakValueDictionary[str, Any] = WeakValueDictionary()
        #: Ended for Celery, but their process may still be running the body.
        self.lingering: dict[str, Any] = {}

    def add(self, request: WorkerRequest) -> None:
        self.requests[request.claim_request.token] = request

    def held(self) -> list[Any]:
        # Other threads change these collections, so each is copied in one step.
        requests = [request for ref in self.requests.valuerefs() if (request := ref())]
        buckets = list(self.worker.consumer.task_buckets.values())
        limited = {id(item[0]) for bucket in buckets if bucket for item in list(bucket.contents)}
        return [
            request
            for request in requests
            if request in state.active_requests
            or request in state.reserved_requests
            or request.claim_request.token in self.lingering
            or id(request) in limited
            or (is_in_prefork_pool(request) and not request.abandoned)
        ]

    def started(self) -> list[Any]:
        return [request for request in self.held() if request.time_start]


class Heartbeat:
    def __init__(self, holdings: Holdings, shortest_lease: float) -> None:
        self.holdings = holdings
        self.period = shortest_lease / 8
        # A real thread and real locks even under gevent, where a busy body would starve a greenlet.
        self.green = _unpatched("_thread", "get_ident", _thread.get_ident) is not _thread.get_ident
        new_lock = _unpatched("_thread", "allocate_lock", _thread.allocate_lock)
        #: Each is held until that happens.
        self.told_to_stop, self.ended = new_lock(), new_lock()
        self.thread = threading.Thread(target=self._run, name="reliable-heartbeat", daemon=True)

    def start(self) -> None:
        self.told_to_stop.acquire()
        self.ended.acquire()
        if self.green:
            _unpatched("_thread", "start_new_thread", None)(self._run, ())
        else:
            self.thread.start()

    def stop(self) -> None:
        self.told_to_stop.release()
        if self.ended.acquire(timeout=2) and not self.green:
            self.thread.join()

    def _run(self) -> None:
        connection = None  # its own, so that it never queues behind other work
        failing = False
        while not self.told_to_stop.acquire(timeout=self.period):
            try:
                connection = connection or PrivateConnection()
                with connection:
                    self._beat()
                failing = False
            except Exception as error:
                if not failing:
                    logger.warning("Leases cannot be renewed just now: %r", error)
                failing = True
        if connection:
            connection.discard()
        self.ended.release()

    def _beat(self) -> None:
        now, lease = time.monotonic(), settings().lease
        due = [
            r
            for r in self.holdings.held()
            if now - r.renewed_at >= min(r.claim_request.lease, lease) / 4
        ]
        if due:
            running = [request.claim_request for request in due if request.time_start]
            recovery.renew(
                running, [request.claim_request for request in due if not request.time_start]
            )
            for request in due:
                request.renewed_at = now


def _unpatched(module: str, name: str, default: Any) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else default
