"""Which of kombu's transports can carry jobs, and the options that bound their waits."""

from collections.abc import Iterator
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from kombu.transport import get_transport_cls
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..integrations.protocols import App

# The search for lost messages needs a queue that keeps its order and tells its exact depth.
_DRIVER_TYPES = ("redis", "amqp", "memory", "sql")


def require_supported_broker(app: App) -> None:
    """Connects to nothing, and keeps the URLs, which hold passwords, out of its error."""
    for name in _transport_names(app):
        if not _is_supported(name):
            raise ImproperlyConfigured(
                f"celery_reliable does not support the broker transport {name!r}. "
                "Use Redis or RabbitMQ."
            )


def _transport_names(app: App) -> Iterator[Any]:
    for urls in (app.conf.broker_write_url, app.conf.broker_read_url):
        for url in urls.split(";") if isinstance(urls, str) else urls or [""]:
            scheme = url.partition("://")[0] if "://" in url else ""
            prefix, plus, _ = scheme.partition("+")  # as in redis+socket://
            yield prefix if plus else app.conf.broker_transport or scheme or "amqp"


def _is_supported(name: Any) -> bool:
    if name in ("sqla", "sqlalchemy"):  # kombu will say so if SQLAlchemy is missing
        return True
    try:
        return get_transport_cls(name).driver_type in _DRIVER_TYPES
    except (ImportError, KeyError):  # its library is missing, or there is no such transport
        return False


def bounded_options(app: App, kind: str, timeout: float, connect_timeout: float) -> dict[str, Any]:
    """What we lay over the project's ``broker_transport_options``."""
    options: dict[str, Any] = {"max_retries": 0}
    if kind == "amqp":
        options["confirm_publish"] = False  # `Confirms` does that
        options |= {"read_timeout": timeout, "write_timeout": timeout}
    elif kind == "redis":
        limits = {"socket_connect_timeout": connect_timeout, "retry_on_timeout": False}
        options |= limits | {"socket_timeout": timeout}
        theirs = app.conf.broker_transport_options
        sentinel = theirs.get("sentinel_kwargs")
        if sentinel is None:  # the only case in which redis-py passes these on by itself
            sentinel = {name: value for name, value in theirs.items() if name.startswith("socket_")}
        # From version 6, its clients retry with a backoff unless they are told not to.
        at_once = {"socket_timeout": connect_timeout, "retry": Retry(NoBackoff(), 0)}
        options["sentinel_kwargs"] = {**sentinel, **limits, **at_once}
    return options
