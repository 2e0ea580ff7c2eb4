"""Which databases can hold the ledger."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.dummy.base import DatabaseWrapper as NoDatabase

from .base import Dialect
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import SQLite

#: A backend that wraps one of these, such as PostGIS or django-tenants, keeps its vendor.
_DIALECTS: dict[str, Dialect] = {"postgresql": PostgreSQL(), "mysql": MySQL(), "sqlite": SQLite()}


def dialect_of(wrapper: Any) -> Dialect:
    """Django's checks ask every database for a column's type, so any other gets the plainest."""
    return _DIALECTS.get(wrapper.vendor) or _DIALECTS["sqlite"]


def is_configured(wrapper: Any) -> bool:
    """False for what Django puts in place of an empty entry in ``DATABASES``."""
    return not isinstance(wrapper, NoDatabase)


def is_supported(wrapper: Any) -> bool:
    return wrapper.vendor in _DIALECTS


def require_supported_vendor(wrapper: Any) -> None:
    if is_supported(wrapper):
        return
    if not is_configured(wrapper):
        raise ImproperlyConfigured(
            f"celery_reliable needs a database, and DATABASES has none for {wrapper.alias!r}."
        )
    raise ImproperlyConfigured(
        f"celery_reliable does not support the database {wrapper.display_name} "
        f"({wrapper.settings_dict['ENGINE']}). Set CELERY_RELIABLE_DATABASE to the alias of a "
        "PostgreSQL, MariaDB, MySQL or SQLite database."
    )


def require_supported_version(wrapper: Any) -> None:
    dialect_of(wrapper).require_version(wrapper)
