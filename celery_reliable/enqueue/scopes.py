"""The scope of a call's keys, or of an event: the tenant that it was made in."""

from typing import Any

from ..broker.message import SCOPE
from ..conf import settings
from ..db import tenants
from ..integrations.state import get_current_worker_task
from .next_steps import running_attempt

#: Where tenant-schemas-celery puts the schema, also in a service without this package.
_SCHEMA = "_schema_name"


def of_call(predecessor: Any) -> str | None:
    """`predecessor` is the request before a next step, whose tenant may have been left by now."""
    config = settings()
    if not (config.schemas_as_scopes or config.key_scope):
        return None
    if (scope := tenants.entered()) is not None:
        return scope
    if config.key_scope:
        predecessor = predecessor or _running_request()  # few workers enter a tenant by themselves
    return of_message(vars(predecessor)) if predecessor else None


def _running_request() -> Any:
    task = get_current_worker_task()
    return getattr(running_attempt.get(), "request", None) or (task and task.request)


def of_message(headers: dict[str, Any]) -> str | None:
    if headers.get(SCOPE) is not None:
        return str(headers[SCOPE])
    return tenants.of_schema(headers.get(_SCHEMA)) if settings().schemas_as_scopes else None
