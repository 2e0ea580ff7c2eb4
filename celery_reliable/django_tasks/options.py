"""A backend's ``OPTIONS``."""

from collections.abc import Mapping

from django.core.exceptions import ImproperlyConfigured

from ..policy.backoff import Backoff


def read_backoff(alias: str, options: object) -> Backoff | None:
    """None if errors are not to be retried."""
    where = f"TASKS[{alias!r}]['OPTIONS']"
    if not isinstance(options, Mapping):
        raise ImproperlyConfigured(f"{where} must be a dict, not {options!r}")
    for name in options:
        if name != "backoff":
            raise ImproperlyConfigured(
                f"{where} has no option {name!r}. The only one is 'backoff'."
            )
    if (given := options.get("backoff")) is None:
        return None
    try:
        backoff = given if isinstance(given, Backoff) else Backoff(given)
    except (ValueError, TypeError) as error:
        raise ImproperlyConfigured(f"{where}['backoff']: {error}") from None
    return backoff if backoff.waits else None
