"""Keys: from a call's arguments to text, and from text to a digest."""

import dataclasses
import enum
import hashlib
import inspect
import json
import pickle
import re
import string
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any
from uuid import UUID

Key = str | Callable[..., object]
Renderer = Callable[[inspect.BoundArguments], str | None]

_formatter = string.Formatter()
_SCALARS = (str, int, float, Decimal, UUID, date, time, enum.Enum)
_EXACT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)


def digest(*parts: str) -> str:
    """128 bits in hex, so that neither a key's length nor a collation matters to the database."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def typed_text(call: inspect.BoundArguments) -> str:
    """All of a call's arguments as text that keeps ``7`` and ``"7"`` apart."""
    return ", ".join(f"{name}={_typed(value)}" for name, value in sorted(call.arguments.items()))


def same_value(one: object, other: object) -> bool:
    return _typed(one) == _typed(other)


def arguments_key(call: inspect.BoundArguments) -> str:
    """`IdempotentTask`'s key. Keys are shown to operators, and arguments may be secret."""
    return f"arguments {digest(typed_text(call))}"


def plain_text(value: object, spec: str = "") -> str:
    """One value as it stands in a key."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        value = _typed(value)
    elif not spec:
        value = _canonical(value)
    return format(value, spec)


def compile_key(key: object, signature: inspect.Signature) -> Renderer:
    """Check a key against a task's parameters. Raises ``ValueError`` with the cause."""
    if isinstance(key, str):
        return _compile_format(key, signature)
    if callable(key):
        return _compile_callable(key, signature)
    raise ValueError(f"expected a format string or a callable, not {key!r}")


def _compile_format(template: str, signature: inspect.Signature) -> Renderer:
    if not template.strip():
        raise ValueError("the key is empty")
    pieces = list(_formatter.parse(template))
    parameters = signature.parameters
    extra = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
    fields = [index for index, piece in enumerate(pieces) if piece[1] is not None]
    for index in fields:
        name = re.split(r"[.\[]", pieces[index][1] or "")[0].strip()
        if name not in parameters and not (extra and name.isidentifier()):
            known = ", ".join(parameters) or "none"
            raise ValueError(f"{{{name}}} names no parameter (the task has: {known})")

    def render(call: inspect.BoundArguments) -> str:
        values = {**call.arguments.get(extra or "", {}), **call.arguments}
        text = ""
        for index, (literal, field, spec, conversion) in enumerate(pieces):
            text += literal
            if field is None:
                continue
            try:
                value = _formatter.get_field(field.strip(), (), values)[0]
            except (LookupError, AttributeError, TypeError) as error:
                raise ValueError(f"the call has no value for {{{field}}}: {error!r}") from None
            if conversion:
                value = _formatter.convert_field(_respelled(value), conversion)
            part = plain_text(value, spec or "")
            text += part if index == fields[-1] else _delimited(part, pieces[index + 1][0][:1])
        return text

    return render


def _delimited(text: str, following: str) -> str:
    """Escape a field so that its end can be told, whatever its value."""
    text = text.replace("\\", "\\\\")
    if following in ("", "\\"):
        return text + "\\|"
    return text.replace(following, "\\" + following)


def _compile_callable(function: Callable[..., object], signature: inspect.Signature) -> Renderer:
    own = inspect.signature(function)
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    named = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    open_ended = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    by_name = (
        not any(p.kind is p.VAR_POSITIONAL for p in (*parameters, *own.parameters.values()))
        and _accepts(own, [], positional + named)
    )  # fmt: skip
    if not (by_name or open_ended or _accepts(own, positional, named)):
        raise ValueError(f"the callable takes {own}, not the task's arguments {signature}")

    def render(call: inspect.BoundArguments) -> str | None:
        args, kwargs = _respelled(call.args), _respelled(call.kwargs)
        if by_name:
            args, kwargs = [], dict(zip(positional, args, strict=True)) | kwargs
        value = function(*args, **kwargs)
        if isinstance(value, list | tuple):  # its parts are text, as a format string's are
            value = [plain_text(part) if isinstance(part, _SCALARS) else part for part in value]
        return None if value is None else plain_text(value)

    return render


def _accepts(signature: inspect.Signature, positional: list[str], named: list[str]) -> bool:
    try:
        signature.bind(*positional, **dict.fromkeys(named))
    except TypeError:
        return False
    return True


def _respelled(value: Any) -> Any:
    """The one spelling of a value that user code sees: lists for tuples, and sorted dicts."""
    if type(value) in (list, tuple):
        return [_respelled(item) for item in value]
    if type(value) is dict:
        return {key: _respelled(value[key]) for key in sorted(value, key=_typed)}
    return _canonical(value) if isinstance(value, Decimal) else value


def _canonical(value: Any) -> Any:
    """One form for equal numbers and equal instants, such as 10.00 from a column and a typed 10."""
    if isinstance(value, Decimal) and value.is_finite():
        shortest = value.normalize(_EXACT) if value else Decimal()
        return Decimal(format(shortest, "f")) if shortest.adjusted() in range(100) else shortest
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    return value


def _typed(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return _typed(value.value)
    value = _canonical(value)
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_typed, value)) + "]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{_typed(k)}: {_typed(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "set(" + ", ".join(sorted(map(_typed, value))) + ")"
    if isinstance(value, bytes | Decimal | UUID | date | time | timedelta):
        return repr(value)
    if hasattr(value, "model_dump"):  # a worker receives a pydantic model as this dict
        return _typed(value.model_dump(mode="json"))
    if hasattr(value, "__json__"):
        return _typed(value.__json__())
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__qualname__ + _typed(fields)
    return f"{type(value).__qualname__}({hashlib.sha256(pickle.dumps(value, 5)).hexdigest()})"
