"""What a worker says of itself, for the console."""

from typing import Any

from celery.worker import state

from ..integrations import pools
from ..ledger.processes import About
from ..models.base import MAX_ID, MAX_NAME
from ..policy.text import storable
from .request import ReliableRequest

#: Plain tasks that are named. The rest are counted.
_NAMED = 20


def describe(worker: Any, *, is_stopping: bool) -> About:
    """From any thread."""
    pool = worker.pool
    # Celery's set of the active ones cannot be copied in one step.
    requests = [it for it in list(state.requests.values()) if not isinstance(it, ReliableRequest)]
    plain = sorted((it for it in requests if it.time_start), key=lambda it: it.time_start)
    return {
        "role": "worker",
        "pool": type(pool).__module__.rpartition(".")[2],
        "can_stop": pools.is_prefork(pool) or pools.is_gevent(pool),
        "slots": pool.num_processes or 1,
        "queues": [] if is_stopping else _queues(worker),
        "is_stopping": is_stopping,
        "plain_count": len(plain),
        "plain": [
            (storable(it.name, MAX_NAME), storable(str(it.id), MAX_ID), it.time_start)
            for it in plain[:_NAMED]
        ],
    }


def _queues(worker: Any) -> list[str]:
    """The consumer's own list follows ``add_consumer``, but there is none before it connects."""
    consumer = worker.consumer.task_consumer
    queues = consumer.queues if consumer else list(worker.app.amqp.queues.consume_from.values())
    return sorted(queue.name for queue in queues)
