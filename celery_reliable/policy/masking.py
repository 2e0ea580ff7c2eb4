"""Hiding secret-looking values in the text that Celery makes of a call's arguments."""

import re
from collections.abc import Sequence

MASK = "'********'"

_SECRET = re.compile(
    r"pass(?!enger)|pwd|secret|token|credential|cookie|session|signature|auth(?!or(?!i[sz]))"
    r"|(api|access|private|signing|encryption).?key|^key$|card.?n|cvv|cvc|ssn|dsn|(^|_)(pin|otp)($|_)",
    re.IGNORECASE,
)
# Celery escapes quotes but not backslashes, so a quote before a comma or bracket may be an end.
_TOKEN = re.compile(
    r"""b?'(?:\\'(?!, ['\[({]|[)\]}]|$)|[^'])*(?:'|$)|b?"(?:\\.|[^"])*(?:"|$)|\w+|\s+|.""",
    re.DOTALL,
)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s@]+@")


def looks_secret(name: str) -> bool:
    return bool(_SECRET.search(name.strip("'\"")))


def mask(text: str, positional_names: Sequence[str] = ()) -> str:
    """Mask the value after a secret-looking ``'name':`` or ``name=``, at any depth, and the
    items of the outer list whose parameters have such names.
    """
    shown: list[str] = []
    depth = position = 0
    hiding_at: int | None = None
    previous = ""
    for token in _TOKEN.findall(text):
        closes, next_item = token in ")]}", token == ","
        if hiding_at == depth and (closes or next_item):
            hiding_at = None
        depth += (token in "([{") - closes
        if hiding_at is not None:
            continue
        position += next_item and depth == 1
        starts_item = not token.isspace() and not closes and previous in ("(", "[", ",")
        at_top = depth - (token in "([{") == 1 and position < len(positional_names)
        if starts_item and at_top and looks_secret(positional_names[position]):
            shown.append(MASK)
            hiding_at = 1
        elif token in ":=" and looks_secret(previous):
            shown.append(f": {MASK}" if token == ":" else f"={MASK}")
            hiding_at = depth
        else:
            shown.append(token)
        previous = previous if token.isspace() else token
    return _URL_PASSWORD.sub(r"\1********@", "".join(shown))
