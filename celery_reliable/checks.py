"""Mistakes in a project's set-up, each with its remedy."""

from collections.abc import Sequence
from typing import Any

from celery import current_app
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections
from django.db.migrations.executor import MigrationExecutor

from .conf import settings
from .db.connections import UNAVAILABLE
from .models import Process, Schedule

SCHEDULERS = ("reliable", "celery_reliable.beat:DatabaseScheduler")


def require_ready() -> None:
    """Stop a worker or beat whose tables are missing. One that cannot connect may start."""
    alias = settings().database
    connection = connections[alias]
    try:
        executor = MigrationExecutor(connection)
        missing = executor.migration_plan(executor.loader.graph.leaf_nodes("celery_reliable"))
    except UNAVAILABLE:
        return
    finally:
        if not connection.in_atomic_block:
            connection.close()
            if hasattr(connection, "close_pool"):
                connection.close_pool()  # its threads would not survive the pool's forks
    if missing:
        option = "" if alias == "default" else f" --database {alias}"
        raise ImproperlyConfigured(
            f"celery_reliable's tables are not migrated. Run: python manage.py migrate{option}"
        )


def check_scheduler(databases: Sequence[str] | None = None, **_: Any) -> list[checks.CheckMessage]:
    configured = str(current_app.conf.beat_scheduler)
    if settings().database not in (databases or ()) or configured in SCHEDULERS:
        return []
    try:
        beat_seen = Process.objects.filter(kind=Process.BEAT).exists()  # started with -S
        if beat_seen or not Schedule.objects.filter(enabled=True).exists():
            return []
    except DatabaseError:  # not migrated yet
        return []
    return [
        checks.Warning(
            f"There are schedule rows, but beat's scheduler is {configured}, which ignores them.",
            hint=f'Set CELERY_BEAT_SCHEDULER = "{SCHEDULERS[1]}", or run: celery beat -S reliable',
            id="celery_reliable.W001",
        )
    ]
