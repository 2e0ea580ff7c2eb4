"""From Django's queue names and priorities to the broker's."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from kombu.transport.redis import PRIORITY_STEPS

from ..integrations.protocols import App

logger = logging.getLogger("celery_reliable")

_DEFAULT_QUEUE = "default"
#: Django's priorities go from this down to its negative.
_HIGHEST = 100


def route(app: App, declared: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Options for ``apply_async``. The default queue is whichever Celery would choose."""
    options = {} if declared.queue_name == _DEFAULT_QUEUE else {"queue": declared.queue_name}
    if _is_amqp(app):
        queue = app.amqp.router.route(dict(options), declared.module_path, args, kwargs)["queue"]
        arguments = queue.queue_arguments or {}
        most = queue.max_priority or arguments.get("x-max-priority")
        if declared.priority and not (most or arguments.get("x-queue-type") == "quorum"):
            _warn_of(queue.name)
        levels: Sequence[int] = range(most or 9, -1, -1)
    else:
        levels = sorted(app.conf.broker_transport_options.get("priority_steps") or PRIORITY_STEPS)
    return options | {"priority": level_of(int(declared.priority), levels)}


def level_of(priority: int, levels: Sequence[int]) -> int:
    """`levels` has the most urgent first. 0 gets one to itself, so that 1 and -1 differ from it."""
    middle = len(levels) // 2
    room = middle if priority > 0 else len(levels) - 1 - middle
    steps = -(-abs(priority) * room // _HIGHEST)
    return levels[middle - steps if priority > 0 else middle + steps]


@functools.lru_cache(maxsize=8)
def _is_amqp(app: App) -> bool:
    with app.connection_for_write() as connection:  # it does not connect
        return bool(connection.transport.driver_type == "amqp")


@functools.cache
def _warn_of(queue: str) -> None:
    logger.warning(
        "RabbitMQ ignores priorities in the queue %r, as it has no x-max-priority. "
        "See CELERY_TASK_QUEUE_MAX_PRIORITY.",
        queue,
    )
