"""Every entry that Celery's beat accepts, and django-celery-beat's spellings."""

import threading
from datetime import UTC, datetime, timedelta, timezone
from itertools import count
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.beat import BeatLazyFunc
from celery.schedules import BaseSchedule, crontab, schedstate, schedule, solar
from django.core.management import call_command
from django.db import connection, transaction
from django_celery_results.models import TaskResult

from celery_reliable import operations, testing
from celery_reliable.broker.message import Message
from celery_reliable.models import Job, Schedule
from tests.beat.test_firing import fired, fires
from tests.beat.test_from_code import row
from tests.harness.waiting import wait_for
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry

NOON = datetime(2031, 1, 14, 12, tzinfo=UTC)


class WhenThereIsWork(BaseSchedule):
    """It looks in the database, and uses up what it finds."""

    def __init__(self):
        super().__init__()
        self.asked = []

    def is_due(self, last_run_at):
        self.asked.append(last_run_at)
        if Entry.objects.filter(name="boom").exists():
            raise LookupError("no such thing")
        return schedstate(bool(Entry.objects.all().delete()[0]), 30)


def entry(rule, **fields):
    return {"task": "shop.echo", "schedule": rule} | fields


def pass_time(clock, beats, seconds, step=30):
    for _ in range(seconds // step):
        clock.shift(step)
        for beat in beats:
            beat.tick(reconcile=False)


@pytest.mark.databases
def test_a_custom_schedule_is_asked_by_one_of_the_beats_that_declare_it(start_beat, clock):
    rule = WhenThereIsWork()
    other = start_beat()
    beats = [start_beat({"work": entry(rule)}) for _ in range(2)]
    pass_time(clock, [other, *beats], 62, 31)
    assert (rule.asked, fires(row("work"))) == ([NOON] * 4, [])  # and as each started
    Entry.objects.create(name="work")
    pass_time(clock, [other], 31, 31)
    assert not fires(row("work"))
    pass_time(clock, beats, 62, 31)
    assert fires(row("work")) == [rule.asked[-1]] == [NOON + timedelta(seconds=124)]
    assert (row("work").total_run_count, row("work").describe()) == (
        1,
        "As decided by WhenThereIsWork",
    )
    operations.set_enabled(Schedule.objects.all(), False)
    Entry.objects.create(name="work")
    pass_time(clock, beats, 62, 31)
    assert len(fires(row("work"))) == 1


def test_a_schedule_that_raises_stops_no_others_and_recovers(start_beat, clock):
    Entry.objects.create(name="boom")
    beat = start_beat({"bad": entry(WhenThereIsWork()), "good": entry(30)})
    pass_time(clock, [beat], 60)
    assert (row("bad").last_error, len(fires(row("good")))) == ("LookupError: no such thing", 2)
    Entry.objects.update(name="work")
    pass_time(clock, [beat], 30)
    assert (row("bad").last_error, len(fires(row("bad")))) == ("", 1)


def test_a_secret_is_cut_from_a_schedules_error(db, start_beat, clock, caplog):
    def route(name, args, kwargs, *_, **__):
        raise LookupError(f"no queue for {kwargs}")

    db.configure(CELERY_TASK_ROUTES=[route])
    secrets = {"stored": {"token": "hunter2!"}, "lazy": BeatLazyFunc(dict, token="hunter2!")}
    entries = {name: entry(30, kwargs={"value": v}) for name, v in secrets.items()}
    pass_time(clock, [start_beat(entries)], 30)
    expected = "LookupError: no queue for {'value': {'token': '********'}}"
    assert [row(name).last_error for name in secrets] == [expected] * 2
    assert caplog.text.count(expected) == 2


def test_a_secret_in_a_name_stays_out_of_the_log(start_beat, clock, caplog):
    caplog.set_level("INFO")
    unnamed = {"shop.pay('hunter2')": entry(30, task="shop.pay", args=["hunter2"])}
    pass_time(clock, [start_beat(unnamed)], 30)
    assert ("Sending due task shop.pay(" in caplog.text, "hunter2" in caplog.text) == (True, False)


def test_a_fire_is_kept_while_its_row_is_locked(start_beat, clock):
    locked, release = threading.Event(), threading.Event()

    def hold():
        with transaction.atomic():
            Schedule.objects.update(priority=3)
            locked.set()
            release.wait(30)
        connection.close()

    editor = threading.Thread(target=hold)

    class Interrupted(WhenThereIsWork):
        def is_due(self, last_run_at):
            if (answer := super().is_due(last_run_at)).is_due:
                editor.start()
                locked.wait(30)
            return answer

    beat = start_beat({"work": entry(Interrupted())})
    Entry.objects.create(name="work")
    pass_time(clock, [beat], 31, 31)
    assert (locked.is_set(), Job.objects.count()) == (True, 0)
    release.set()
    editor.join()
    beat.tick()
    assert Job.objects.count() == 1


class Every(schedule):
    """A subclass may have a mind of its own, so it is asked."""

    def is_due(self, last_run_at):
        due, wait = super().is_due(last_run_at)
        return due, min(wait, self.patience)

    patience = 86400


def test_an_old_beats_answer_does_not_outlast_a_deploy(start_beat, clock):
    old, new = start_beat({"e": entry(Every(86400))}), start_beat({"e": entry(Every(60))})
    pass_time(clock, [old], 61, 61)
    old.stop()
    pass_time(clock, [new], 7 * 61, 61)
    assert len(fires(row("e"))) == 3


def test_an_answer_that_outlasts_its_lease_still_fires(start_beat, clock):
    class Slow(WhenThereIsWork):
        def is_due(self, last_run_at):
            if (answer := super().is_due(last_run_at)).is_due:
                pass_time(clock, beats[1:], 30)
            return answer

    beats = [start_beat({"work": entry(Slow())}) for _ in range(2)]
    Entry.objects.create(name="work")
    pass_time(clock, beats, 93, 31)
    assert Job.objects.count() == 1


def test_an_edit_while_a_lazy_argument_is_worked_out(start_beat, clock):
    extend = BeatLazyFunc(Schedule.objects.update, ends_at=None)
    beat = start_beat({"e": entry(10, args=[extend], expires=NOON + timedelta(seconds=15))})
    pass_time(clock, [beat], 25, 25)
    assert [(time - NOON).seconds for time in fires(row("e"))] == [10, 20]


def test_a_custom_row_that_no_code_stands_behind_is_broken(start_beat, clock):
    beat = start_beat({"e": entry(Every(60))})
    Schedule.objects.update(declared=None, declared_digest=None)
    pass_time(clock, [beat], 61, 61)
    assert (Job.objects.count(), row("e").last_error[:23]) == (0, "cron: give exactly one ")


def test_a_fire_that_fails_stays_flagged_between_fires(start_beat, clock):
    rule = Every(60)
    rule.patience = 5
    pass_time(clock, [start_beat({"e": entry(rule, args=[BeatLazyFunc(int, "x")])})], 90, 6)
    assert row("e").last_error.startswith("ValueError: invalid literal")


def test_a_fixture_of_older_code_and_other_ids(start_beat, clock, tmp_path):
    start_beat({"e": entry(Every(600))}).stop()
    path = str(tmp_path / "rows.json")
    call_command("dumpdata", "celery_reliable.Schedule", output=path, verbosity=0)
    Schedule.objects.all().delete()
    beat = start_beat({"e": entry(60)})
    call_command("loaddata", path, verbosity=0)
    beat.tick()
    pass_time(clock, [beat], 120)
    assert (Schedule.objects.get().last_error, Job.objects.count()) == ("", 2)


def test_other_apps_and_projects_do_not_move_an_entry(db, start_beat, clock):
    db.configure(CELERY_TIMEZONE="Europe/Paris")
    ours = start_beat({"e": entry(crontab(0, 15))})
    db.configure(CELERY_TIMEZONE="America/New_York")
    theirs = start_beat()
    theirs.tick()
    assert row("e").next_fire_at == NOON + timedelta(hours=2)
    theirs.stop()
    Celery("a client of another service")  # which makes itself the current app
    Schedule.objects.update(priority=3)
    for _ in range(3):
        clock.shift(3600)
        ours.tick()
    assert fires(row("e")) == [NOON + timedelta(hours=2)]


def test_sunset(start_beat, clock):
    beats = [start_beat({"lights": entry(solar("sunset", 0, 0))}) for _ in range(2)]
    for hours in (3, 6, 12, 30):
        clock.move_to(NOON + timedelta(hours=hours))
        pass_time(clock, beats, 1200, 100)
    assert [f"{time:%d %H:%M}" for time in fires(row("lights"))] == ["14 18:13", "15 18:13"]


def test_any_nowfun(start_beat, clock):
    clocks = {
        "zone": lambda: datetime.now(ZoneInfo("Asia/Tokyo")),
        "offset": lambda: datetime.now(timezone(timedelta(hours=9))),
        "shifted": lambda: datetime.now(UTC) + timedelta(hours=9),
        "naive": lambda: datetime.now(UTC).replace(tzinfo=None) + timedelta(hours=9),
    }
    entries = {name: entry(crontab(30, 21, nowfun=now)) for name, now in clocks.items()}
    entries["interval"] = entry(schedule(1800, nowfun=clocks["shifted"]))
    beat = start_beat(entries)
    pass_time(clock, [beat], 3005, 601)
    late = {name: [t - NOON - timedelta(minutes=30) for t in fires(row(name))] for name in entries}
    asked = [timedelta(seconds=3)]  # at the next tick
    on_time = {"zone": [timedelta()], "interval": [timedelta()]}
    assert late == on_time | {"offset": asked, "shifted": asked, "naive": asked}


@pytest.mark.databases
def test_lazy_arguments_are_worked_out_once_for_each_fire(start_beat, clock):
    numbers = count()
    call = {"args": [BeatLazyFunc(next, numbers), "ok"], "kwargs": {"key": BeatLazyFunc(abs, -7)}}
    other = start_beat()
    beats = [start_beat({"lazy": entry(30, task="shop.work", **call)}) for _ in range(2)]
    pass_time(clock, [other, *beats], 60)
    operations.run_schedule(row("lazy"))
    sent = sorted((call.args, call.kwargs) for call in testing.enqueued())
    assert sent == [((n, "ok"), {"key": 7}) for n in range(3)]


@pytest.mark.databases
def test_values_that_json_changes_or_cannot_hold(db, start_beat, clock):
    mixed, unsortable = {1: "a", "b": 2}, {(1, 2): {3}}
    db.configure(CELERY_ACCEPT_CONTENT=["json", "pickle"])
    pickled = entry(
        30, task="shop.work", args=[mixed, unsortable], options={"serializer": "pickle"}
    )
    beat = start_beat({"json": entry(30, args=[mixed]), "pickle": pickled})
    pass_time(clock, [beat], 30)
    sent = sorted((call.args for call in testing.enqueued()), key=len)
    assert sent == [({"1": "a", "b": 2},), (mixed, unsortable)]


def test_the_spellings_of_django_celery_beat(start_beat, clock):
    entries = {
        "top": entry(30, expire_seconds=60, queue="q", description="Why", headers={"a": 1}),
        "options": entry(30, options={"expire_seconds": 60, "queue": "q", "colour": "red"}),
        "off": entry(30, enabled=False),
        "once": entry(30, one_off=True),
        "window": entry(
            30, start_time=NOON + timedelta(seconds=45), expires=NOON + timedelta(seconds=50)
        ),
    }
    pass_time(clock, [start_beat(entries)], 124, 31)
    counts = {name: len(fires(row(name))) for name in entries}
    assert counts == {"top": 4, "options": 4, "off": 0, "once": 1, "window": 1}
    assert (row("top").description, row("top").total_run_count) == ("Why", 4)
    for name in ("top", "options"):
        job = row(name).jobs.earliest("scheduled_for")
        message = Message.load(job.message)
        assert (message.routing_key, job.expires_at - NOON) == ("q", timedelta(seconds=91))


MONITORED = """
import sentry_sdk
from celery.beat import BeatLazyFunc
from celery.schedules import BaseSchedule, crontab
from sentry_sdk.integrations.celery import CeleryIntegration
from tests.project.shop.journal import first_time, note
class Journal(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "check_in":
                note("check-in", item.payload.json["monitor_slug"], **item.payload.json)
sentry_sdk.init("http://key@127.0.0.1:1/1", transport=Journal,
                integrations=[CeleryIntegration(monitor_beat_tasks=True)])
class Once(BaseSchedule):
    def is_due(self, last_run_at):
        from tests.project.shop.models import Entry
        return not Entry.objects.exists() and first_time("due"), 0.2
app.add_periodic_task(Once(), app.signature("shop.work"), [BeatLazyFunc(str, 7)], name="custom")
for task in ("work", "plain"):
    app.add_periodic_task(crontab(0, 9, 1), app.signature(f"shop.{task}"), [task], name=task)
"""


def test_monitors_hear_of_each_fire_from_real_beats(site):
    site.configure(CELERY_RESULT_BACKEND="django-db", CELERY_RESULT_EXTENDED=True)
    processes = [
        start(prelude=MONITORED, wait=False) for start in (site.worker, site.beat, site.beat)
    ]
    for process in processes:
        process.ready()
    fired(row("custom"), 1)
    wait_for(lambda: row("work").next_fire_at and row("plain").next_fire_at)
    Schedule.objects.filter(name__in=("work", "plain")).update(next_fire_at=datetime.now(UTC))
    names = TaskResult.objects.filter(status="SUCCESS").values_list("periodic_task_name", flat=True)
    wait_for(lambda: len(notes("check-in")) >= 4 and names.count() >= 3)
    assert (sorted(names), len(notes("start", "7"))) == (["custom", "plain", "work"], 1)
    for name in ("work", "plain"):
        begun, done = sorted(notes("check-in", name), key=lambda note: note["status"])
        assert (begun["status"], done["status"]) == ("in_progress", "ok")
        assert begun["check_in_id"] == done["check_in_id"]
        assert begun["monitor_config"]["schedule"] == {"type": "crontab", "value": "0 9 * * 1"}
