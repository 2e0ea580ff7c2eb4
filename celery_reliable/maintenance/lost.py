"""Lost, or only waiting? Age cannot tell, and resending by age multiplies a backlog.

A broker keeps the messages of a route in order. So a message is gone if the queue was empty after
it was sent, if a later one has arrived, or if more have arrived since than were then waiting.
Evidence is acted on half a lease after it is found, by when a worker that has the message has
claimed it or said so.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from ..broker.publisher import REFUSALS, publisher
from ..conf import settings
from ..db.clock import database_now
from ..integrations.protocols import App
from ..ledger import dispatch, lost
from ..ledger.lost import Route

logger = logging.getLogger("celery_reliable")


class _Backlog(NamedTuple):
    at: datetime
    #: Once this worker's count of arrivals passes this, all that waited at that time has left.
    gone_after: int


class LostSearch:
    def __init__(self, app: App) -> None:
        self.app = app
        self.arrivals: Counter[Route] = Counter()
        #: The last few jobs that arrived, with their stamps if they were sent by a sweeper.
        self.latest: dict[Route, deque[tuple[str, str | None]]] = defaultdict(
            partial(deque, maxlen=4)
        )
        self.latest_at_start: dict[Route, list[tuple[str, str | None]]] = {}
        self.backlogs: dict[Route, _Backlog] = {}
        #: Every message of the route that was sent before this time has left the broker.
        self.horizons: dict[Route, datetime] = {}

    def saw(self, queue: str, message: Any, mark: dict[str, Any] | None = None) -> None:
        route = Route(queue, int(message.properties.get("priority") or 0))
        if mark or queue in self.app.amqp.queues:
            self.arrivals[route] += 1
        if mark:
            self.latest[route].append((message.headers["id"], mark.get("sent_at")))

    def search(self) -> Iterator[None]:
        """One round, in small steps."""
        earlier, self.horizons = self.horizons, {}
        # One reading of each for all routes. An earlier time only makes the evidence weaker.
        now, routes = database_now(), lost.routes()
        self.latest_at_start = {route: list(found) for route, found in list(self.latest.items())}
        enqueued = lost.enqueue_times(
            [i for found in self.latest_at_start.values() for i, _ in found]
        )
        self.backlogs = {route: self.backlogs[route] for route in routes if route in self.backlogs}
        for route, oldest in routes.items():
            yield
            try:
                depth = publisher(self.app).depth(*route)
            except REFUSALS as error:
                logger.warning(
                    "Queue %r cannot be searched for lost messages: %r", route.queue, error
                )
                continue
            if horizon := self._horizon(route, now, depth, enqueued):
                self.horizons[route] = horizon
            if route in earlier and oldest < earlier[route]:
                yield from self._resend(route, earlier[route])

    def _horizon(
        self, route: Route, now: datetime, depth: int, enqueued: dict[str, datetime]
    ) -> datetime | None:
        if depth == 0:
            return now
        witnesses = [other for other in list(self.arrivals) if self._waits_behind(other, route)]
        latest = [entry for other in witnesses for entry in self.latest_at_start.get(other, ())]
        times = [datetime.fromisoformat(stamp) for _, stamp in latest if stamp]
        times += [enqueued[job_id] for job_id, stamp in latest if not stamp and job_id in enqueued]
        arrived = sum(self.arrivals[other] for other in witnesses)
        backlog = self.backlogs.get(route)
        if backlog and arrived > backlog.gone_after:
            times.append(backlog.at)
        if backlog is None or arrived > backlog.gone_after or arrived + depth < backlog.gone_after:
            self.backlogs[route] = _Backlog(now, arrived + depth)
        return max(times, default=None)

    def _waits_behind(self, other: Route, route: Route) -> bool:
        """Whether a message of `other` leaves only after the earlier ones of `route`."""
        if publisher(self.app).read_side.kind == "amqp":
            return other.queue == route.queue and other.priority <= route.priority
        return other == route

    def _resend(self, route: Route, horizon: datetime) -> Iterator[None]:
        lease = settings().lease
        if not lost.any_sent_before(route, horizon):
            return
        # A stamp is up to half a lease older than its message's place in the queue. So close to
        # the horizon, resend only as many as the broker provably lacks.
        certain = horizon - timedelta(seconds=lease / 2)
        total = 0
        while count := lost.resend(route, certain, dispatch.BATCH, lease):
            total += count
            publisher(self.app).forget_declarations()
            yield
        while True:
            depth = publisher(self.app).depth(*route)
            any_priority = publisher(self.app).read_side.kind != "redis"
            missing = (
                lost.count_sent(route, any_priority=any_priority, up_to=depth + dispatch.BATCH)
                - depth
            )
            if missing <= 0 or not (count := lost.resend(route, horizon, missing, lease)):
                break
            total += count
            publisher(self.app).forget_declarations()
            yield
        if total:
            logger.warning("Sending %d lost messages of queue %r again", total, route.queue)
