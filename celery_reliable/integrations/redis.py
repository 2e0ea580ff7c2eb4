"""kombu's Redis channel."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from kombu.transport import virtual
from kombu.utils import json
from redis import Redis, ResponseError

logger = logging.getLogger("celery_reliable")

# Up to ARGV[1] messages, and none from the first that lacks ARGV[2]. If the worker were to die, a
# message with no job would be lost.
_POP_JOBS = """
local found = {}
while #found < tonumber(ARGV[1]) do
    local next = redis.call('LINDEX', KEYS[1], -1)
    if not (next and string.find(next, ARGV[2], 1, true)) then break end
    found[#found + 1] = redis.call('RPOP', KEYS[1])
end
return found
"""


def create_client(channel: Any) -> Any:
    return channel._create_client()


def unprefixed(client: Any) -> Any:
    """kombu adds ``global_keyprefix`` to the keys of only those commands that it uses itself."""
    return Redis(connection_pool=client.connection_pool)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, ResponseError) and "used memory > 'maxmemory'" in str(error)


def send_through(channel: Any, target: Callable[[], Any]) -> None:
    """Make the channel use ``target()``, which is a client or a pipeline.

    kombu would build a client for each message, and cannot pipeline before 5.7.
    """
    channel.conn_or_acquire = lambda client=None: nullcontext(client or target())


def list_name(channel: Any, queue: str, priority: int) -> str:
    """The Redis list that holds a queue's messages of this priority."""
    step = channel._get_message_priority({"properties": {"priority": priority}})
    name: str = channel._q_for_pri(queue, step)
    return name


def disconnect(channel: Any) -> None:
    channel._disconnect_pools()


def acknowledge_jobs_in_memory(channel: Any, job_header: str) -> None:
    """Redis has no acknowledgements, so kombu copies each delivery to a hash and deletes it again.

    Those two round trips are half the work of a worker's main process, and a message that has a job
    needs neither: if the worker dies, the ledger sends it again.
    """
    qos = channel.qos
    if not hasattr(qos, "restore_by_tag") or "append" in vars(qos):
        return
    append, ack, reject, restore_by_tag = qos.append, qos.ack, qos.reject, qos.restore_by_tag
    restore_unacked = qos.restore_unacked
    ours: dict[str, Any] = {}

    def remember(message: Any, tag: str) -> None:
        if job_header in message.headers:
            ours[tag] = message
            virtual.QoS.append(qos, message, tag)
        else:
            append(message, tag)

    def forget(tag: str) -> None:
        if ours.pop(tag, None):
            virtual.QoS.ack(qos, tag)
        else:
            ack(tag)

    def refuse(tag: str, requeue: bool = False) -> None:
        if requeue or tag not in ours:
            reject(tag, requeue)
        else:
            forget(tag)

    def put_back(tag: str, client: Any = None, leftmost: bool = False) -> None:
        """A worker that stops in good order still returns what it had prefetched."""
        if message := ours.pop(tag, None):
            route = (message.delivery_info["exchange"], message.delivery_info["routing_key"])
            with channel.conn_or_acquire(client) as redis:
                channel._do_restore_message(message._raw, *route, redis, leftmost)
        else:
            restore_by_tag(tag, client, leftmost)

    def put_all_back(client: Any = None) -> None:
        """On a lost connection this fails, and under Celery 5.7 that would end the worker."""
        try:
            restore_unacked(client)
        except Exception as error:  # the ledger has our messages, and the hash has the others
            logger.warning("Prefetched messages could not be returned to the broker: %r", error)
            qos._delivered.clear()

    qos.restore_unacked = put_all_back
    qos.append, qos.ack, qos.reject, qos.restore_by_tag = remember, forget, refuse, put_back


def fetch_jobs_in_bulk(channel: Any, job_header: str, in_hand: Callable[[], int]) -> None:
    """kombu asks Redis for one message at a time, so claims could not be made together.

    While short jobs are `in_hand`, wait for room for several, and fetch those in one round trip.
    """
    qos, read_one = channel.qos, channel.handlers["BRPOP"]
    if "can_consume" in vars(qos):
        return
    has_room, sign = qos.can_consume, json.dumps({job_header: {"format": 0}})[1:-3]

    def can_consume() -> bool:
        room = qos.can_consume_max_estimate()
        return bool(
            has_room() and (room is None or room >= min(in_hand(), qos.prefetch_count // 2))
        )

    def read_several(**options: Any) -> Any:
        found = read_one(**options)
        if not (in_hand() and (room := qos.can_consume_max_estimate()) and qos._delivered):
            return found
        last = next(reversed(qos._delivered.values()))
        mark = last.headers.get(job_header)
        queue = str(mark.get("queue")) if isinstance(mark, dict) else ""
        if queue not in channel.active_queues:
            return found
        name = list_name(channel, queue, last.properties.get("priority") or 0)
        link = channel.client.connection
        try:
            link.send_command("EVAL", _POP_JOBS, 1, channel.global_keyprefix + name, room, sign)
            items = link.read_response()
        except ResponseError as error:
            logger.info("Jobs are fetched one at a time, as Redis runs no script: %r", error)
            channel.handlers["BRPOP"] = read_one
            return found
        for item in items:
            channel.connection._deliver(json.loads(item), queue)
        return found

    qos.can_consume, channel.handlers["BRPOP"] = can_consume, read_several
