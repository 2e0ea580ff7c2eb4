"""Where the package attaches itself to Celery, so that users configure nothing."""

import functools
from typing import Any

from celery import bootsteps, signals
from django.apps import apps
from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from .calls.canvas import pass_on_heirs_marks
from .calls.chords import headers_are_reliable
from .calls.kinds import is_reliable
from .calls.redaction import cut_record
from .calls.reuse import copy_if_it_makes_jobs
from .integrations.backends import answer_without_backend
from .integrations.canvas import before_replacement_is_sent, substitute_canvases
from .integrations.chords import around_chords
from .integrations.private_names import require_private_names
from .integrations.protocols import App
from .integrations.tasks import (
    add_request_attributes,
    before_connections_are_closed,
    filter_task_logs,
)
from .integrations.worker import after_last_step, before_revoke_is_sent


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
        _load_django_tasks(worker.app)  # Django may have been set up too late to hear the signal
        scheduler = worker.options.get("scheduler") or worker.app.conf.beat_scheduler
        # An embedded beat that fails would leave the worker running, so we check for it here.
        has_beat = worker.options.get("beat") and scheduler in SCHEDULERS
        if not (has_beat or has_database()):
            require_private_names()
            require_supported_broker(worker.app)
            require_only_plain_tasks(worker.app)
            worker.reliable = None
            return
        require_ready(worker.app)
        if has_beat:
            read_entries(worker.app)
        worker.reliable = Runtime(worker)
        after_last_step(worker.blueprint, worker.reliable.pool_stopped)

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
            worker.reliable.begin_to_stop()

    def register_with_event_loop(self, worker: Any, hub: Any) -> None:
        if worker.reliable:
            worker.reliable.register_with_event_loop(hub)


def _on_worker_init(sender: Any, **_: object) -> None:
    sender.app.steps["worker"].add(ReliableStep)


def _on_worker_process_init(**_: object) -> None:
    if _installed():
        from .worker.channel import join_worker

        join_worker()


def _on_worker_shutdown(sender: Any, **_: object) -> None:
    if runtime := getattr(sender, "reliable", None):
        runtime.close()


def _on_beat_init(sender: Any, **_: object) -> None:
    if _installed():
        from .checks import warn_of_other_scheduler

        warn_of_other_scheduler(sender.scheduler)


def _load_django_tasks(sender: App, **_: object) -> None:
    """Where a backend of Django's tasks API is ours, its tasks are among the app's."""
    backends = getattr(django_settings, "TASKS", None)  # before Django 6, it may be anything
    for params in backends.values() if isinstance(backends, dict) else ():
        try:
            backend = import_string(params["BACKEND"])
        except (ImportError, LookupError, TypeError):  # for Django to report
            continue
        if load := getattr(backend, "load_reliable_tasks", None):
            load(sender)
            return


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
    """At import, so that a worker or a check can say that the app is not installed."""
    checks.register(_check_installed)
    signals.beat_init.connect(_on_beat_init)
    signals.worker_init.connect(_on_worker_init)
    signals.worker_process_init.connect(_on_worker_process_init)
    signals.worker_shutdown.connect(_on_worker_shutdown)


@functools.cache  # Django calls ready() again when a test changes INSTALLED_APPS
def patch_celery() -> None:
    from .enqueue import chords
    from .execution.atomic import keep_connections_by_age
    from .reports import results
    from .tasks import accumulate  # noqa: F401  (it registers the task)

    add_request_attributes("scheduled_for", "reliable_attempt", "reliable_scope", "reliable_caller")
    filter_task_logs(cut_record)
    signals.import_modules.connect(_load_django_tasks)
    try:
        answer_without_backend(results.meta_of, results.meta_of_step, results.wait_for)
        substitute_canvases(copy_if_it_makes_jobs)
        before_replacement_is_sent(pass_on_heirs_marks)
        before_revoke_is_sent(_cancel_jobs)
        around_chords(chords.start, headers_are_reliable)
        before_connections_are_closed(keep_connections_by_age)
    except AttributeError:
        require_private_names()  # for its clearer error
        raise


def _cancel_jobs(app: App, task_ids: Any) -> None:
    """A broadcast reaches only the workers that are up, so the ledger must hear a revoke first."""
    if _installed():
        from .execution.revoking import revoke_from_caller

        revoke_from_caller(app, task_ids)
