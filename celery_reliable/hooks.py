"""Where the package attaches itself to Celery, so that users configure nothing."""

import functools
from collections.abc import Callable
from typing import Any

from celery import Task, bootsteps, signals
from celery.app.control import Control
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from .broker.message import HEIR
from .calls.canvas import mark_heir
from .calls.kinds import is_reliable
from .calls.redaction import filter_logs
from .calls.reuse import apply_copies


class ReliableStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Starts the heartbeat and the sweeper in a worker's main process."""

    label = "Reliable"
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        from .broker.transports import require_supported_broker
        from .checks import SCHEDULERS, has_database, require_ready
        from .enqueue.lineage import stamp_messages
        from .scheduling.entries import read_entries
        from .worker.runtime import Runtime
        from .worker.without_database import require_only_plain_tasks

        stamp_messages()
        scheduler = worker.options.get("scheduler") or worker.app.conf.beat_scheduler
        # An embedded beat that fails would leave the worker running, so we check for it here.
        has_beat = worker.options.get("beat") and scheduler in SCHEDULERS
        if not (has_beat or has_database()):
            require_supported_broker(worker.app)
            require_only_plain_tasks(worker.app)
            worker.reliable = None
            return
        require_ready(worker.app)
        if has_beat:
            read_entries(worker.app)
        worker.reliable = Runtime(worker)
        _after_last_step(worker.blueprint, worker.reliable.pool_stopped)

    def include_if(self, worker: Any) -> bool:
        if _installed():
            return True
        if names := [n for n, task in worker.app.tasks.items() if is_reliable(task)]:
            raise ImproperlyConfigured(
                f'{names[0]} is a reliable task. Add "celery_reliable" to INSTALLED_APPS, '
                "and set DJANGO_SETTINGS_MODULE before the Celery app is created."
            )
        return False

    def start(self, worker: Any) -> None:
        from .worker.without_database import turn_away_reliable_calls

        if worker.reliable:
            worker.reliable.start()
        else:
            turn_away_reliable_calls(worker.consumer)

    def close(self, worker: Any) -> None:
        # Not stopped here: this step stops while the pool is still draining.
        if worker.reliable:
            worker.reliable.stopping = True


def _after_last_step(blueprint: Any, callback: Callable[[], None]) -> None:
    """A cold shutdown, which is how ``start_worker()`` ends, sends no ``worker_shutdown``."""
    on_stopped = blueprint.on_stopped

    def stopped() -> None:
        try:
            on_stopped()
        finally:
            callback()

    blueprint.on_stopped = stopped


def _on_worker_init(sender: Any, **_: object) -> None:
    sender.app.steps["worker"].add(ReliableStep)


def _on_worker_shutdown(sender: Any, **_: object) -> None:
    if runtime := getattr(sender, "reliable", None):
        runtime.close()


def _on_beat_init(sender: Any, **_: object) -> None:
    if _installed():
        from .checks import warn_of_other_scheduler

        warn_of_other_scheduler(sender.scheduler)


def _installed() -> bool:
    return apps.ready and apps.is_installed("celery_reliable")


def _check_installed(**_: object) -> list[checks.CheckMessage]:
    if _installed():
        return []
    hint = 'Add "celery_reliable" to INSTALLED_APPS, and run: python manage.py migrate'
    return [
        checks.Error(
            "celery_reliable is imported but not installed.", hint, id="celery_reliable.E001"
        )
    ]


def connect() -> None:
    checks.register(_check_installed)
    signals.beat_init.connect(_on_beat_init)
    signals.worker_init.connect(_on_worker_init)
    signals.worker_shutdown.connect(_on_worker_shutdown)
    apply_copies()
    filter_logs()
    _pass_on_heirs_marks()
    _cancel_on_revoke()


def _pass_on_heirs_marks() -> None:
    """A plain task that replaced a job may replace itself too, and Celery drops its headers."""
    send = Task.on_replace

    @functools.wraps(send)
    def on_replace(self: Any, sig: Any) -> Any:
        if marks := self.request.get(HEIR):
            mark_heir(sig, self.request.id, marks)
        return send(self, sig)

    Task.on_replace = on_replace


def _cancel_on_revoke() -> None:
    broadcast = Control.revoke

    @functools.wraps(broadcast)
    def revoke(self: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        # A broadcast reaches only the workers that are up, so the ledger must hear it first.
        if _installed():
            from .execution.revoking import revoke_from_caller

            revoke_from_caller(self.app, task_id)
        return broadcast(self, task_id, *args, **kwargs)

    Control.revoke = revoke
