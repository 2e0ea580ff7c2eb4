"""Durations, backoff, keys and grace. Random cases are seeded."""

import inspect
import random
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from celery_reliable import Backoff
from celery_reliable.policy.durations import format_duration, to_long_seconds, to_seconds
from celery_reliable.policy.grace import Grace
from celery_reliable.policy.keys import compile_key, typed_text
from celery_reliable.policy.rules import BreakerRules, Rules, load_rules


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(5, 5), (0.5, 0.5), (timedelta(minutes=2), 120), ("90", 90), ("500ms", 0.5)],
        *[("1h30m", 5400), (" 1H 30M ", 5400), ("3d", 259200), ("1.5 hours", 5400)],
        *[("2 min, 5 sec", 125), ("5\u00a0m", 300)],
    ],
)
def test_durations(value, seconds):
    assert to_seconds(value) == seconds


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *[
            (-1, "negative"),
            ("-5m", "negative"),
            ("5x", "unknown unit"),
            ("1 month", "unknown unit"),
        ],
        *[("", "not a duration"), ("1h30", "not a duration"), ("1,5h", "not a duration")],
        *[(True, "not a duration"), (None, "not a duration"), (float("nan"), "100 years")],
        *[(float("inf"), "100 years"), (10**400, "100 years")],
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_durations(value, cause):
    with pytest.raises(ValueError, match=cause):
        to_seconds(value)


def test_a_capital_m_is_refused_where_months_are_plausible():
    assert [to_long_seconds(text) for text in ("6m", "6 MIN", "1H30M")] == [360, 360, 5400]
    with pytest.raises(ValueError, match="minutes or months"):
        to_long_seconds(" 6 M")


def test_a_formatted_duration_reads_back():
    rng = random.Random(1)
    for _ in range(2000):
        seconds = rng.randrange(10 ** rng.randrange(1, 11)) / 1000
        assert to_seconds(format_duration(seconds)) == pytest.approx(seconds, abs=1e-6)


def test_exponential_backoff():
    assert Backoff.exponential(initial="1s", cap=5, attempts=6).waits == (1, 2, 4, 5, 5)
    assert Backoff.exponential(initial=1, attempts=1).waits == ()
    assert Backoff.exponential(initial=1, factor=10, attempts=5000).attempts == 5000


def test_rules_survive_storage_and_jitter_only_lengthens():
    rng = random.Random(2)
    for _ in range(500):
        waits = [rng.choice((0, 0.5, 60)) for _ in range(rng.randrange(8))]
        backoff = Backoff(waits, jitter=rng.choice((0, 0.1, 1)))
        breaker = rng.choice((None, BreakerRules(3, 1.5, 0)))
        rules = Rules(
            backoff, rng.choice((0, 9.5)), breaker, *(rng.random() < 0.5 for _ in range(5))
        )
        assert load_rules(rules.stored) == rules
        for attempt, wait in enumerate(waits, 1):
            assert wait <= rules.wait_after_failure(attempt) <= wait * (1 + backoff.jitter)
        assert rules.wait_after_failure(len(waits) + 1) is None


def render(key, function, *args, **kwargs):
    signature = inspect.signature(function)
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    return typed_text(call) if key is None else compile_key(key, signature)(call)


def pair(a, b=(1, 2)):
    pass


@pytest.mark.parametrize(
    "key", [None, "{a}:{b}", "{a!r}:{b!s}", lambda a, b: f"{a}{b}", lambda *all: all]
)
def test_how_a_call_is_spelled_never_changes_its_key(key):
    assert (
        render(key, pair, {"x": 1, "y": (2,)})
        == render(key, pair, {"y": [2], "x": 1}, [1, 2])
        == render(key, pair, b=(1, 2), a={"x": 1, "y": [2]})
        != render(key, pair, {"x": 1, "y": (3,)})
    )


NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize("key", [None, "{a}:{b}", lambda a, b: (a, b), lambda a, b: a])
@pytest.mark.parametrize(
    ("one", "equal", "other"),
    [
        (Decimal("10"), Decimal("10.00"), Decimal("1")),
        (Decimal("1E+2"), Decimal("100"), Decimal("100.01")),
        (Decimal("-0.00"), Decimal("0"), Decimal("1E-999999")),
        (Decimal(f"0.{'1' * 40}"), Decimal(f"0.{'1' * 40}0"), Decimal(f"0.{'1' * 39}2")),
        ([Decimal("0.5")], [Decimal("0.50")], [Decimal("5")]),
        (10, 10.0, 10.5),
        (NOON, NOON.astimezone(timezone(timedelta(hours=-5))), NOON + timedelta(hours=5)),
    ],
)
def test_equal_values_give_one_key(key, one, equal, other):
    assert render(key, pair, one) == render(key, pair, equal) != render(key, pair, other)


class Opaque:
    def __init__(self, content):
        self.content = content

    def __repr__(self):
        return "opaque"


def test_a_tuple_key_reads_objects_by_content_and_not_by_repr():
    keys = [render(lambda *all: all, pair, Opaque(n)) for n in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_a_key_is_its_text_but_the_default_key_is_typed():
    assert render("n:{a}", pair, 7) == render("n:{a}", pair, "7") == "n:7"
    assert render("{a}:{b}", pair, 7, 42) == render(lambda a, **_: f"{a}:42", pair, 7) == "7:42"
    assert render(lambda *all: all, pair, 7, 42) == render(lambda *all: all, pair, "7", "42")
    assert render("{a} {b:.2f}", pair, Decimal("10.00"), Decimal(3)) == "10 3.00"
    assert render("url:{a}", pair, "http://x") == "url:http://x"
    assert render("{a[id]}", pair, {"id": 3}) == "3"
    assert render(lambda a, b: None, pair, 1) is None
    values = (
        7,
        "7",
        7.5,
        True,
        1,
        None,
        "null",
        [7],
        "[7]",
        b"7",
        Decimal(7),
        {7: 1},
        {"7": 1},
        {7},
    )
    assert len({render(None, pair, value) for value in values}) == len(values)


@pytest.mark.parametrize("template", ["{a}:{b}", "{a}{b}", "{a}\\{b}", "{a}::{b}|", "{a}|{b}"])
def test_different_fields_never_collide(template):
    rng, seen = random.Random(3), {}
    for _ in range(5000):
        values = tuple("".join(rng.choices(":\\|x", k=rng.randrange(4))) for _ in "ab")
        assert seen.setdefault(render(template, pair, *values), values) == values


def test_grace():
    grace = Grace(0)

    def steady(start, end):
        for tick in range(start * 2, end * 2 + 1):
            grace.contact(tick / 2)

    steady(0, 4)
    assert not grace.allows(10, 4)  # it may have started just after an outage
    steady(4, 20)
    assert grace.allows(10, 20)
    assert not grace.allows(10, 26)  # it is in a gap now
    steady(23, 24)
    assert grace.allows(10, 24)
    assert not grace.allows(2, 24)  # three seconds are an outage for a short lease
    grace.failure()
    steady(24, 33)
    assert not grace.allows(10, 33)
    steady(33, 34)
    assert grace.allows(10, 34)
