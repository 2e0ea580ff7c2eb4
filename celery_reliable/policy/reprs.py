"""Masking a call of which only the text is known: a caller's own, or one from an earlier release.

The text is read back into values, and never run. Where that cannot be done for sure, what may be
secret is left out.
"""

import ast
import re
from contextlib import suppress
from typing import Any

from .inline_secrets import MASK, secret_spans, without
from .masking import Masker, Verbatim
from .secret_names import looks_secret

MAX_TEXT = 20_000

# Celery escapes no backslash in text, and no quote in bytes. So where these end cannot be told.
_DOUBTFUL = re.compile(r"\bb'|\\'(?:[,:)\]}]|$)")
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_LITERAL = re.compile(r"""['"\d]""")
_WORD = re.compile(r"[\w-]+")


def mask_repr(text: str, masker: Masker, task: str) -> str:
    """`text` stands for the args or the kwargs of a call of `task`."""
    text = text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"
    try:
        if _DOUBTFUL.search(text):
            raise ValueError
        value = _read(ast.parse(_source(text), mode="eval").body, masker)
    except _UNREADABLE:
        return _safe_start(text, masker, task)
    if isinstance(value, dict):
        masked = masker.call(task, (), value)[1]
    elif isinstance(value, list | tuple):
        masked = masker.call(task, value, {})[0]
    else:
        masked = masker.value(value)
    return repr(masked) if masker.hid_any else text


def split_repr(text: str) -> list[tuple[str | None, str]] | None:
    """The text of each of a call's args, or of its kwargs with their names. None if unsure."""
    if len(text) > MAX_TEXT or _DOUBTFUL.search(text):
        return None
    with suppress(*_UNREADABLE):
        match ast.parse(_source(text or "()"), mode="eval").body:
            case ast.Tuple(items) | ast.List(items):
                return [(None, ast.unparse(item)) for item in items]
            case ast.Dict(keys, items):
                names = [key.value if isinstance(key, ast.Constant) else None for key in keys]
                if all(isinstance(name, str) for name in names):
                    return list(zip(map(str, names), map(ast.unparse, items), strict=True))
    return None


def _source(text: str) -> str:
    return re.sub(r"\\(?!')", r"\\\\", text).replace("\n", "\\n").replace("\r", "\\r")


def _read(node: ast.expr | None, masker: Masker) -> Any:
    if isinstance(node, ast.Constant):
        return Verbatim("...") if node.value is ... else node.value
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        items = [_read(item, masker) for item in node.elts]
        return tuple(items) if isinstance(node, ast.Tuple) else items
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_read(name, masker): _read(item, masker) for name, item in pairs}
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
        args = [_read(item, masker) for item in node.args]
        kwargs = {each.arg: _read(each.value, masker) for each in node.keywords}
        args, kwargs = masker.value(args), masker.value(kwargs)
        parts = [*map(repr, args), *(f"{name}={item!r}" for name, item in kwargs.items())]
        return Verbatim(f"{ast.unparse(node.func)}({', '.join(parts)})")
    if isinstance(node, ast.Name | ast.Attribute | ast.UnaryOp):
        return Verbatim(ast.unparse(node))
    raise ValueError


def _safe_start(text: str, masker: Masker, task: str) -> str:
    known, end = masker.parameters_of(task), len(text)
    words = list(_WORD.finditer(text))
    if secret := [w for w in words if looks_secret(w[0]) or w[0] in known.secret]:
        # {"value": ..., "name": "X-Api-Key"} has its name last.
        end = next(w for w in words if w is secret[0] or w[0].lower() in ("value", "values")).end()
    if text.startswith("{"):
        end = 1 if known.more in known.secret else end
    else:
        # No argument starts before the comma that has its number.
        for index, comma in enumerate([0, *(found.start() for found in re.finditer(",", text))]):
            name = known.name_at(index)
            if name in known.secret or looks_secret(name):
                end = min(end, comma + 1)
                break
    if not _LITERAL.search(text.replace(f"'{MASK}'", "")):  # a caller's own, as "(<card>,)"
        end = len(text)
    start = text[:end]
    return without(start, secret_spans(start)) + ("…" if end < len(text) else "")
