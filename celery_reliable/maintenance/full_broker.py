"""Taking jobs' messages back from a Redis that is at its memory limit. Their rows stay."""

import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from kombu.utils import json

from ..broker.link import Link
from ..broker.message import MARK
from ..broker.publisher import BrokerFull, publisher
from ..broker.room import SWEEPERS_STOP, read_memory
from ..db.naming import ledger_name
from ..integrations import redis
from ..integrations.protocols import App
from ..ledger import dispatch, lost
from ..ledger.lost import Route
from ..models import Job

logger = logging.getLogger("celery_reliable")

#: From this share of its limit, Redis is as good as refusing writes.
_FULL = 0.95
#: Messages that are looked at in one step, and the oldest of a queue, which stay.
_STEP, _KEPT = 100, 10


def make_room(app: App) -> Iterator[float]:
    """Yields the share of its memory that Redis uses, after each step."""
    broker = publisher(app)

    def share() -> float:
        used, limit, evicts = broker.use(read_memory)
        return 0 if evicts and not broker.room.has_refused else used / limit

    if broker.kind != "redis":
        return
    try:  # a policy that evicts only some keys refuses too, once those are gone
        broker.use(lambda link: link.probe(threading.Event()))
    except BrokerFull:
        broker.room.has_refused = True
    if share() < _FULL:
        return
    #: For each route, how many of its newest messages are not ours to take.
    passed, total = dict.fromkeys(lost.routes([Job]), 0), 0
    while passed and (used := share()) > SWEEPERS_STOP:
        yield used
        for route in list(passed):
            seen, ids = broker.use(partial(_take_newest, route, passed[route]))
            dispatch.recall(ids)
            passed[route], total = passed[route] + seen - len(ids), total + len(ids)
            if not seen:
                del passed[route]
    if total:
        logger.warning("Redis is at its maxmemory, so %d jobs wait in the database instead", total)


def _take_newest(route: Route, skip: int, link: Link) -> tuple[int, list[str]]:
    """Returns how many messages it has looked at, and the jobs of those that it has removed."""
    client = redis.unprefixed(link.client)
    name = link.channel.global_keyprefix + redis.list_name(link.channel, *route)
    if (count := min(client.llen(name) - _KEPT - skip, _STEP)) <= 0:
        return 0, []
    found = client.lrange(name, skip, skip + count - 1)
    ours = {raw: job_id for raw in found if (job_id := _job_of(raw))}
    with client.pipeline(transaction=False) as pipeline:
        for raw in ours:
            pipeline.lrem(name, 1, raw)
        removed = pipeline.execute()
    return len(found), [job_id for job_id, gone in zip(ours.values(), removed, strict=True) if gone]


def _job_of(raw: bytes) -> str | None:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        headers = json.loads(raw)["headers"]
        mark = headers[MARK]
        if mark.get("ledger", ledger_name()) == ledger_name() and not mark.get("follow_up"):
            return str(headers["id"])
    return None
