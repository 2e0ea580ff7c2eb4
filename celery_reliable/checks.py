"""Mistakes in a project's set-up, each with its remedy."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from celery import current_app
from django.apps import apps
from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Model

from .broker.transports import require_supported_broker
from .conf import settings
from .db.connections import UNAVAILABLE
from .db.support import (
    is_configured,
    is_supported,
    require_supported_vendor,
    require_supported_version,
)
from .integrations.private_names import require_private_names
from .integrations.protocols import App
from .ledger import processes
from .models import Process, Schedule

logger = logging.getLogger("celery_reliable")

SCHEDULERS = ("reliable", "celery_reliable.beat:DatabaseScheduler")
_IGNORED = "There are schedule rows, but beat's scheduler is %s, which ignores them."
_REMEDY = f'Set CELERY_BEAT_SCHEDULER = "{SCHEDULERS[1]}", or run: celery beat -S reliable'


def has_database() -> bool:
    return is_configured(connections[settings().database])


def require_ready(app: App = current_app) -> None:
    """Stop a worker or beat whose stack is unsupported, or whose tables are missing.

    One that cannot connect may start.
    """
    alias = settings().database
    connection = connections[alias]
    require_private_names()
    require_supported_broker(app)
    require_supported_vendor(connection)
    require_uncached_queries()
    try:
        require_supported_version(connection)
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


def require_uncached_queries() -> None:
    """A cache of queries never hears of the ledger's writes, which bypass Django's connections."""
    for library, caches, remedy in (
        ("cachalot", _cachalot_caches, 'Add "celery_reliable" to CACHALOT_UNCACHABLE_APPS'),
        ("cacheops", _cacheops_caches, 'Add "celery_reliable.*": None to CACHEOPS'),
    ):
        if not (apps.is_installed(library) and _setting(f"{library.upper()}_ENABLED", True)):
            continue
        if any(map(caches, apps.get_app_config("celery_reliable").get_models())):
            raise ImproperlyConfigured(
                f"django-{library} caches queries of celery_reliable's tables, "
                f"so jobs that have ended would still seem pending. {remedy}."
            )


def _setting(name: str, default: Any = ()) -> Any:
    return getattr(django_settings, name, default)


def _cachalot_caches(model: type[Model]) -> bool:
    def is_in(group: str) -> bool:
        named, labels = _setting(f"CACHALOT_{group}_TABLES"), _setting(f"CACHALOT_{group}_APPS")
        return model._meta.db_table in named or model._meta.app_label in labels

    databases = _setting("CACHALOT_DATABASES", "supported_only")
    if databases != "supported_only" and settings().database not in databases:
        return False
    has_list = _setting("CACHALOT_ONLY_CACHABLE_TABLES") or _setting("CACHALOT_ONLY_CACHABLE_APPS")
    return (not has_list or is_in("ONLY_CACHABLE")) and not is_in("UNCACHABLE")


def _cacheops_caches(model: type[Model]) -> bool:
    profiles = {name.lower(): profile for name, profile in _setting("CACHEOPS", {}).items()}
    names = (model._meta.label_lower, f"{model._meta.app_label}.*", "*.*")
    profile = next((profiles[name] for name in names if name in profiles), None)
    if profile is None:
        return False
    # With no "ops", it caches only a query that asks for that.
    return bool({**_setting("CACHEOPS_DEFAULTS", {}), **profile}.get("ops"))


def check_stack(databases: Sequence[str] | None = None, **_: Any) -> list[checks.CheckMessage]:
    errors: list[checks.CheckMessage] = []
    connection = connections[settings().database]
    try:
        if is_configured(connection):
            require_supported_vendor(connection)
        if connection.alias in (databases or ()):
            with suppress(*UNAVAILABLE):
                require_supported_version(connection)
    except ImproperlyConfigured as error:
        errors.append(checks.Error(str(error), id="celery_reliable.E002"))
    try:
        require_supported_broker(current_app)
    except ImproperlyConfigured as error:
        errors.append(checks.Error(str(error), id="celery_reliable.E003"))
    try:
        require_private_names()
    except ImproperlyConfigured as error:
        errors.append(checks.Error(str(error), id="celery_reliable.E005"))
    try:
        require_uncached_queries()
    except ImproperlyConfigured as error:
        errors.append(checks.Error(str(error), id="celery_reliable.E007"))
    return errors


def check_scheduler(databases: Sequence[str] | None = None, **_: Any) -> list[checks.CheckMessage]:
    configured = str(current_app.conf.beat_scheduler)
    if settings().database not in (databases or ()) or configured in SCHEDULERS:
        return []
    if not _has_ignored_rows():
        return []
    return [checks.Warning(_IGNORED % configured, _REMEDY, id="celery_reliable.W001")]


def warn_of_other_scheduler(scheduler: Any) -> None:
    names = [f"{kind.__module__}:{kind.__name__}" for kind in type(scheduler).__mro__]
    if SCHEDULERS[1] not in names and _has_ignored_rows():
        logger.warning(f"{_IGNORED} %s", names[0], _REMEDY)


def _has_ignored_rows() -> bool:
    if not is_supported(connections[settings().database]):
        return False
    try:
        served = processes.living(Process.BEAT).exists()  # by a beat that was started with -S
        return not served and Schedule.objects.filter(enabled=True, retired=False).exists()
    except DatabaseError:  # not migrated yet
        return False
