"""Tags: from a task's option, or a call's, to their texts."""

import inspect
from collections.abc import Callable, Iterable

from .keys import compile_call, compile_key, digest
from .values import SCALARS, AsSent, plain_text

MOST_TAGS, LONGEST_TAG = 50, 255

Tagger = Callable[[inspect.BoundArguments, AsSent], list[str]]


def compile_tags(option: object, signature: inspect.Signature) -> Tagger | None:
    """Each is a key, and a callable may give several. Raises ``ValueError`` with the cause."""
    keys = _several(option)
    if len(keys) > MOST_TAGS:
        raise ValueError(f"a call has at most {MOST_TAGS} tags, not {len(keys)}")
    # Not escaped, as a reader writes the same text by hand.
    formats = [compile_key(key, signature, escape=False) for key in keys if not callable(key)]
    functions = [compile_call(key, signature) for key in keys if callable(key)]

    def render(call: inspect.BoundArguments, as_sent: AsSent) -> list[str]:
        found = [each(call, as_sent) for each in formats]
        return read_tags([*found, *(tag for ask in functions for tag in _several(ask(call)))])

    return render if keys else None


def read_tags(given: object) -> list[str]:
    """One tag or several, each once. None among them stands for no tag."""
    tags = list(dict.fromkeys(tag_text(tag) for tag in _several(given) if tag is not None))
    if len(tags) > MOST_TAGS:
        raise ValueError(f"A call has at most {MOST_TAGS} tags, not {len(tags):,}")
    for tag in tags:
        if not 0 < len(tag) <= LONGEST_TAG:
            raise ValueError(f"A tag is 1 to {LONGEST_TAG} characters, not {len(tag):,}")
    return tags


def tag_text(tag: object) -> str:
    if not isinstance(tag, SCALARS):
        raise TypeError(f"A tag is text, a number or a UUID, not a {type(tag).__name__}")
    return plain_text(tag).strip()


def scope_digest(scope: str | None) -> str:
    return "" if scope is None else digest(scope)


def _several(given: object) -> list[object]:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict):
        return list(given)
    return [] if given is None else [given]
