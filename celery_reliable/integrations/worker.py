"""A worker's blueprint, consumer, pool processes and control commands."""

import functools
from collections.abc import Callable
from typing import Any

from billiard import common
from celery.app.control import Control

from .protocols import App, Task


def after_last_step(blueprint: Any, callback: Callable[[], None]) -> None:
    """A cold shutdown, which is how ``start_worker()`` ends, sends no ``worker_shutdown``."""
    on_stopped = blueprint.on_stopped

    def stopped() -> None:
        try:
            on_stopped()
        finally:
            callback()

    blueprint.on_stopped = stopped


def before_cold_shutdown(worker: Any, callback: Callable[[], None]) -> None:
    """It sends ``worker_shutting_down`` only after its soft wait, and after stopping the pool."""
    wait = worker.wait_for_soft_shutdown

    def wait_for_soft_shutdown() -> None:
        callback()
        wait()

    worker.wait_for_soft_shutdown = wait_for_soft_shutdown


def is_process_told_to_exit() -> bool:
    """Whether billiard's signal handler has run in this pool process."""
    return bool(common._should_have_exited[0])


def intercept_unknown_tasks(consumer: Any, handled: Callable[[Any], bool]) -> None:
    """Celery does not report a message for which ``handled(message)`` is true."""
    original = consumer.on_unknown_task

    def on_unknown_task(body: Any, message: Any, error: Any) -> None:
        if not handled(message):
            original(body, message, error)

    consumer.on_unknown_task = on_unknown_task


def wrap_strategies(consumer: Any, wrap: Callable[[Task, Any], Any]) -> None:
    """Replace each task's message handler with ``wrap(task, handler)``, on every connection."""

    def wrap_all() -> None:
        for name, task in consumer.app.tasks.items():
            consumer.strategies[name] = wrap(task, consumer.strategies[name])

    after_strategies_update(consumer, wrap_all)


def after_strategies_update(consumer: Any, callback: Callable[[], None]) -> None:
    original = consumer.update_strategies

    def update_strategies() -> None:
        original()
        callback()

    consumer.update_strategies = update_strategies


def before_connection_loss_is_handled(consumer: Any, callback: Callable[[], None]) -> None:
    original = consumer.on_connection_error_after_connected

    def on_connection_lost(error: Any) -> None:
        callback()
        original(error)

    consumer.on_connection_error_after_connected = on_connection_lost


def before_revoke_is_sent(callback: Callable[[App, Any], None]) -> None:
    original = Control.revoke

    @functools.wraps(original)
    def revoke(self: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        callback(self.app, task_id)
        return original(self, task_id, *args, **kwargs)

    Control.revoke = revoke


def before_revoke_is_handled(callback: Callable[[Any, Any], None]) -> None:
    """Call ``callback(consumer, task_ids)`` when a worker is told to revoke or terminate."""
    from celery.worker.control import Panel  # only workers need it, and it is slow to import

    def command(original: Any, panel: Any, **arguments: Any) -> Any:
        callback(panel.consumer, arguments.get("task_id"))
        return original(panel, **arguments)

    for name in ("revoke", "terminate"):
        if not isinstance(Panel.data[name], functools.partial):
            Panel.data[name] = functools.partial(command, Panel.data[name])
