"""Celery tasks that survive killed workers and flushed brokers."""

from . import hooks as _hooks
from .calls.give_up_hook import GivenUpJob
from .exceptions import GiveUp, IdempotencyConflict, MessageTooLarge, RetryAfter, Snooze
from .policy.backoff import Backoff
from .policy.breaker import Breaker
from .policy.debounce import Debounce
from .policy.limits import Concurrency, Rate
from .tasks.base import AtomicTask, IdempotentTask, ReliableTask
from .tasks.decorator import reliable_task
from .tasks.option_types import TaskOptions
from .tasks.resumable import asend_event, current_job, send_event

__all__ = [
    "AtomicTask",
    "Backoff",
    "Breaker",
    "Concurrency",
    "Debounce",
    "GiveUp",
    "GivenUpJob",
    "IdempotencyConflict",
    "IdempotentTask",
    "MessageTooLarge",
    "Rate",
    "ReliableTask",
    "RetryAfter",
    "Snooze",
    "TaskOptions",
    "asend_event",
    "current_job",
    "reliable_task",
    "send_event",
]

_hooks.connect()
