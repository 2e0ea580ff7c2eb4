"""Renewing the leases of the messages that a worker has."""

import logging
import time
from typing import Any

from ..conf import settings
from ..db.connections import PrivateConnection, connect, private, usual_deadline
from ..integrations.request import is_waiting_for_pool
from ..ledger import recovery
from ..threads import Ticker
from .abandoned import Halted, Lost
from .holdings import Holding, Holdings

logger = logging.getLogger("celery_reliable")


class Heartbeat:
    """It has a connection of its own, so that it never queues behind other work."""

    def __init__(self, worker: Any, holdings: Holdings, shortest_lease: float) -> None:
        self.worker, self.holdings = worker, holdings
        self.period = shortest_lease / 8
        # A link that has stalled is replaced while there is still time to renew.
        self.deadline = min(max(shortest_lease / 5, 0.5), usual_deadline())
        self.connection: PrivateConnection | None = None
        self.has_tried = False
        #: Then any other thread that has a connection calls `beat`.
        self.is_failing = False
        self.ticker = Ticker("reliable-heartbeat", self._tick, self._disconnect)

    def wait_until_tried(self) -> None:
        """If the server has room for one more connection, this must be the one."""
        while not self.has_tried:
            time.sleep(0.005)

    def stop(self) -> None:
        self.ticker.stop()

    def _tick(self) -> float:
        try:
            if self.connection is None:
                self.connection = PrivateConnection(self.deadline)
                connect(self.connection)
            with private(self.connection):
                if self.is_failing:
                    self.connection.wrapper.ensure_connection()
                self.beat()
        except Exception as error:
            was_failing, self.is_failing = self.is_failing, True
            if not was_failing:
                logger.warning("Leases cannot be renewed just now: %r", error)
            return min(self.period, 0.25) if was_failing else 0
        finally:
            self.has_tried = True
        self.is_failing = False
        return self.period

    def _disconnect(self) -> None:
        if self.connection:
            self.connection.discard()

    def beat(self) -> None:
        """On the caller's connection."""
        self.holdings.read()
        now, lease = time.monotonic(), settings().lease
        due = [
            each
            for each in list(self.holdings.all.values())
            if now - each.renewed_at >= min(each.claim_request.lease, lease) / 4
        ]
        running = [each for each in due if each.started_at]
        waiting = self._still_waiting([each for each in due if not (each.started_at or each.offer)])
        if not (running or waiting):
            return
        recovery.renew(*([each.claim_request for each in some] for some in (running, waiting)))
        bodies = {claim.token: each for each in running if each.in_body and (claim := each.claim)}
        held = [claim for each in bodies.values() if (claim := each.claim)]
        for claim in recovery.lost(held) if held else ():
            bodies[claim.token].must_end = Halted() if recovery.is_stopped(claim) else Lost()
        for each in (*running, *waiting):
            each.renewed_at = max(each.renewed_at, now)

    def _still_waiting(self, holdings: list[Holding]) -> list[Holding]:
        found = []
        for holding in holdings:
            if request := holding.request():
                found.append((holding, request))
            elif not holding.is_asked_for:
                self.holdings.release(holding, is_done=True)
        waits = is_waiting_for_pool(self.worker.consumer, [request for _, request in found])
        return [holding for (holding, _), does in zip(found, waits, strict=True) if does]
