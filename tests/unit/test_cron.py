import random
from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab
from cronsim import CronSim, CronSimError
from django.core.exceptions import ValidationError

from celery_reliable.models import Schedule
from celery_reliable.policy.cron import parse_cron
from celery_reliable.policy.timing import MISFIRE_CAP, Timing, due_occurrences
from celery_reliable.scheduling.celery_rules import timing_of

NEW_YORK = "America/New_York"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def fires(cron, count=5, zone="UTC", after="2027-01-01"):
    return Schedule(cron=cron, timezone=zone).upcoming(count, utc(after))


@pytest.mark.parametrize(
    ("cron", "zone", "after", "expected"),
    [
        ("30 1 * * *", NEW_YORK, "2027-11-07 00:00", "11-07 05:30, 11-08 06:30"),
        ("30 2 * * *", NEW_YORK, "2027-03-14 00:00", "03-14 07:00, 03-15 06:30"),
        ("0 * * * *", NEW_YORK, "2027-11-07 04:30", "11-07 05:00, 11-07 06:00, 11-07 07:00"),
        ("0 5-5 * * *", "UTC", "2027-01-01 00:00", "01-01 05:00, 01-02 05:00"),
        ("0 0 13 * 5", "UTC", "2027-01-02 00:00", "01-08 00:00, 01-13 00:00"),
        ("0 */5 * * * *", "UTC", "2027-01-01 00:00", "01-01 00:05, 01-01 00:10"),
        ("0 */2 * * *", NEW_YORK, "2027-03-14 04:30", "03-14 05:00, 03-14 08:00"),
        ("30 0-23 * * *", NEW_YORK, "2027-03-14 06:00", "03-14 06:30, 03-14 07:00, 03-14 07:30"),
        ("30 1 * * *", NEW_YORK, "2027-11-07 06:15", "11-08 06:30"),
        ("*/30 1 7 11 *", NEW_YORK, "2027-11-07 05:45", "11-07 06:00, 11-07 06:30"),
        ("15 2 * * *", "Australia/Lord_Howe", "2027-10-02 00:00", "10-02 15:30, 10-03 15:15"),
        ("0 0 */2 * 1", "UTC", "2027-01-01 00:00", "01-11 00:00, 01-25 00:00"),
        ("0 0 L * *", "UTC", "2027-01-01 00:00", "01-31 00:00, 02-28 00:00"),
        ("0 0 * * 5#2,1", "UTC", "2027-01-01 00:00", "01-04 00:00, 01-08 00:00, 01-11 00:00"),
        ("0 0 * * 5L", "UTC", "2027-01-01 00:00", "01-29 00:00, 02-26 00:00"),
        ("0 0 30 2 mon", "UTC", "2027-01-01 00:00", "02-01 00:00, 02-08 00:00"),
    ],
)
def test_cron_cases(cron, zone, after, expected):
    times = [utc(f"2027-{time}") for time in expected.split(", ")]
    assert fires(cron, len(times), zone, after) == times


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("  0\t9  * *   MON-Fri\n", "0 9 * * 1-5"),
        ("0 9 * January,feb Monday", "0 9 * 1,2 1"),
        ("0, 30 9 - 10 * * *", "0,30 9,10 * * *"),
        ("@DAILY", "0 0 * * *"),
        ("0 0 ? * sun-sun", "0 0 * * 0"),
        ("0 0 * * 7", "0 0 * * 0"),
        ("0 0 * * fri-mon", "0 0 * * 0,1,5,6"),
        ("00 05 l * ?", "0 5 L * *"),
        ("0 0 * * FRI#2", "0 0 * * 5#2"),
    ],
)
def test_expressions_as_people_type_them(typed, clean):
    assert fires(typed, 9) == fires(clean, 9)
    assert fires(typed, zone=" america/new york ") == fires(clean, zone=NEW_YORK)


@pytest.mark.parametrize(
    ("cron", "cause"),
    [
        *[("60 * * * *", "minute"), ("0 24 * * *", "hour"), ("0 0 0 * *", "day of month")],
        *[("0 0 * 13 *", "month"), ("0 0 * * 8", "day of week"), ("61 0 0 * * *", "second")],
        *[
            ("R * * * *", "minute.*random"),
            ("0 H * * *", "hour.*random"),
            ("*/0 * * * *", "minute"),
        ],
        *[("0 0 30 2 *", "never fires"), ("* * * *", "five fields"), ("@reboot", "@daily")],
        *[("0 0 * * 5#6", "day of week"), ("1,,2 * * * *", "minute"), ("*/90 * * * *", "step")],
    ],
)
def test_wrong_expressions_name_the_field(cron, cause):
    with pytest.raises(ValidationError, match=cause) as refusal:
        Schedule(name="n", task="t", cron=cron).save()
    assert list(refusal.value.message_dict) == ["cron"]


@pytest.mark.parametrize(
    ("cron", "words"),
    [
        ("30 2 * * *", "At 02:30 every day"),
        ("* * * * *", "Every minute"),
        ("*/15 9-17 * * mon-fri", "Every 15 minutes during hours 9 to 17, on Monday to Friday"),
        ("*/25 * * * *", "At minutes 0, 25 and 50 of every hour"),
        ("0 0 13 * 5", "At 00:00, on day 13 of the month and also on Friday"),
        ("0 0 */15 * 5", "At 00:00, on days 1, 16 and 31 of the month if it is Friday"),
        ("0 0 1-31 * 5", "At 00:00 every day"),
        ("0 9 L 3 *", "At 09:00, on the last day of the month, in March"),
        ("0 9 * * 5#2", "At 09:00, on the second Friday of the month"),
        ("*/10 * * * * *", "Every 10 seconds"),
        ("@hourly", "At minute 0 of every hour"),
    ],
)
def test_words(cron, words):
    assert Schedule(cron=cron).describe() == words


def random_field(rng, low, high):
    first, last = sorted(rng.choices(range(low, high + 1), k=2))
    step = rng.randrange(2, 6)
    stepped = f"{low}-{high}/{step}"
    return rng.choice(
        ["*", "*", f"*/{step}", str(first), f"{first}-{last}", f"{first},{last}", stepped]
    )


def test_against_cronsim_in_many_zones():
    rng = random.Random(4)
    changes = {
        NEW_YORK: ("2027-03-14", "2027-11-07"),
        "Europe/London": ("2027-03-28", "2027-10-31"),
        "Europe/Dublin": ("2027-03-28", "2027-10-31"),
        "Australia/Sydney": ("2027-04-03", "2027-10-02"),
        "America/Santiago": ("2027-04-04", "2027-09-05"),
        "America/Havana": ("2027-03-14", "2027-11-07"),
        "Pacific/Chatham": ("2027-04-03", "2027-09-25"),
        "Asia/Kathmandu": ("2027-01-01", "2028-02-28"),
    }
    compared = 0
    for _ in range(400):
        zone = rng.choice(list(changes))
        hours = random_field(rng, 0, rng.choice((4, 23)))
        days = [random_field(rng, *limits) for limits in ((1, 31), (1, 12), (0, 6))]
        cron = " ".join(
            [rng.choice(["0", "30", "*/30", "15,45"]), hours, *rng.choice([days, "***"])]
        )
        start = utc(rng.choice(changes[zone])) - timedelta(hours=6)
        try:
            expected = [
                t.astimezone(UTC)
                for t in islice(CronSim(cron, start.astimezone(ZoneInfo(zone))), 40)
            ]
        except CronSimError:
            continue
        expected = sorted(set(expected))  # it repeats a fire for each time that a gap swallowed
        assert Schedule(cron=cron, timezone=zone).upcoming(len(expected), start) == expected, (
            cron,
            zone,
        )
        compared += 1
    assert compared > 350


def test_a_celery_crontab_keeps_celerys_meaning():
    rng = random.Random(5)
    for _ in range(150):
        fields = [
            random_field(rng, *limits) for limits in ((0, 59), (0, 23), (0, 6), (1, 28), (1, 12))
        ]
        last = utc("2027-01-01 00:00:01")
        mine = Schedule(**timing_of(crontab(*fields))).upcoming(4, last)
        for time in mine:
            theirs = crontab(*fields, nowfun=lambda last=last: last)
            assert last + theirs.remaining_estimate(last) == time, fields
            last = time


def test_misfire_policies_account_for_every_occurrence():
    rng, start = random.Random(6), utc("2027-01-01")
    for _ in range(200):
        step = timedelta(seconds=rng.choice((7, 60, 3600)))
        now = start + step * rng.uniform(0, rng.choice((3, 30, 1500)))
        timing = Timing(step, UTC, start)
        every = [start, *timing.following(start, now)]
        late = [time for time in every if now - time > timedelta(seconds=60)]
        on_time = every[len(late) :]
        expected = {
            "skip": on_time,
            "latest": on_time or late[-1:],
            "all": late[-MISFIRE_CAP:] + on_time,
        }
        for policy, wanted in expected.items():
            fired, missed = due_occurrences(timing, start, now, policy)
            assert fired == wanted
            skipped = every[: len(every) - len(fired)]
            assert bool(missed) == bool(skipped)
            if missed:
                assert (missed.first, missed.last) == (skipped[0], skipped[-1])
                assert missed.count == (len(skipped) if len(late) <= MISFIRE_CAP + 1 else None)


def test_years_of_missed_seconds_are_not_walked():
    timing = Timing(parse_cron("* * * * * *"), UTC, utc("2020-01-01"))
    fired, missed = due_occurrences(timing, utc("2020-01-01"), utc("2027-01-01"), "all")
    assert (len(fired), missed.count) == (MISFIRE_CAP + 61, None)
