"""Taking jobs' messages back from a Redis that is at its memory limit. Their rows stay."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from kombu.utils import json

from ..broker.link import Link
from ..broker.message import MARK
from ..broker.publisher import BrokerFull, publisher
from ..broker.room import SWEEPERS_STOP, Room
from ..integrations import redis
from ..integrations.protocols import App
from ..ledger import dispatch, lost
from ..ledger.lost import Route
from ..models import Job

logger = logging.getLogger("celery_reliable")

#: From this share of its limit, Redis is as good as refusing writes.
_FULL = 0.95
#: Messages that are looked at in one step.
_STEP = 100
#: The oldest messages of a queue stay, even while Redis refuses writes.
_KEPT = 10


def make_room(app: App) -> Iterator[float]:
    """Yields the share of its memory that Redis uses, after each step."""
    broker = publisher(app)

    def share() -> float:
        try:  # a policy that evicts only some keys refuses too, once those are gone
            broker.use(lambda link: link.probe(threading.Event()))
        except BrokerFull:
            broker.room.was_refused()
            return 1
        used, limit, *_ = broker.room.read()
        return used / limit

    if broker.kind != "redis" or share() < _FULL:
        return
    #: For each route, how many of its newest messages are not ours to take.
    passed, total = dict.fromkeys(lost.routes([Job]), 0), 0
    while passed and (used := share()) > SWEEPERS_STOP:
        yield used
        for route in list(passed):
            room = broker.room if used < 1 else None
            seen = broker.use(partial(_newest, route, passed[route], room))
            jobs = {raw: job_id for raw in seen if (job_id := _job_of(raw))}
            ours = set(Job.objects.filter(id__in=jobs.values()).values_list("id", flat=True))
            taken = {raw: job_id for raw, job_id in jobs.items() if job_id in ours}
            broker.use(partial(_remove, route, taken))
            dispatch.recall(ours)
            passed[route], total = passed[route] + len(seen) - len(taken), total + len(taken)
            if not seen:
                del passed[route]
    if total:
        logger.warning("Redis is at its maxmemory, so %d jobs wait in the database instead", total)


def _list_of(route: Route, link: Link) -> tuple[Any, str]:
    name = link.channel.global_keyprefix + redis.list_name(link.channel, *route)
    return redis.unprefixed(link.client), name


def _newest(route: Route, skip: int, room: Room | None, link: Link) -> list[bytes]:
    """It spares those that `room` would let in again, and as many more, as that guesses sizes."""
    client, name = _list_of(route, link)
    newest = room and client.lindex(name, skip)
    kept = max(2 * room.always_fit(len(newest)), _KEPT) if room and newest else _KEPT
    count = min(client.llen(name) - kept - skip, _STEP)
    return list(client.lrange(name, skip, skip + count - 1)) if count > 0 else []


def _remove(route: Route, messages: Iterable[bytes], link: Link) -> None:
    client, name = _list_of(route, link)
    with client.pipeline(transaction=False) as pipeline:
        for raw in messages:
            pipeline.lrem(name, 1, raw)
        pipeline.execute()


def _job_of(raw: bytes) -> str | None:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        headers = json.loads(raw)["headers"]
        return None if headers[MARK].get("follow_up") else str(headers["id"])
    return None
