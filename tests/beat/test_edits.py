"""Edits, fixtures and changes of zone, one case at a time. It is noon on 14 January 2031."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.core.management import call_command

from celery_reliable import operations
from celery_reliable.models import Job, Schedule
from celery_reliable.models.schedule_definition import DEFINITION
from tests.beat.test_firing import add, fires, sql
from tests.operating.commands import run

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db", "clock")]

HOUR = timedelta(hours=1)


def january(day, hour, minute=0):
    return datetime(2031, 1, day, hour, minute, tzinfo=UTC)


def run_until(beat, clock, end):
    while datetime.now(UTC) < end:
        clock.shift(HOUR)
        beat.tick(reconcile=False)


def test_off_and_on_while_no_beat_runs(start_beat, clock):
    rows = [add(name, cron="0 15 * * *") for name in ("operations", "sql", "save")]
    start_beat().stop()
    for enabled in (False, True):
        operations.set_enabled(Schedule.objects.filter(name="operations"), enabled)
        sql(f"UPDATE TABLE SET enabled = {enabled} WHERE name = 'sql'")
        rows[2].enabled = enabled
        rows[2].save(update_fields=["enabled"])
    listed = [(row["standing"], row["next_fire_at"]) for row in run("schedules", "list", "--json")]
    assert listed == [("enabled", "2031-01-14T15:00:00Z")] * 3
    run_until(start_beat(), clock, january(14, 16))
    assert [fires(row) for row in rows] == [[january(14, 15)]] * 3


@pytest.mark.parametrize(
    ("zone", "changed_at", "expected"),
    [
        ("America/New_York", january(15, 6), january(15, 14)),
        ("America/New_York", january(15, 10), january(15, 9)),  # it has fired for the 15th
        ("Asia/Tokyo", january(15, 6), january(15, 6)),  # where 09:00 has gone by
    ],
    ids=["before", "after", "jumped over"],
)
def test_the_apps_zone_changes(db, start_beat, clock, zone, changed_at, expected):
    clock.move_to(january(15, 5))
    row, fixed = add("a", cron="0 9 15 * *"), add("b", cron="0 9 15 * *", timezone="UTC")
    old = start_beat()
    run_until(old, clock, changed_at)
    old.tick()
    db.configure(CELERY_TIMEZONE=zone)
    new = start_beat()
    while datetime.now(UTC) < january(15, 16):  # both, as in a rolling deploy
        clock.shift(HOUR)
        for beat in (new, old):
            beat.tick(reconcile=beat is new)
    assert (fires(row), fires(fixed)) == ([expected], [january(15, 9)])


@pytest.mark.parametrize("kind", ["json", "xml", "yaml"])
def test_a_fixture_carries_the_definition_and_never_winds_back(start_beat, clock, tmp_path, kind):
    call = {"args": [date(2031, 2, 3)], "kwargs": {"script": Decimal("1.10")}}
    hourly = add("hourly", cron="0 * * * *", description="Why", jitter="1.5s", **call)
    once = add("once", at=january(14, 15) + timedelta(microseconds=123456))
    add("every", every="90.000001s", enabled=False)
    definitions = Schedule.objects.order_by("name").values("description", "created_at", *DEFINITION)
    written, path, beat = list(definitions), str(tmp_path / f"rows.{kind}"), start_beat()
    call_command("dumpdata", "celery_reliable.Schedule", format=kind, output=path, verbosity=0)
    run_until(beat, clock, january(14, 13))
    Job.objects.all().delete()  # as a purge would
    Schedule.objects.filter(name="hourly").update(args=["edited"])
    clock.move_to(january(14, 13, 1))
    call_command("loaddata", path, verbosity=0)
    beat.tick()
    assert (list(definitions.all()), Job.objects.count()) == (written, 0)
    assert Schedule.objects.get(name="hourly").total_run_count == 1

    Schedule.objects.all().delete()
    clock.move_to(january(14, 16, 30))
    call_command("loaddata", path, verbosity=0)
    run_until(beat, clock, january(14, 17, 30))
    assert (fires(once), fires(hourly)) == ([once.at], [january(14, 17)])


def test_a_single_time_in_the_past_is_refused_or_fires_late(start_beat, clock):
    moved, paused = add("moved", at=january(20, 0)), add("paused", at=january(14, 13))
    with pytest.raises(ValidationError, match="has passed"):
        Schedule.objects.update_or_create(name="moved", defaults={"at": january(13, 0)})
    Schedule.objects.filter(name="moved").update(at=january(13, 0))
    run("schedules", "disable", "paused")
    beat = start_beat()
    run_until(beat, clock, january(14, 15))
    assert "fires late" in run("schedules", "enable", "paused")
    beat.tick()
    assert (fires(moved), fires(paused)) == ([january(13, 0)], [january(14, 13)])
    run("schedules", "disable", "paused")
    assert "no fires left" in run("schedules", "enable", "paused")
    beat.tick()
    assert Job.objects.count() == 2


def test_a_copy_of_a_row_from_code_is_made_by_hand(start_beat, clock):
    start_beat({"code": {"task": "shop.echo", "schedule": 3600}}).stop()
    for name, store in (("saved", Schedule.save), ("bulk", Schedule.objects.bulk_create)):
        row = Schedule.objects.get(name="code")
        row.pk, row.name = None, name
        store(row if name == "saved" else [row])
    run_until(start_beat(), clock, january(14, 13))
    fired = Schedule.objects.filter(declared=None, total_run_count=1)
    assert set(fired.values_list("name", flat=True)) == {"saved", "bulk"}
    assert Job.objects.count() == 2


def test_a_stored_row_in_a_misleading_zone_keeps_firing(start_beat, clock):
    row = add("a", cron="0 8 * * *")
    Schedule.objects.update(timezone="EST")
    row.refresh_from_db()
    row.priority = 3
    row.save()
    run_until(start_beat(), clock, january(14, 14))
    assert fires(row) == [january(14, 13)]
