"""Against the real django-celery-beat, in a process that has it installed."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from celery_reliable.models import Schedule
from tests.project.settings import INSTALLED_APPS
from tests.project.shop.journal import notes

ROWS = """
from datetime import UTC, datetime, timedelta
from django.core.management import call_command
call_command("migrate", "django_celery_beat", verbosity=0)
from django_celery_beat.models import *
PeriodicTask.objects.all().delete()
now = datetime.now(UTC).replace(microsecond=0)
def cron(**fields):
    return {"crontab": CrontabSchedule.objects.create(**fields)}
def row(name, **fields):
    fields = {"task": "shop.echo"} | fields
    PeriodicTask.objects.bulk_create([PeriodicTask(name=name, **fields)])
    return PeriodicTask.objects.get(name=name)
hourly = {"interval": IntervalSchedule.objects.create(every=1, period="hours")}
for old in (
    row("friday 13th", **cron(minute="0", hour="9", day_of_month="13",
                              day_of_week="fri", timezone="Asia/Tokyo")),
    row("weekend", **cron(minute="*/25", hour="3", day_of_week="fri-mon")),
):
    rule, times, last = old.schedule, [], now
    for _ in range(5):
        rule.nowfun = lambda: last.astimezone(rule.tz)
        last += rule.remaining_estimate(last.astimezone(rule.tz))
        times.append(last.isoformat())
    note("theirs", old.name, after=now.isoformat(), times=times)
row("interval", **hourly, last_run_at=now - timedelta(minutes=20), args="[7]",
    queue="q", priority=3, description="Why", total_run_count=12,
    headers='{"tenant": 1}', expire_seconds=30)
row("expiring", **hourly, expires=now + timedelta(days=1), start_time=now + timedelta(hours=5))
row("paused", **hourly, enabled=False)
row("clocked", clocked=ClockedSchedule.objects.create(clocked_time=now + timedelta(days=2)),
    one_off=True)
row("one-off", **cron(minute="0", hour="0"), one_off=True)
row("dormant", **cron(day_of_week="7"))
row("solar", solar=SolarSchedule.objects.create(event="sunset", latitude=0, longitude=0))
row("bad json", **hourly, args="[7,")
row(" paused", **hourly)
row("taken", **hourly)
row("expired", **hourly, expires=now - timedelta(days=1))
row("in code", **hourly, args="[1]", enabled=False)
row("wrong in code", **hourly)
row("sunrise", solar=SolarSchedule.objects.create(event="sunrise", latitude=0, longitude=0))
from django.db import connection
lost = row("lost zone", **cron(minute="1"))
connection.cursor().execute(
    "UPDATE django_celery_beat_crontabschedule SET timezone = 'Mars/Olympus' WHERE id = %s",
    [lost.crontab_id],
)
"""
SUNRISE = """
from celery.schedules import solar
app.add_periodic_task(solar("sunrise", 0, 0), app.signature("shop.echo"), name="sunrise")
"""


@pytest.mark.databases("postgresql")
def test_import_beat(db):
    settings = {"INSTALLED_APPS": [*INSTALLED_APPS, "django_celery_beat"]}
    entry = {"task": "shop.echo", "schedule": 90, "args": [2], "options": {"overlap": "skip"}}
    settings["CELERY_BEAT_SCHEDULE"] = {"in code": entry, "wrong in code": {"task": "shop.echo"}}
    Schedule.objects.create(name="taken", task="shop.other", every=60)
    setup = db.script(ROWS, **settings)
    assert setup.popen.wait(120) == 0, setup.output

    def run(*arguments):
        command = ("reliable_schedules", "import-beat", "--json", *arguments)
        done = db.manage(*command, prelude=SUNRISE, **settings)
        return {row["name"]: row for row in json.loads(done.stdout)}

    rehearsal = run("--dry-run")
    assert Schedule.objects.count() == 1
    report = run()
    assert report == rehearsal
    refused = {
        name: row["detail"] for name, row in report.items() if row["outcome"] == "not carried"
    }
    assert refused.keys() == {
        *("dormant", "solar", "bad json", " paused", "taken", "expired"),
        *("wrong in code", "lost zone"),
    }
    assert refused["bad json"].startswith("args: ")
    assert "never fires today" in refused["dormant"]
    assert {row["outcome"] for row in run().values()} == {"exists", "not carried"}

    rows = {row.name: row for row in Schedule.objects.all()}
    assert len(rows) == 10
    code = rows["in code"]
    assert (code.every.seconds, code.args, code.overlap, code.enabled) == (90, [2], "skip", False)
    for theirs in notes("theirs"):
        now = datetime.fromisoformat(theirs["after"])
        assert [time.isoformat() for time in rows[theirs["name"]].upcoming(5, now)] == theirs[
            "times"
        ]
    interval = rows["interval"]
    assert (interval.next_fire_at, interval.args) == (now + timedelta(minutes=40), [7])
    assert (interval.queue, interval.priority, interval.ends_at) == ("q", 3, None)
    assert interval.options == {"expires": 30, "headers": {"tenant": 1}}
    assert (interval.description, interval.total_run_count) == ("Why", 12)
    assert rows["sunrise"].custom.startswith("solar: sunrise")
    expiring = rows["expiring"]
    assert expiring.ends_at == expiring.options["expires"] == now + timedelta(days=1)
    assert expiring.next_fire_at == now + timedelta(hours=5)
    assert (rows["paused"].enabled, rows["clocked"].at) == (False, now + timedelta(days=2))
    assert rows["one-off"].at == datetime.combine(
        now.date() + timedelta(days=1), datetime.min.time(), UTC
    )
