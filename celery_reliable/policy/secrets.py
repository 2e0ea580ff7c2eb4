"""Cutting known secrets from a text, however they are spelled there."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from operator import eq
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from .inline_secrets import MASK, Span, without

#: A shorter value would be found all over a text.
MIN_LENGTH = 3
#: A value shorter than this is cut only where it stands as a word of its own.
SHORT = 8
#: Spellings times characters, which is about a second.
MAX_WORK = 10**9
MAX_SECRETS = 20_000
_HEAD, _LONGEST_REPR = 48, 4096

_TRIVIAL = {"true", "false", "none", "null", "yes", "off"}
_SCHEME = re.compile(r"(?i:bearer|basic|token|digest|apikey|bot) +(\S+)")
_ASSIGNED = re.compile(r"=([^;&\s\"']+)")
#: Letters and digits that are no part of the next word, and what precedes a line number.
_BEFORE = re.compile(r"(?:%[0-9A-Fa-f]{2}|\\[nrt]|\bline )$")


def _as_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeError:
        return text.encode(errors="replace")


_WRITERS: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: repr(text)[1:-1],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text + "'\"")[1:-4],  # as it is written beside both kinds of quote
    lambda text: ascii(text + "'\"")[1:-4],
    lambda text: text.replace("'", "\\'"),  # Celery's saferepr
    lambda text: repr(_as_bytes(text))[2:-1],
    lambda text: repr(_as_bytes(text) + b"'\"")[2:-4],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: quote(_as_bytes(text)),
    lambda text: quote(_as_bytes(text), safe=""),
    lambda text: quote(_as_bytes(text), safe="!#$%&'()*+,/:;=?@[]~"),  # requests, in a whole URL
    lambda text: quote_plus(_as_bytes(text)),
)


class Secrets:
    """The masked values of one or more calls."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = frozenset(values)

    def cut(self, text: str) -> str:
        if not self.values:
            return text
        if len(self.values) > MAX_SECRETS or len(self._spellings) * len(text) > MAX_WORK:
            return MASK
        return without(text, (span for each in self._spellings for span in _spans(each, text)))

    def cut_key(self, key: str) -> str:
        """A key has a backslash before each separator that is inside one of its fields."""
        if not self.values:
            return key
        shown = self.cut(key)
        plain = re.sub(r"\\(.)", r"\1", shown)
        return shown if (cut := self.cut(plain)) == plain else cut

    @cached_property
    def _spellings(self) -> set[str]:
        found = {part for value in self.values for part in _parts(value) if _is_telling(part)}
        for _ in range(2):  # an error often quotes what is quoted already
            odd = [text for text in found if not re.fullmatch(r"[\w.-]*", text, re.ASCII)]
            # A long one is found by its lines and words.
            found |= {write(text) for text in odd if len(text) < 10_000 for write in _WRITERS}
        return found


def _parts(value: str) -> Iterator[str]:
    """An error may have only the token of ``Bearer token``, one cookie, or one line of a key."""
    yield from (value, value.strip(), unquote(value), unquote_plus(value))
    if scheme := _SCHEME.fullmatch(value):
        yield scheme[1]
    yield from (part for part in _ASSIGNED.findall(value) if len(part) >= SHORT)
    yield from (part for part in value.split() if len(part) >= 2 * SHORT)


def _is_telling(value: str) -> bool:
    return len(value.strip("* ")) >= MIN_LENGTH and value.lower() not in _TRIVIAL


def _spans(spelling: str, text: str) -> Iterator[Span]:
    """A long one is found by its start, because Celery shortens a value before we see its text."""
    head = spelling[:_HEAD] if len(spelling) > 2 * _HEAD else spelling
    start = text.find(head)
    while start >= 0:
        end = start + len(spelling)
        if not text.startswith(spelling, start):
            same = map(eq, spelling, text[start : start + _LONGEST_REPR])
            end = start + sum(takewhile(bool, same))
        if len(spelling) >= SHORT or _stands_alone(text, start, end):
            yield start, end
        start = text.find(head, end)


def _stands_alone(text: str, start: int, end: int) -> bool:
    before = text[max(start - 6, 0) : start]
    if text[end : end + 1].isalnum():
        return False
    if known := _BEFORE.search(before):
        return known[0] != "line " or not text[start:end].isdigit()
    return not before[-1:].isalnum()
