"""Times, zones, intervals and other dialects of cron, as people type them."""

import random
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from celery_reliable.policy.cron import parse_cron
from celery_reliable.policy.durations import to_seconds
from celery_reliable.policy.times import find_zone, parse_time


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("2030-03-01 17.45", "2030-03-01 17:45"),
        ("2030-03-01 17.45.30", "2030-03-01 17:45:30"),
        ("2030-03-01 1745", "2030-03-01 17:45"),
        (" 2030/3/1, 5:45 p.m. ", "2030-03-01 17:45"),
        ("2030-03-01 12am", "2030-03-01 00:00"),
        ("20300301t174530.5z", "2030-03-01 17:45:30.5Z"),
        ("2030-03-01 17:45 utc", "2030-03-01 17:45Z"),
        ("2030-03-01 17:45 -0500", "2030-03-01 22:45Z"),
    ],
)
def test_times(typed, clean):
    assert parse_time(typed) == datetime.fromisoformat(clean)


@pytest.mark.parametrize(
    "typed",
    [
        "2030-03-01 17-15",
        "2030-03-01 17,45",
        "01/03/2030",
        "2030-03-01 17pm",
        "2030-02-30",
        "2030131",
    ],
)
def test_a_time_that_could_be_misread_is_refused(typed):
    with pytest.raises(ValueError, match=typed):
        parse_time(typed)


@pytest.mark.parametrize(
    ("typed", "likely"), [("PST", "America/Los_Angeles"), ("new york", "America/New_York")]
)
def test_a_wrong_zone_names_the_likely_one(typed, likely):
    with pytest.raises(ValueError, match=f"did you mean '{likely}'"):
        find_zone(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("Every 5 Minutes", 300), ("every hour", 3600), ("00:05:00", 300), ("1 day, 0:00:01", 86401)],
)
def test_intervals(typed, seconds):
    assert to_seconds(typed) == seconds


def test_an_interval_with_two_readings_is_refused():
    with pytest.raises(ValueError, match="may mean 5h30m or 5m30s"):
        to_seconds("05:30")


@pytest.mark.parametrize(
    ("typed", "dialect", "ours"),
    [
        ("0 12 * * ? *", "AWS", "0 12 * * *"),
        ("cron(15 10 ? * 2-6 *)", "AWS", "15 10 * * mon-fri"),
        ("0 9 ? * 6#3 2031", "AWS", "0 9 * * fri#3"),
        ("0 15 10 ? * 6L *", "Quartz", "0 15 10 * * friL"),
        ("0 12 ? * L *", "AWS", "0 12 * * sat"),
        ("09:30", "every day", "30 9 * * *"),
        ("Daily", "", "@daily"),
    ],
)
def test_another_dialect_is_refused_with_our_spelling(typed, dialect, ours):
    with pytest.raises(ValueError, match=dialect or "write") as refusal:
        parse_cron(typed)
    assert parse_cron(str(refusal.value).split("write")[1].split("'")[1]) == parse_cron(ours)


@pytest.mark.parametrize("day", ["3W", "LW", "L-2"])
def test_no_spelling_is_offered_where_we_have_none(day):
    with pytest.raises(ValueError, match=r"AWS.*has no spelling here"):
        parse_cron(f"0 12 {day} * ? *")


def test_any_time_reads_back():
    rng = random.Random(11)
    for _ in range(500):
        time = datetime.fromtimestamp(rng.uniform(0, 2e11), UTC)
        assert parse_time(time.isoformat(rng.choice("T "))) == time
        assert parse_time(f"{time:%Y/%m/%d %I.%M %p}Z") == time.replace(second=0, microsecond=0)


@pytest.mark.parametrize("parse", [parse_time, to_seconds, parse_cron])
def test_any_text_gives_a_value_or_a_value_error(parse):
    rng, accepted = random.Random(11), 0
    good = [
        "2030-03-01 17:45:30+01:00",
        "every 5 minutes",
        "1 00:05:00",
        "0 12 * * ? *",
        "0 9 * * 1",
    ]
    for _ in range(3000):
        text = list(rng.choice(good))
        for _ in range(rng.randrange(4)):
            text[rng.randrange(len(text))] = rng.choice([*"019:.-+?*/#L ٣²\0", "", "999999999999"])
        with suppress(ValueError):
            accepted += parse("".join(text)) is not None
    assert 100 < accepted < 2000
