"""The scope of a call's idempotency key: the tenant that it was made in."""

from typing import Any
from uuid import UUID

from django.conf import settings as django_settings
from django.db import DEFAULT_DB_ALIAS, connections

from ..broker.message import SCOPE
from ..conf import PREFIX, settings
from ..integrations.state import get_current_worker_task
from .next_steps import running_attempt

#: Where tenant-schemas-celery puts the schema, also in a service without this package.
_SCHEMA = "_schema_name"


def of_call(predecessor: Any) -> str | None:
    """`predecessor` is the request before a next step, whose tenant may have been left by now."""
    config = settings()
    scope: object
    if config.schemas_as_scopes:
        alias = getattr(django_settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)
        scope = _of_schema(getattr(connections[alias], "schema_name", None))
    elif config.key_scope:
        scope = config.key_scope()
        predecessor = predecessor or _running_request()  # few workers enter a tenant by themselves
    else:
        return None
    if scope is None:
        return of_message(vars(predecessor)) if predecessor else None
    if not isinstance(scope, str | int | UUID):  # the text of a model, say, need not be unique
        raise TypeError(
            f"{PREFIX}KEY_SCOPE must return text, a number, a UUID or None, not {scope!r}"
        )
    return str(scope)


def _running_request() -> Any:
    task = get_current_worker_task()
    return getattr(running_attempt.get(), "request", None) or (task and task.request)


def of_message(headers: dict[str, Any]) -> str | None:
    if headers.get(SCOPE) is not None:
        return str(headers[SCOPE])
    return _of_schema(headers.get(_SCHEMA)) if settings().schemas_as_scopes else None


def _of_schema(schema: str | None) -> str | None:
    return None if schema == getattr(django_settings, "PUBLIC_SCHEMA_NAME", "public") else schema
