"""Keys: from a call's arguments to text, and from text to a digest."""

import enum
import hashlib
import inspect
import json
import re
import string
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from .parameters import signature_of
from .quoting import LONGEST, quoted
from .text import printable
from .values import SCALARS, AsSent, canonical, plain_text, typed, unchanged

Key = str | Callable[..., object]
Renderer = Callable[[inspect.BoundArguments, AsSent], str | None]

#: Characters that a field's format may ask for, as its width or its precision.
WIDEST = 10_000

_formatter = string.Formatter()
# Python's own format spec. A date's is free text, and a Decimal's may end at a NUL.
_SPEC = re.compile(
    r"(?:.?[<>=^])?[-+ z#]*(?P<width>\d*+)[,_]?(?:\.(?P<precision>\d*+)[,_]?)?"
    r"(?P<type>[a-zA-Z%]?)(?:\0.*)?",
    re.DOTALL,
)


def digest(*parts: str) -> str:
    """128 bits in hex, so that neither a key's length nor a collation matters to the database."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def held_key(task: str, key_digest: str, scope: str | None) -> str:
    """What a job holds, and no other may: its key, among those of its task and its tenant."""
    return digest(task, key_digest) if scope is None else digest(task, key_digest, scope)


def next_key(held: str) -> str:
    """Stands for a key until its holder ends, so that at most one job waits to inherit it."""
    return digest(held)


def ordering_gate(key_digest: str) -> str:
    """Apart from a breaker's, which is its key's digest."""
    return digest("ordering", key_digest)


def debounce_gate(task: str, key_digest: str, scope: str | None) -> str:
    return digest("debounce", held_key(task, key_digest, scope))


def read_name(name: object, what: str) -> str:
    """Of a step or an event. An id gives the same name as its text."""
    if not isinstance(name, SCALARS):
        raise TypeError(f"The {what}'s name is text, not a {type(name).__name__}")
    if not (text := plain_text(name).strip()):
        raise ValueError(f"The {what}'s name is empty")
    return text


def event_gate(name: str, scope: str | None) -> str:
    return digest("event", name) if scope is None else digest("event", name, scope)


def open_key(gate: str) -> str:
    """What the one job of a debounce key holds that still takes calls."""
    return digest("open", gate)


def typed_text(call: inspect.BoundArguments, as_sent: AsSent = unchanged) -> str:
    """All of a call's arguments as text that keeps ``7`` and ``"7"`` apart."""
    arguments = sorted(call.arguments.items())
    return ", ".join(f"{name}={typed(value, as_sent)}" for name, value in arguments)


def arguments_key(call: inspect.BoundArguments, as_sent: AsSent = unchanged) -> str:
    """`IdempotentTask`'s key. Keys are shown to operators, and arguments may be secret."""
    return f"arguments {digest(typed_text(call, as_sent))}"


def compile_key(key: object, signature: inspect.Signature, *, escape: bool = True) -> Renderer:
    """Check a key against a task's parameters. Raises ``ValueError`` with the cause."""
    if isinstance(key, str):
        return _compile_format(key, signature, escape)
    if callable(key):
        return _compile_callable(key, signature)
    raise ValueError(f"expected a format string or a callable, not {quoted(key)}")


def _compile_format(template: str, signature: inspect.Signature, escape: bool) -> Renderer:
    if not template.strip():
        raise ValueError("the key is empty")
    pieces = _read_template(template)
    parameters = signature.parameters
    extra = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
    fields = [index for index, piece in enumerate(pieces) if piece[1] is not None]
    for index in fields:
        name = re.split(r"[.\[]", (pieces[index][1] or "").strip())[0]
        if name not in parameters and not (extra and name.isidentifier()):
            known = ", ".join(parameters) or "none"
            raise ValueError(f"{_braced(name)} names no parameter (the task has: {known})")

    def render(call: inspect.BoundArguments, as_sent: AsSent = unchanged) -> str:
        values = {**call.arguments.get(extra or "", {}), **call.arguments}
        text = ""
        for index, (literal, field, spec, conversion) in enumerate(pieces):
            text += literal
            if field is None:
                continue
            try:
                value = _formatter.get_field(field.strip(), (), values)[0]
            except (LookupError, AttributeError, TypeError) as error:
                why = quoted(error)
                raise ValueError(f"the call has no value for {_braced(field)}: {why}") from None
            if conversion:
                value = _formatter.convert_field(_respelled(value), conversion)
            part = (
                _formatted(value, field, spec, as_sent) if spec else plain_text(value, "", as_sent)
            )
            is_plain = index == fields[-1] or not escape
            text += part if is_plain else _delimited(part, pieces[index + 1][0][:1])
        return text

    return render


class _Anything:
    """Has every attribute and item, so that only a field's syntax can be wrong."""

    def __getattribute__(self, name: str) -> Any:
        return self

    def __getitem__(self, key: object) -> Any:
        return self


def _read_template(template: str) -> list[tuple[str, str | None, str | None, str | None]]:
    """Python finds most mistakes only when it has values, which would be at the first call."""
    try:
        pieces = list(_formatter.parse(template))
        for _, field, _, conversion in pieces:
            anything: Any = _Anything()
            _formatter.get_field((field or "").strip(), anything, anything)
            _formatter.convert_field("", conversion)
    except ValueError as error:
        why = printable(error)
        raise ValueError(f"{quoted(template)} is not a format string: {why}") from None
    for _, field, spec, _ in pieces:
        shown = _braced(f"{field}:{spec}")
        if re.search(r"\{[^{}]*\}", spec or ""):
            raise ValueError(
                f"{shown} has a field inside its format, which only a callable can fill"
            )
        parts = _SPEC.fullmatch(spec or "")
        if parts and any(float(size or 0) > WIDEST for size in parts.group("width", "precision")):
            raise ValueError(f"{shown}: a width or a precision is at most {WIDEST:,}")
    return pieces


def _formatted(value: object, field: str, spec: str, as_sent: AsSent) -> str:
    if _is_too_long(value.value if isinstance(value, enum.Enum) else value, spec):
        why = f"it has over {WIDEST:,} digits"
    else:
        try:
            return plain_text(value, spec, as_sent)
        except OverflowError:
            why = "it is out of range"
        except UnicodeError:
            why = "the format is not valid Unicode"
        except TypeError:
            why = "it takes no format"
        except ValueError as error:
            why = printable(error)[:LONGEST]
    shown = _braced(f"{field}:{spec}")
    raise ValueError(f"cannot write the call's {type(value).__name__} as {shown}: {why}")


def _is_too_long(value: object, spec: str) -> bool:
    """Without its exponent, a Decimal of a few characters may fill the memory."""
    if not isinstance(value, Decimal) or abs(value.adjusted()) <= WIDEST:
        return False
    parts = _SPEC.fullmatch(spec)
    if not parts or parts["type"] not in ("f", "F", "%"):
        return False
    return bool(value) if value.adjusted() > 0 else not parts["precision"]


def _braced(field: str) -> str:
    return f"{{{printable(field[:LONGEST])[:LONGEST]}}}"


def _delimited(text: str, following: str) -> str:
    """Escape a field so that its end can be told, whatever its value."""
    text = text.replace("\\", "\\\\")
    if following in ("", "\\"):
        return text + "\\|"
    return text.replace(following, "\\" + following)


def _compile_callable(function: Callable[..., object], signature: inspect.Signature) -> Renderer:
    ask = compile_call(function, signature)

    def render(call: inspect.BoundArguments, as_sent: AsSent = unchanged) -> str | None:
        value = ask(call)
        if isinstance(value, list | tuple):  # its parts are text, as a format string's are
            value = [plain_text(part) if isinstance(part, SCALARS) else part for part in value]
        return None if value is None else plain_text(value, "", as_sent)

    return render


def compile_call(
    function: Callable[..., object], signature: inspect.Signature
) -> Callable[[inspect.BoundArguments], object]:
    """Check a callable that is to get a task's arguments. Raises ``ValueError`` with the cause."""
    own = signature_of(function)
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

    def ask(call: inspect.BoundArguments) -> object:
        args, kwargs = _respelled(call.args), _respelled(call.kwargs)
        if by_name:
            args, kwargs = [], dict(zip(positional, args, strict=True)) | kwargs
        return function(*args, **kwargs)

    return ask


def _accepts(signature: inspect.Signature, positional: list[str], named: list[str]) -> bool:
    try:
        signature.bind(*positional, **dict.fromkeys(named))
    except TypeError:
        return False
    return True


def _respelled(value: Any) -> Any:
    """The one spelling of a value that user code sees: lists for tuples, and sorted dicts."""
    try:
        return _respell(value)
    except RecursionError:
        raise ValueError("an argument holds itself, or is nested too deeply for a key") from None


def _respell(value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_respell(item) for item in value]
    if type(value) is dict:
        return {key: _respell(value[key]) for key in sorted(value, key=typed)}
    return canonical(value) if isinstance(value, Decimal) else value
