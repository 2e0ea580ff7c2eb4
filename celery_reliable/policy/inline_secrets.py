"""Secrets inside one string: a URL's user info, a query, a header line, a piece of JSON."""

import re
from collections.abc import Iterable, Iterator

from .secret_names import MAX_NAME, any_looks_secret, looks_secret

MASK = "********"

Span = tuple[int, int]

_USER_INFO = re.compile(r"://([^/\s:?#]*)(?::([^/\s]*|(?!\d*/)[^\s@]{1,100}))?@")
#: With these a lone user is a token. With ``ssh://git@host`` it is not.
_WEB = ("http", "https", "ws", "wss", "redis")
#: In an error's text, a quote or a bracket may be what ends the URL.
_PARAMETER = re.compile(rf"""[?&]([\w.-]{{1,{MAX_NAME}}}+)=([^&#\s"'\\<>)]+)""")
_OPTION = re.compile(rf"--([\w-]{{1,{MAX_NAME}}}+) {{1,9}}+(?!-)(\S+)")
_NAME = re.compile(
    rf"""(?<![\w.-])([\w.-]{{1,{MAX_NAME}}}+)(\]?\\{{0,7}}["']?[ \t]{{0,9}}[:=][ \t]*+)"""
)
#: `_NAME` backwards, because finding a separator is far quicker than trying every word.
_NAME_BEFORE = {
    separator: re.compile(
        rf"""{separator}[ \t]{{0,9}}+["']?\\{{0,7}}+\]?([\w.-]{{1,{MAX_NAME}}})"""
    )
    for separator in ":="
}
_QUOTED = re.compile(
    r"""b?\\{1,7}"(.*?)(?:\\{1,7}"|$)|b?"((?:\\.|[^"])*+)|b?'((?:\\.|[^'])*+)""", re.DOTALL
)
_IN_QUERY = re.compile(r"((?:(?i:bearer|basic|token) +)?[^&;\s]*)")
_IN_JSON = re.compile(r"(\[[^\]]*\]?|\{[^}]*\}?|[^,}\]\s]*)")
_IN_LINE = re.compile(r"([^\r\n]*)")


def may_have_secrets(text: str) -> bool:
    return any(_in_urls(text)) or any(_in_options(text)) or _has_secret_name(text)


def secret_spans(text: str) -> list[Span]:
    spans = [*_in_urls(text), *_in_options(text)]
    if _has_secret_name(text):
        spans += _after_names(text)
    return [(start, end) for start, end in spans if text[start:end] not in ("", MASK)]


def cut_from_urls(text: str) -> str:
    """For errors and tracebacks, where the wider rules would take source code for secrets."""
    in_queries = (pair.span(2) for pair in _PARAMETER.finditer(text) if looks_secret(pair[1]))
    return without(text, [*_in_urls(text), *in_queries])


def without(text: str, spans: Iterable[Span]) -> str:
    """Spans that overlap get one mask."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += (text[done:start], MASK)
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _in_urls(text: str) -> Iterator[Span]:
    for url in _USER_INFO.finditer(text) if "@" in text else ():
        user_is_token = url[2] in (None, "", "x-oauth-basic")
        if not user_is_token:
            yield url.span(2)
        elif text[max(url.start() - 5, 0) : url.start()].lower().endswith(_WEB):
            yield url.span(1)


def _in_options(text: str) -> Iterator[Span]:
    return (option.span(2) for option in _OPTION.finditer(text) if looks_secret(option[1]))


def _has_secret_name(text: str) -> bool:
    return any(
        any_looks_secret([name[::-1] for name in set(pattern.findall(text[::-1]))])
        for separator, pattern in _NAME_BEFORE.items()
        if separator in text
    )


def _after_names(text: str) -> Iterator[Span]:
    at = 0
    while pair := _NAME.search(text, at):
        name, separator, at = pair[1], pair[2], pair.end()
        # Neither "session:42", which is a cache's key, nor "http://auth:8000".
        is_header = name == "authorization" or name.startswith("x-") or not name.islower()
        if not looks_secret(name) or (separator == ":" and not is_header):
            continue
        quoted_name = '"' in separator or "'" in separator
        bare = _IN_QUERY if "=" in separator else _IN_JSON if quoted_name else _IN_LINE
        value = _QUOTED.match(text, at) or bare.match(text, at)
        if value and value[0] not in ("null", "true", "false", "None", "True", "False"):
            yield value.span(value.lastindex or 0)
            at = value.end()
