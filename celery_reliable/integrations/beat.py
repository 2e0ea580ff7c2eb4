"""Celery's schedule rules."""

from typing import Any


def crontab_text(rule: Any, field: str) -> Any:
    """A field of a ``crontab`` as it was given, before Celery expanded it to a set."""
    return getattr(rule, f"_orig_{field}")


def set_crontab_text(rule: Any, field: str, text: str) -> None:
    """For monitors to read. The rule's own timing does not change."""
    setattr(rule, f"_orig_{field}", text)
