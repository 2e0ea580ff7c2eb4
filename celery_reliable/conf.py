"""The ``CELERY_RELIABLE_*`` Django settings, checked and parsed."""

import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.utils.module_loading import import_string

from .policy.durations import to_long_seconds, to_seconds
from .policy.parameters import signature_of

PREFIX = "CELERY_RELIABLE_"


@dataclass(frozen=True)
class Settings:
    """Each is the Django setting of its name, in capitals and after ``CELERY_RELIABLE_``."""

    lease: float = 15
    """How long a worker may be silent before its running jobs are recovered.

    A duration of at least one second, by default `"15s"`. Keep it longer than any pause of a whole
    worker that you expect. It also paces the search for lost messages, so give every process the
    same value.
    """
    retention: float | None = 14 * 86400
    """How long succeeded and cancelled jobs, and events, are kept.

    A duration, by default `"14d"`. `None` keeps them for ever.
    """
    gave_up_retention: float | None = None
    """How long jobs that gave up are kept.

    A duration. By default it is `None`, and they stay until a person retries or deletes them.
    """
    database: str = "default"
    """The alias in `DATABASES` that holds the ledger, by default `"default"`.

    Routers are not asked, so reads never go to a replica. For another alias, run
    `migrate --database ALIAS`. Jobs commit only with transactions on this database.
    """
    max_message_bytes: int = 8 * 1024 * 1024
    """The size of the largest call, by default 8 MiB. A larger one raises `MessageTooLarge`.

    It also limits a stored result, and the values of a job's steps together.
    """
    key_scope: Callable[[], object] | None = None
    """A function, or its dotted path, that returns the caller's [tenant](tenants.md) or `None`.

    Idempotency keys, debounce keys, events and tags of different tenants never meet. With
    django-tenants the default is the current schema. Otherwise it is `None`, which puts all callers
    in one scope.
    """
    #: The project uses django-tenants, and has not set `key_scope`.
    schemas_as_scopes: bool = False


def parse_lease(value: object) -> float:
    seconds = to_seconds(value)
    if seconds < 1:
        raise ValueError(f"a lease is at least one second, not {value!r}")
    return seconds


def _retention(value: object) -> float | None:
    return None if value is None else to_long_seconds(value)


def _alias(value: object) -> object:
    if not isinstance(value, str) or value not in django_settings.DATABASES:
        raise ValueError(f"{value!r} is not an alias in DATABASES")
    return value


def _size(value: object) -> int:
    if not str(value).strip().isdecimal() or int(str(value)) < 1:
        raise ValueError(f"{value!r} is not a positive number of bytes")
    return int(str(value))


def _function(value: object) -> object:
    try:
        function = (
            import_string(value.strip().replace(":", ".")) if isinstance(value, str) else value
        )
    except ImportError as error:
        raise ValueError(str(error)) from None
    if not (function is None or callable(function)):
        raise ValueError(f"{value!r} is not a function, nor the dotted path of one")
    try:
        if inspect.isfunction(function):
            signature_of(function).bind()
    except TypeError as error:
        raise ValueError(f"the function is called with no arguments: {error}") from None
    return function


_PARSERS: dict[str, Callable[[object], Any]] = {
    "LEASE": parse_lease,
    "RETENTION": _retention,
    "GAVE_UP_RETENTION": _retention,
    "DATABASE": _alias,
    "MAX_MESSAGE_BYTES": _size,
    "KEY_SCOPE": _function,
}


@cache
def settings() -> Settings:
    values = {}
    for setting in dir(django_settings):
        if not setting.startswith(PREFIX):
            continue
        name = setting.removeprefix(PREFIX)
        if name not in _PARSERS:
            known = difflib.get_close_matches(name, _PARSERS, n=1) or _PARSERS
            hint = " or ".join(PREFIX + other for other in known)
            raise ImproperlyConfigured(f"{setting} is not a setting. Did you mean {hint}?")
        try:
            values[name.lower()] = _PARSERS[name](getattr(django_settings, setting))
        except ValueError as error:
            raise ImproperlyConfigured(f"{setting}: {error}") from None
    has_schemas = hasattr(django_settings, "TENANT_APPS")
    return Settings(**values, schemas_as_scopes=has_schemas and "key_scope" not in values)


setting_changed.connect(lambda **_: settings.cache_clear(), weak=False)
