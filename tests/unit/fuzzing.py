"""Odd input for the parsers, and what makes a refusal clear."""

import math
import random
import re
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

SPACES = [" ", "  ", "\t", "\n", "\r\n", "\xa0", "\u202f", "\u3000"]
ODD = [
    *"0179 .,:/*?#-+_@%!{}[]()\\'\"eLMTZ",
    *"\0\x1b\n\xa0\u200b\ufeff\ud800\udfff٣７²½ſİß\N{EN DASH}😀",  # noqa: RUF001
    *["", "", "nan", "inf", "1e999", "9" * 12, "9" * 30, "9" * 5000, " " * 5000, "[" * 5000],
]
NOT_TEXT = [None, True, b"1", [1], {}, 1j, -1, 0, 1.5, float("nan"), float("inf"), 10**5000]

_PYTHONS_WORDS = re.compile(
    r"Exceeds the limit|invalid literal|could not convert|codec can't|values to unpack"
    r"|timedelta\(hours|recursion|not supported between|\.__[a-z]+__"
)


def cases(seed, count):
    """One generator, `count` times over."""
    return [random.Random(seed)] * count


def random_value(rng, depth=0):
    size = range(rng.randrange(4))
    match rng.randrange(4) if depth < 3 else 0:
        case 1:
            return [random_value(rng, depth + 1) for _ in size]
        case 2:
            return {rng.choice(ODD)[:9]: random_value(rng, depth + 1) for _ in size}
    plain = [None, True, rng.getrandbits(70), rng.random(), math.inf, rng.choice(ODD)[:9]]
    return rng.choice([*plain, Decimal("1.50"), UUID(int=7), datetime(2027, 1, 1, tzinfo=UTC)])


def mutated(rng, text):
    """With up to three pieces put in, taken out or repeated. Bytes stay bytes."""
    for _ in range(rng.randrange(4)):
        start = rng.randrange(len(text) + 1)
        piece = rng.choice(ODD)
        if isinstance(text, bytes):
            piece = rng.choice([piece.encode(errors="surrogatepass"), rng.randbytes(1)])
        if rng.random() < 0.1:
            piece = text[start : start + rng.randrange(9)] * rng.choice((2, 40))
        text = text[:start] + piece + text[start + rng.randrange(3) :]
    return text


def respelled(rng, text):
    """In any case, with any space for each of its own, and around it."""
    letters = (rng.choice(SPACES if c == " " else (c, c.upper())) for c in text)
    return rng.choice(["", *SPACES]) + "".join(letters) + rng.choice(["", *SPACES])


def outcome(parse, given, cause, *, errors=(ValueError,), longest=400):
    """The value, or None after a refusal that matches `cause` and is fit to store and show."""
    try:
        return parse(given)
    except Exception as error:
        said = str(error)
        shown = f"{type(error).__name__}: {said!a:.300}"
        assert type(error) in errors, shown
        assert re.search(cause, said) and not _PYTHONS_WORDS.search(said), shown
        assert said.isprintable() and len(said) <= longest, shown
        return None
