"""Hiding secret-looking values in the text that Celery makes of a call's arguments."""

import re
from collections.abc import Sequence

MASK = "'********'"

_SECRET = re.compile(
    r"pass(?!enger)|pwd|secret|token|credential|cookie|session|signature|auth(?!or(?!i[sz]))"
    r"|(api|access|private|signing|encryption).?key|^key$|card.?n|cvv|cvc|ssn|dsn|(^|_)(pin|otp)($|_)",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"""b?'(?:\\'|[^'])*(?:'|$)|b?"(?:\\.|[^"])*(?:"|$)|\w+|\s+|.""", re.DOTALL)
# Celery escapes no backslash in text, and no quote in bytes. So where these end cannot be told.
_DOUBTFUL = re.compile(r"^b'|\\'(?:[,:)\]}]|$)")
_WORD = re.compile(r"[\w-]+")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s']+@")
#: Inside one string: a query's ``name=value``, or JSON's ``"name": "value"``.
_PAIR = re.compile(r"""(?<![\w-])([\w-]+)(=|"\s*:\s*")""")
_VALUE = {"=": re.compile(r"(?:\\'|[^&;\s'])*"), '"': re.compile(r'(?:\\.|[^"])*')}


def looks_secret(name: str) -> bool:
    return bool(_SECRET.search(name.strip("'\"")))


def mask(text: str, positional_names: Sequence[str] = ()) -> str:
    """Mask the value after a secret-looking ``'name':`` or ``name=``, at any depth, and the
    items of the outer list whose parameters have such names. Where the text is ambiguous and a
    secret may follow, the rest is left out.
    """
    shown: list[str] = []
    depth = position = 0
    hiding_at: int | None = None
    previous = ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        closes, next_item = token in ")]}", token == ","
        if hiding_at == depth and (closes or next_item):
            hiding_at = None
        depth += (token in "([{") - closes
        if _DOUBTFUL.search(token):
            rest = text[match.start() :]
            names = [*positional_names[position:], *_WORD.findall(rest)]
            risky = hiding_at is not None or any(map(looks_secret, names))
            shown.append("…" if risky else rest)
            break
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
            shown.append(_mask_inside(token))
        previous = previous if token.isspace() else token
    return _URL_PASSWORD.sub(r"\1********@", "".join(shown))


def _mask_inside(text: str) -> str:
    shown, done = "", 0
    for pair in _PAIR.finditer(text):
        value = _VALUE[pair[2][-1]].match(text, pair.end())
        if value and pair.start() >= done and looks_secret(pair[1]):
            shown, done = f"{shown}{text[done : pair.end()]}********", value.end()
    return shown + text[done:]
