"""Keys: from a call's arguments to text, and from text to a digest."""

import hashlib
import inspect
import json
import re
import string
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from .parameters import signature_of
from .values import SCALARS, AsSent, canonical, plain_text, typed, unchanged

Key = str | Callable[..., object]
Renderer = Callable[[inspect.BoundArguments, AsSent], str | None]

_formatter = string.Formatter()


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
    raise ValueError(f"expected a format string or a callable, not {key!r}")


def _compile_format(template: str, signature: inspect.Signature, escape: bool) -> Renderer:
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
                raise ValueError(f"the call has no value for {{{field}}}: {error!r}") from None
            if conversion:
                value = _formatter.convert_field(_respelled(value), conversion)
            part = plain_text(value, spec or "", as_sent)
            is_plain = index == fields[-1] or not escape
            text += part if is_plain else _delimited(part, pieces[index + 1][0][:1])
        return text

    return render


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
    if type(value) in (list, tuple):
        return [_respelled(item) for item in value]
    if type(value) is dict:
        return {key: _respelled(value[key]) for key in sorted(value, key=typed)}
    return canonical(value) if isinstance(value, Decimal) else value
