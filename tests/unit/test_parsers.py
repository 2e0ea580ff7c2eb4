"""Any duration, rate, time or zone gives a value or a clear error. Random cases are seeded."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from celery_reliable import Backoff
from celery_reliable.policy.durations import MAX_SECONDS, to_long_seconds, to_seconds
from celery_reliable.policy.limits import MOST, Quota, parse_concurrency, parse_rate
from celery_reliable.policy.quotas import Given, Term, dump, in_force, load_given, load_terms
from celery_reliable.policy.times import find_zone, parse_time, zone_names

from .fuzzing import NOT_TEXT, cases, mutated, outcome, respelled

UNITS = {"ms": 0.001, "sec": 1, "seconds": 1, "min": 60, "h": 3600, "hours": 3600, "d": 86400}
DURATION = "duration|negative|unknown unit|may mean"
LIMIT = "not a rate|whole number|a limit is from|the period of"
TIME = "not a time|year|month|day|hour|minute|second|offset"


def random_duration(rng):
    parts = [(rng.randrange(20, 99), rng.choice(list(UNITS))) for _ in range(rng.randint(1, 3))]
    words = (f"{count}{rng.choice(['', ' ', '.0 '])}{unit}" for count, unit in parts)
    text = rng.choice(["", " ", ", ", " and "]).join(words)
    return text, sum(count * UNITS[unit] for count, unit in parts)


def test_durations():
    for rng in cases(1, 400):
        text, seconds = random_duration(rng)
        clock = str(timedelta(seconds=seconds))
        text = rng.choice([text, f"every {text}", clock, f"{seconds:f}"])
        assert to_seconds(respelled(rng, text)) == pytest.approx(seconds)
        found = outcome(rng.choice([to_seconds, to_long_seconds]), mutated(rng, text), DURATION)
        assert found is None or 0 <= found <= MAX_SECONDS


def test_rates_and_concurrencies():
    for rng in cases(2, 400):
        (period, seconds), size = random_duration(rng), rng.randint(1, 10 ** rng.randrange(7))
        per = rng.choice(["/", " / ", " per ", " every "])
        text = f"{size:{rng.choice(['', ',', '_'])}}{per}{period}"
        assert parse_rate(respelled(rng, text)) == Quota(size, round(seconds, 3))
        if rate := outcome(parse_rate, mutated(rng, text), LIMIT):
            assert parse_rate(str(rate)) == rate
        assert parse_concurrency(respelled(rng, str(size))) == Quota(size)
        found = outcome(parse_concurrency, mutated(rng, str(size)), LIMIT)
        assert found is None or 1 <= found.size <= MOST


def test_times():
    forms = ["%Y-%m-%d %H:%M:%S%z", "%Y/%m/%d, %I:%M:%S %p %z", "%Y%m%dt%H%M%S.%f%z"]
    for rng in cases(3, 400):
        zone = timezone(timedelta(minutes=rng.randint(-1439, 1439)))
        time = datetime.fromtimestamp(rng.randrange(2 * 10**11), zone)
        text = time.strftime(rng.choice(forms)).lower()
        assert parse_time(respelled(rng, text)) == time
        if found := outcome(parse_time, mutated(rng, text), TIME):
            assert parse_time(found.isoformat()) == found
            found.replace(tzinfo=found.tzinfo or zone).astimezone(UTC)


def test_zones():
    names = sorted(zone_names().values())
    for rng in cases(4, 60):
        name = rng.choice(names)
        assert find_zone(respelled(rng, name.lower().replace("_", " "))).key == name
        outcome(find_zone, mutated(rng, name), "not an IANA time zone")


def test_stored_quotas():
    for rng in cases(5, 300):
        quotas = (Quota(rng.randint(1, MOST)), Quota(3, rng.choice((0.01, 60.0))))
        terms, given = (Term("id", "source", quotas),), {"source": Given(1.8e9, quotas)}
        assert (load_terms(dump(terms)), load_given(dump(given))) == (terms, given)
        found = outcome(load_given, mutated(rng, dump(given)), "unreadable") or {}
        for term in outcome(load_terms, mutated(rng, dump(terms)), "unreadable") or ():
            found[term.limit] = Given(0, term.quotas)
        for quota in in_force(found):
            assert 1 <= quota.size <= MOST and 0 <= quota.period <= MAX_SECONDS


@pytest.mark.parametrize(
    ("parse", "cause"),
    [
        *[(to_seconds, DURATION), (parse_rate, LIMIT), (parse_concurrency, LIMIT)],
        (lambda value: Backoff([1], jitter=value), "jitter"),
        (lambda value: Backoff(value), "list of waits"),
        (lambda value: Backoff.exponential(attempts=value), "attempts"),
        (lambda value: Backoff.exponential(initial=0, factor=value), "factor"),
    ],
)
def test_a_value_of_any_type_or_size(parse, cause):
    for value in (*NOT_TEXT, -(10**5000), {1: 10**5000}, "x" * 10**5):
        outcome(parse, value, cause)


@pytest.mark.parametrize("parse", [to_long_seconds, parse_rate, parse_time, find_zone])
@pytest.mark.parametrize("start", ["", "-", "1M", "1/", "every "])
def test_long_text_is_refused_and_not_quoted_in_full(parse, start):
    """A pattern that went back over it at each digit would take many minutes."""
    assert outcome(parse, start + "1" * 300_000 + "!", f"{DURATION}|{LIMIT}|time") is None


def test_any_space_is_a_space():
    assert to_seconds("1h\tand\xa05m") == 3900
    assert parse_rate("3\xa0/\xa01h\n30m") == Quota(3, 5400)
    assert parse_concurrency("3\xa0") == Quota(3)
    assert parse_time("2027-01-31 9:30\u202fPM") == datetime(2027, 1, 31, 21, 30)


@pytest.mark.parametrize("offset", ["+01:60", "-0199", "+24:00", "-99"])
def test_an_offset_that_no_clock_has_is_refused(offset):
    with pytest.raises(ValueError, match="an offset is from -23:59 to"):
        parse_time(f"2027-01-31 09:30{offset}")


@pytest.mark.parametrize("factor", [10**400, float("inf")], ids=["huge", "infinite"])
def test_an_enormous_factor_goes_straight_to_the_cap(factor):
    assert Backoff.exponential(factor=factor, cap=9, attempts=4).waits == (1, 9, 9)
    assert Backoff.exponential(initial=0, factor=factor, attempts=3).waits == (0, 0)
