"""Reading limits, and which quotas a key follows."""

import random

import pytest

from celery_reliable.policy.limits import Quota, parse_concurrency, parse_rate
from celery_reliable.policy.quotas import (
    FORGET_AFTER,
    Given,
    dump,
    in_force,
    load_given,
    with_given,
)


@pytest.mark.parametrize(
    ("text", "size", "period"),
    [
        ("10/s", 10, 1),
        (" 10 / SEC ", 10, 1),
        ("100/15m", 100, 900),
        ("5,000/hour", 5000, 3600),
        ("5_000 per 1h30m", 5000, 5400),
        ("3 a day", 3, 86400),
        ("1 every 200ms", 1, 0.2),
        ("60/Min", 60, 60),
    ],
)
def test_rates_as_people_write_them(text, size, period):
    assert parse_rate(text) == Quota(size, period)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10", "not a rate"),
        ("0.5/s", "whole number"),
        ("-1/s", "not a rate"),
        ("1,5/s", "not a rate"),
        ("10/M", "minutes or months"),
        ("10/month", "unknown unit"),
        ("10/0s", "from 10 ms to a year"),
        ("10/500d", "from 10 ms to a year"),
        ("2000000/d", "from 1 to 1,000,000"),
    ],
)
def test_a_wrong_rate_says_why(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_rate(text)


def test_a_concurrency_is_a_whole_number_or_its_digits():
    assert parse_concurrency(3) == parse_concurrency(" 3 ") == Quota(3)
    for wrong in (True, 3.0, "three", None, -1, 10**7):
        with pytest.raises(ValueError, match=r"whole number|from 1 to"):
            parse_concurrency(wrong)


def test_any_text_is_a_rate_that_reads_back_or_an_error():
    rng, read = random.Random(1), 0
    pieces = [
        "",
        "1",
        "25",
        "0",
        ",000",
        ".5",
        "/",
        "/",
        " per ",
        " ",
        "s",
        "m",
        "h",
        "ms",
        "é",
        "²",
    ]
    for _ in range(20_000):
        try:
            quota = parse_rate("".join(rng.choices(pieces, k=rng.randrange(7))))
        except ValueError:
            continue
        read += 1
        assert parse_rate(str(quota)) == quota
    assert read > 50


def test_each_period_follows_its_newest_source_in_whatever_order_they_come():
    rng = random.Random(2)
    for _ in range(300):
        calls = [
            (
                rng.choice("abc"),
                Given(
                    at, tuple(Quota(rng.randrange(1, 9), p) for p in rng.sample((1, 60, 3600), 2))
                ),
            )
            for at in rng.sample(range(100), 6)
        ]
        given = {}
        for source, new in calls:
            given = load_given(dump(with_given(given, source, new)))
        latest = dict(sorted(calls, key=lambda call: call[1].at))
        expected = {q.period: q for each in sorted(latest.values()) for q in each.quotas}
        assert set(in_force(given)) == set(expected.values())


def test_the_stricter_of_two_quotas_of_one_call_holds_and_a_silent_source_is_forgotten():
    given = {"a": Given(0, (Quota(5), Quota(2))), "old": Given(0, (Quota(1, 60),))}
    assert in_force(given) == (Quota(1, 60), Quota(2))
    assert in_force(with_given(given, "a", Given(FORGET_AFTER + 1, (Quota(3),)))) == (Quota(3),)
