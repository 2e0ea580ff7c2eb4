"""Any cron expression gives its fires or a clear error. Random cases are seeded."""

import calendar
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from celery_reliable.policy import cron as module
from celery_reliable.policy.cron import MAX_LENGTH, MONTHS, WEEKDAYS, parse_cron
from celery_reliable.policy.cron_words import describe_cron
from celery_reliable.policy.times import EARLIEST, LATEST
from celery_reliable.policy.timing import Timing

from .fuzzing import cases, mutated, outcome, respelled

CAUSE = (
    "^(second|minute|hour|day of month|month|day of week): |write|fields|not one of|at most|that is"
)
NEW_YORK = ZoneInfo("America/New_York")


def random_field(rng, low, high, names=(), special=()):
    def value():
        number = rng.randint(low, high)
        name = names[(number - low) % len(names)].lower() if names else ""
        return rng.choice([name, name[:3], ""]) or f"{number:0{rng.randint(1, 2)}}"

    def item():
        step, span = rng.randint(1, high), f"{value()}-{value()}"
        plain = [value(), span, f"{span}/{step}", f"{value()}/{step}", f"*/{step}"]
        return rng.choice([*plain, *(form.format(value(), rng.randint(1, 5)) for form in special)])

    return rng.choice(["*", item(), item(), f"{item()} , {item()}"])


def random_dates(rng):
    day, month = random_field(rng, 1, 31, special=["l"]), random_field(rng, 1, 12, MONTHS)
    return f"{day} {month} {random_field(rng, 0, 7, WEEKDAYS, ['{}l', 'l{}', '{}#{}'])}"


def falls_on(cron, day):
    weekday, left = day.isoweekday() % 7, calendar.monthrange(day.year, day.month)[1] - day.day
    places = {f"{weekday}#{(day.day + 6) // 7}", left < 7 and f"l{weekday}"}
    by_date = day.day in cron.day.values or (cron.day.special and not left)
    by_week = weekday in cron.weekday.values or places & set(cron.weekday.special)
    return day.month in cron.month.values and (all if cron.both_days else any)([by_date, by_week])


def test_the_next_day_is_the_one_that_a_walk_through_the_calendar_finds():
    for rng in cases(1, 80):
        text, both = f"0 0 {random_dates(rng)}", rng.random() < 0.5
        if cron := outcome(lambda text, both=both: parse_cron(text, both), text, "never fires"):
            assert parse_cron(respelled(rng, text), both) == cron
            day = date(2027, 1, 1) + timedelta(rng.randrange(40_000))
            found = cron.after(datetime(day.year, day.month, day.day, tzinfo=UTC), UTC)
            while not falls_on(cron, day := day + timedelta(1)):
                pass
            assert found and found.date() == day, text


def test_any_expression_gives_fires_and_words_or_a_clear_error():
    others = ["@daily", "cron(15 10 ? * 2-6 *)", "0 15 10 lw * ? 2031", "rate(5 minutes)", "09:30"]
    for rng in cases(2, 300):
        clock = [random_field(rng, 0, high) for high in (59, 59, 23)][rng.randrange(2) :]
        text = rng.choice([" ".join([*clock, random_dates(rng)])] * 9 + others)
        if cron := outcome(parse_cron, mutated(rng, text), CAUSE, longest=2 * MAX_LENGTH):
            assert describe_cron(cron)
            moment = rng.choice([EARLIEST, LATEST, datetime(2027, 3, 14, 6, 59, 59, tzinfo=UTC)])
            found = Timing(cron, NEW_YORK, moment).after(moment)
            assert found is None or moment < found <= LATEST


def test_an_expression_past_the_limit_is_refused_unread():
    longest = "0," * 495 + "0  * * * *"
    assert len(longest) == MAX_LENGTH and parse_cron(longest) == parse_cron("@hourly")
    with pytest.raises(ValueError, match="at most 1000 characters"):
        parse_cron(longest + " ")


@pytest.mark.parametrize("word", ["jul", "all", "last"])
def test_a_wrong_weekday_is_quoted_whole(word):
    with pytest.raises(ValueError, match=f"day of week: '{word}' is not"):
        parse_cron(f"0 0 * * {word}")


@pytest.mark.parametrize(
    ("text", "moment", "expected", "most"),
    [
        ("* * 2 8-14 3 */7", "2027-01-01 00:00", None, 110),  # only ever in the skipped hour
        ("* * 2 * * *", "2027-03-14 06:00", "2027-03-15 06:00", 2),
        ("* * * * * *", "2027-11-07 05:10", "2027-11-07 05:10:01", 2),
        ("* * 1 * * *", "2027-11-07 05:59:59", "2027-11-07 06:00", 2),
        ("* 0-59 1 * * *", "2027-11-07 06:00", "2027-11-08 06:00", 2),
    ],
)
def test_a_change_of_the_clocks_is_not_walked_second_by_second(
    monkeypatch, text, moment, expected, most
):
    cron, match, asked = parse_cron(text), module._match, []

    def counted(pattern, wall):
        asked.append(wall)
        assert len(asked) <= most
        return match(pattern, wall)

    monkeypatch.setattr(module, "_match", counted)
    found = cron.after(datetime.fromisoformat(f"{moment}Z"), NEW_YORK)
    assert found == (expected and datetime.fromisoformat(f"{expected}Z"))
