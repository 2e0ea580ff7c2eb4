"""Fields that take values as people write them, and put them into fixtures exactly."""

import json
import sys
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import models
from django.forms.fields import InvalidJSONInput, JSONString
from kombu.utils import json as kombu_json

from ..db.clock import InstantField
from ..db.support import dialect_of
from ..policy.durations import format_duration, to_long_seconds
from ..policy.times import EARLIEST, LATEST, parse_time

if TYPE_CHECKING:
    _DurationField = models.DurationField[Any, Any]
    _JSONField = models.JSONField[Any, Any]
else:
    _DurationField, _JSONField = models.DurationField, models.JSONField

#: What stands where JSON stopped making sense, and what was probably meant.
_JSON_SLIPS = {
    ("'", "\N{LEFT DOUBLE QUOTATION MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}"): (
        'Text goes in straight double quotes: "text".'
    ),
    ("True", "False", "None"): "Write true, false and null.",
    ("(",): "A list goes in square brackets.",
    ("]", "}", ","): "Is there a comma too many?",
}


def _to_timedelta(value: Any) -> timedelta | None:
    if value is None or value == "":
        return None
    try:
        return timedelta(seconds=to_long_seconds(value))
    except ValueError as error:
        cron = isinstance(value, str) and ("*" in value or "@" in value)
        hint = ". A cron expression belongs in the field cron" if cron else ""
        raise ValidationError(f"{error}{hint}") from None


def _exactly(duration: timedelta) -> str:
    seconds = duration.total_seconds()
    return f"{seconds:f}s" if duration.microseconds % 1000 else format_duration(seconds)


class DurationInput(forms.Field):
    def prepare_value(self, value: Any) -> Any:
        return _exactly(value) if isinstance(value, timedelta) else value

    def to_python(self, value: Any) -> timedelta | None:
        return _to_timedelta(value)


class DurationField(_DurationField):
    """Takes seconds, a ``timedelta`` or text such as ``"5m"``."""

    def to_python(self, value: Any) -> timedelta | None:
        return _to_timedelta(value)

    def get_prep_value(self, value: Any) -> timedelta | None:
        return _to_timedelta(value)

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        return super().get_db_prep_value(_to_timedelta(value), connection, prepared)

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        if not compiler.query.subquery:
            days = f"{timedelta.max.days} days"
            sql, params = dialect_of(compiler.connection).clamped(sql, params, f"-{days}", days)
        return sql, params

    def value_to_string(self, obj: models.Model) -> str:
        value = self.value_from_object(obj)
        return "" if value is None else _exactly(value)

    def formfield(self, **kwargs: Any) -> Any:
        return super().formfield(**{"form_class": DurationInput, **kwargs})


class _Uncut(datetime):
    """Django's JSON fixtures cut a time to milliseconds, unless it claims to have no fraction."""

    microsecond = 0


class TimeField(InstantField):
    """Takes text too. A time past the end of Python's calendar is read as that end."""

    def to_python(self, value: Any) -> Any:
        try:
            return parse_time(value) if isinstance(value, str) else super().to_python(value)
        except ValueError as error:
            raise ValidationError(str(error)) from None

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        if not compiler.query.subquery:
            sql, params = dialect_of(compiler.connection).clamped(sql, params, EARLIEST, LATEST)
        return super().select_format(compiler, sql, params)

    def from_db_value(self, value: datetime | None, *_: object) -> datetime | None:
        return value and max(min(value.replace(tzinfo=UTC), LATEST), EARLIEST)

    def value_from_object(self, obj: models.Model) -> Any:
        value = super().value_from_object(obj)
        if not (isinstance(value, datetime) and value.microsecond % 1000):
            return value
        if yaml := sys.modules.get("django.core.serializers.pyyaml"):  # which goes by exact type
            yaml.DjangoSafeDumper.add_representer(_Uncut, yaml.DjangoSafeDumper.represent_datetime)
        return _Uncut.combine(value.date(), value.timetz())


class ArgumentsEncoder(kombu_json.JSONEncoder):  # type: ignore[misc]
    """Keeps dates, decimals and UUIDs as Celery's JSON serializer does."""


class ArgumentsDecoder(json.JSONDecoder):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(object_hook=self._revive, **kwargs)

    @staticmethod
    def _revive(value: dict[str, Any]) -> Any:
        try:
            return kombu_json.object_hook(value)
        except Exception:  # one row's bad value must not fail the query that reads them all
            return value


def to_json(value: Any) -> str:
    """The same text for equal values. Raises ``ValueError`` or ``TypeError`` for what a JSON
    column would refuse.
    """
    text = json.dumps(value, cls=ArgumentsEncoder, allow_nan=False, ensure_ascii=False)
    text.encode()  # which a lone surrogate fails
    if "\\u0000" in text.replace("\\\\", ""):
        raise ValueError("text cannot hold a NUL character")
    return json.dumps(json.loads(text), sort_keys=True)  # by now every key is text


def from_json(text: str) -> Any:
    """Raises ``ValueError`` with the cause and the place of a slip."""
    try:
        return json.loads(text, cls=ArgumentsDecoder)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        rest = text[error.pos :]
        hint = next((f" {hint}" for slip, hint in _JSON_SLIPS.items() if rest.startswith(slip)), "")
        where = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"not JSON: {error.msg.removesuffix(' at')} at {where}.{hint}") from None


class ArgumentsInput(forms.JSONField):
    def to_python(self, value: Any) -> Any:
        if self.disabled or not isinstance(value, str) or isinstance(value, JSONString):
            return value
        try:
            found = from_json(value) if value.strip() else None
        except ValueError as error:
            raise ValidationError(str(error)) from None
        return JSONString(found) if isinstance(found, str) else found

    def bound_data(self, data: Any, initial: Any) -> Any:
        return initial if self.disabled else InvalidJSONInput(data or "")  # shown as it was typed


class ArgumentsField(_JSONField):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs |= {"encoder": ArgumentsEncoder, "decoder": ArgumentsDecoder}
        kwargs |= {"null": True, "blank": True}
        super().__init__(*args, **kwargs)

    def value_to_string(self, obj: models.Model) -> Any:
        """With its types spelled out, or a fixture would turn a date or a decimal into text."""
        return json.loads(json.dumps(self.value_from_object(obj), cls=ArgumentsEncoder))

    def formfield(self, **kwargs: Any) -> Any:
        return super().formfield(**{"form_class": ArgumentsInput, **kwargs})
