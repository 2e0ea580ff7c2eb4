"""Which tenant the calling code is in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from django.conf import settings as django_settings
from django.db import DEFAULT_DB_ALIAS, connections

from ..conf import PREFIX, settings
from ..integrations.state import get_current_worker_task


def entered() -> str | None:
    """As the project's function says, or django-tenants."""
    config = settings()
    if config.schemas_as_scopes:
        alias = getattr(django_settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)
        return of_schema(getattr(connections[alias], "schema_name", None))
    scope = config.key_scope() if config.key_scope else None
    if not isinstance(scope, str | int | UUID | None):  # a model's text need not be unique
        raise TypeError(
            f"{PREFIX}KEY_SCOPE must return text, a number, a UUID or None, not {scope!r}"
        )
    return None if scope is None else str(scope)


def entered_or_inherited() -> str | None:
    """Few workers enter a tenant by themselves, so a body is in that of its call."""
    if (
        (scope := entered()) is None
        and settings().key_scope
        and (task := get_current_worker_task())
    ):
        scope = task.request.get("reliable_scope")
    return None if scope is None else str(scope)


@contextmanager
def in_schema(schema: str | None) -> Iterator[None]:
    """Enter a tenant of django-tenants, or the public schema. No other kind can be entered."""
    if not settings().schemas_as_scopes:
        yield
        return
    wrapper: Any = connections[getattr(django_settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)]
    before = (wrapper.tenant, wrapper.include_public_schema)
    wrapper.set_schema(schema) if schema else wrapper.set_schema_to_public()
    try:
        yield
    finally:
        wrapper.set_tenant(*before)


def of_schema(schema: str | None) -> str | None:
    return None if schema == getattr(django_settings, "PUBLIC_SCHEMA_NAME", "public") else schema
