"""Fields that take values as people write them."""

import json
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import models
from kombu.utils import json as kombu_json

from ..policy.durations import format_duration, to_long_seconds


def _to_timedelta(value: Any) -> timedelta | None:
    if value is None or value == "":
        return None
    try:
        return timedelta(seconds=to_long_seconds(value))
    except ValueError as error:
        raise ValidationError(str(error)) from None


class DurationInput(forms.Field):
    def prepare_value(self, value: Any) -> Any:
        return format_duration(value.total_seconds()) if isinstance(value, timedelta) else value

    def to_python(self, value: Any) -> timedelta | None:
        return _to_timedelta(value)


if TYPE_CHECKING:
    _DurationField = models.DurationField[Any, Any]
else:
    _DurationField = models.DurationField


class DurationField(_DurationField):
    """Takes seconds, a ``timedelta`` or text such as ``"5m"``."""

    def to_python(self, value: Any) -> timedelta | None:
        return _to_timedelta(value)

    def get_prep_value(self, value: Any) -> timedelta | None:
        return _to_timedelta(value)

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        return super().get_db_prep_value(_to_timedelta(value), connection, prepared)

    def value_to_string(self, obj: models.Model) -> str:
        value = self.value_from_object(obj)
        return "" if value is None else format_duration(value.total_seconds())

    def formfield(self, **kwargs: Any) -> Any:
        return super().formfield(**{"form_class": DurationInput, **kwargs})


class ArgumentsEncoder(kombu_json.JSONEncoder):  # type: ignore[misc]
    """Keeps dates, decimals and UUIDs as Celery's JSON serializer does."""


def require_storable(value: Any) -> None:
    """Raises ``ValueError`` or ``TypeError`` for what a JSON column would refuse."""
    text = json.dumps(value, cls=ArgumentsEncoder, allow_nan=False, ensure_ascii=False)
    text.encode()  # which a lone surrogate fails
    if "\\u0000" in text.replace("\\\\", ""):
        raise ValueError("text cannot hold a NUL character")


class ArgumentsDecoder(json.JSONDecoder):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(object_hook=self._revive, **kwargs)

    @staticmethod
    def _revive(value: dict[str, Any]) -> Any:
        try:
            return kombu_json.object_hook(value)
        except Exception:  # one row's bad value must not fail the query that reads them all
            return value
