"""One tick at a time, in this process."""

from datetime import UTC, datetime, timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db import connection

from celery_reliable import operations, testing
from celery_reliable.broker.message import Message
from celery_reliable.models import Job, Schedule
from celery_reliable.policy.timing import jitter_offset
from celery_reliable.scheduling import ticking
from tests.beat.test_firing import add, fires

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db")]

HOUR = timedelta(hours=1)


def tick(db, at=None):
    ticking.review_edited(db.app)
    ticking.fire_due(db.app, {}, at)


@pytest.mark.parametrize(
    ("misfire", "kept"), [("latest", [4]), ("all", [0, 1, 2, 3, 4]), ("skip", [])]
)
def test_misfire(db, misfire, kept):
    schedule = add("a", cron="@hourly", misfire=misfire)
    first = schedule.next_fire_at
    tick(db, first + 4.5 * HOUR)
    assert fires(schedule) == [first + n * HOUR for n in kept]
    skips = [(skip.reason, skip.first, skip.count) for skip in schedule.skips.all()]
    assert skips == ([] if misfire == "all" else [("misfire", first, 5 - len(kept))])
    schedule.refresh_from_db()
    assert schedule.next_fire_at == first + 5 * HOUR


def test_starts_at_ends_at_and_no_drift(db):
    start = datetime.now(UTC) + HOUR
    schedule = add("a", every="1h", starts_at=start, ends_at=start + 2 * HOUR)
    for n in range(-1, 5):
        tick(db, start + n * HOUR + timedelta(seconds=45))
    assert fires(schedule) == [start, start + HOUR, start + 2 * HOUR]
    assert Schedule.objects.get().next_fire_at is None


def test_jitter_is_a_function_of_the_schedule_and_the_occurrence(db):
    schedule = add("a", cron="@hourly", jitter="10m")
    jobs = testing.fire_schedules(schedule.next_fire_at + 9 * HOUR)
    delays = [job.due_at - job.scheduled_for for job in jobs]
    assert delays == [jitter_offset("a", job.scheduled_for, timedelta(minutes=10)) for job in jobs]
    assert len(set(delays)) == 10
    assert timedelta() <= min(delays) <= max(delays) <= timedelta(minutes=10)


def test_a_stale_save_never_winds_the_schedule_back(db):
    schedule = add("a", cron="@hourly")
    stale, first = Schedule.objects.get(), schedule.next_fire_at
    tick(db, first)
    for copy in (stale, schedule):
        copy.priority = 3
        copy.save()
    row = Schedule.objects.get()
    assert (row.next_fire_at, row.last_fired_at, row.priority) == (first + HOUR, first, 3)


def test_an_occurrence_never_fires_again_even_if_its_job_is_gone(db):
    first = add("a", cron="@hourly").next_fire_at
    tick(db, first)
    Job.objects.all().delete()
    Schedule.objects.update(next_fire_at=first)
    tick(db, first)
    assert not Job.objects.exists()


def test_an_edit_of_the_call_keeps_an_occurrence_that_is_due(db):
    due = datetime.now(UTC) - timedelta(seconds=5)
    schedule = add("a", cron="@yearly", next_fire_at=due)
    Schedule.objects.update(args=["edited"])
    tick(db)
    assert (fires(schedule), testing.enqueued()[0].args) == ([due], ("edited",))


def test_a_row_that_is_enabled_again_waits_even_if_no_beat_saw_it_disabled(db):
    add("a", cron="@yearly", next_fire_at=datetime.now(UTC) - HOUR)
    operations.set_enabled(Schedule.objects.all(), False)
    operations.set_enabled(Schedule.objects.all(), True)
    tick(db)
    assert not Job.objects.exists()
    assert Schedule.objects.get().next_fire_at > datetime.now(UTC)


def test_run_now_sends_what_a_fire_would(db):
    options = {"headers": {"tenant": 7}, "time_limit": 9}
    schedule = add("a", "shop.idempotent", cron="@hourly", queue="q", priority=3, options=options)
    by_hand = [operations.run_schedule(schedule) for _ in range(2)]
    assert Schedule.objects.get().next_fire_at == schedule.next_fire_at
    tick(db, schedule.next_fire_at)
    messages = [Message.load(job.message) for job in Job.objects.all()]
    sent = {
        (
            m.body,
            m.routing_key,
            m.properties["priority"],
            m.headers["tenant"],
            m.headers["timelimit"][0],
        )
        for m in messages
    }
    assert (len(messages), len(sent), by_hand[1].duplicate) == (3, 1, False)


def test_a_wrong_row_is_refused_on_save():
    for field, fields in [
        ("cron", {"cron": "@daily", "every": 5}),
        ("every", {"every": "often"}),
        ("every", {"every": 0}),
        ("every", {"every": "1M"}),
        ("at", {"at": "2037-06-01 09:00", "timezone": "Europe/Paris"}),
        ("at", {"at": "2037-01-01 00:00Z", "starts_at": "2038-01-01 00:00Z"}),
        ("ends_at", {"ends_at": "2020-01-01 00:00Z"}),
        ("ends_at", {"ends_at": datetime.max}),
        ("kwargs", {"kwargs": {"a": float("inf")}}),
        ("timezone", {"timezone": "PST8"}),
        ("timezone", {"timezone": "est"}),
        ("options", {"options": {"expires": "soon"}}),
        ("options", {"options": {"expires": "1800"}}),
        ("options", {"options": {"expires": "2020-01-01"}}),
        ("options", {"options": {"stamped_headers": ["tenant"]}}),
        ("options", {"options": {"priority": "high"}}),
        ("options", {"options": {"compression": "zip"}}),
        ("options", {"options": {"ignore_result": "false"}}),
        ("options", {"options": {"link": "shop.echo"}}),
        ("at", {"at": datetime(2020, 1, 1, tzinfo=UTC)}),
        ("ends_at", {"starts_at": "2031-01-01 00:00Z", "ends_at": "2030-01-01 00:00Z"}),
    ]:
        with pytest.raises(ValidationError) as refusal:
            add("a", **fields)
        assert (list(refusal.value.message_dict), Schedule.objects.count()) == ([field], 0), fields


def test_an_unknown_zone_of_the_app_is_named(db):
    db.configure(CELERY_TIMEZONE="Asia/Tokio")
    with pytest.raises(ValidationError, match="the app's zone 'Asia/Tokio'"):
        add("a")


def test_a_row_that_python_cannot_read_stops_no_others(db):
    unreadable = {
        "postgresql": "jitter = '2000000000 days'",
        "sqlite": "ends_at = '2027-13-45 00:00'",
        "mysql": "cron = ''",
    }
    add("bad", cron="@hourly")
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE celery_reliable_schedule SET {unreadable[connection.vendor]}")
    good = add("good", cron="@hourly")
    tick(db, good.next_fire_at)
    assert len(fires(good)) == Job.objects.count() == 1
    assert Schedule.objects.exclude(last_error="").values_list("name", flat=True).get() == "bad"
