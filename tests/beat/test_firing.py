"""Real beats."""

import random
import signal
import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from django.db import connection

from celery_reliable.models import Job, Schedule
from tests.harness.waiting import wait_for
from tests.project.shop.journal import notes
from tests.site import all_ended, ended, runs, started

SECOND = timedelta(seconds=1)


def add(name, task="shop.work", **fields):
    timing = {} if fields.keys() & {"cron", "every", "at"} else {"cron": "* * * * * *"}
    return Schedule.objects.create(name=name, task=task, **{"args": [name]} | timing | fields)


def fires(schedule):
    jobs = Job.objects.filter(schedule_id=schedule.pk).order_by("scheduled_for")
    return list(jobs.values_list("scheduled_for", flat=True))


def fired(schedule, count):
    wait_for(lambda: len(fires(schedule)) >= count, 60)


def assert_unbroken(schedule, step=SECOND):
    times = fires(schedule)
    assert times[0] == schedule.next_fire_at  # as it was when the row was made
    assert {after - before for before, after in pairwise(times)} == {step}


FAULTY = """
import os, random, signal
from celery import signals
@signals.beat_init.connect(weak=False)
def arm(**_):
    from celery_reliable.broker import sending
    from celery_reliable.db import connections
    from celery_reliable.ledger import insert, schedules
    from tests.project.shop.journal import note
    owner, name, when = {point}
    original = getattr(owner, name)
    def faulty(*args):
        result = original(*args) if when == "after" else None
        if args[-1] and __import__("threading").current_thread().name == "MainThread":
            setattr(owner, name, original)
            note("fault", name)
            connections._before_fork()  # on SQLite, wait until the sweeper is out of any write
            os.kill(os.getpid(), {number})
            connections._after_fork_in_parent()
        return result if when == "after" else original(*args)
    setattr(owner, name, faulty)
"""
POINTS = [
    "schedules, 'store', 'before'",
    "insert, 'add', 'after'",
    "sending, 'publish', 'before'",
    "sending, 'publish', 'after'",
]


@pytest.mark.databases
def test_beats_killed_and_frozen_around_the_claim_and_the_publish(site, database_kind):
    site.worker()
    ticking = [add(f"s{n}") for n in range(3)] + [add("every", every="700ms")]
    one_offs = [add(f"at{n}", at=datetime.now(UTC) + 2 * n * SECOND) for n in range(1, 8)]
    frozen = []
    # Alone, each faulty beat is sure to get a fire.
    for count, point in enumerate(POINTS if database_kind == "postgresql" else POINTS[1:3]):
        victim = site.beat(prelude=FAULTY.format(point=point, number=signal.SIGKILL), wait=False)
        assert victim.popen.wait(60) == -signal.SIGKILL
        assert len(notes("fault")) == count + 1
    # On SQLite a frozen transaction stops every writer, so there only freeze outside one.
    for point in POINTS[2:] if database_kind == "sqlite" else POINTS[1:3]:
        count = len(notes("fault"))
        frozen.append(site.beat(prelude=FAULTY.format(point=point, number=signal.SIGSTOP)))
        wait_for(lambda count=count: len(notes("fault")) > count)
    beats, rng = [site.beat() for _ in range(3)], random.Random(8)
    fired(ticking[0], len(fires(ticking[0])) + 2)  # the server has freed the frozen beats' rows
    for beat in frozen:
        beat.resume()
    for beat in beats[:2]:
        time.sleep(rng.random())  # a random moment
        beat.kill()
    fired(ticking[0], len(fires(ticking[0])) + 2)
    wait_for(lambda: all(map(fires, one_offs)))
    Schedule.objects.update(enabled=False)
    wait_for(lambda: not Job.objects.exclude(state="succeeded").exists())
    for schedule in ticking:
        assert_unbroken(schedule, schedule.every or SECOND)
        occurrences = sorted(run["occurrence"] for run in notes("start", schedule.name))
        assert occurrences == sorted(time.isoformat() for time in fires(schedule))
    assert [(fires(row), runs(row.name)) for row in one_offs] == [([row.at], 1) for row in one_offs]
    assert all(beat.alive for beat in frozen)


@pytest.mark.databases("mariadb")
def test_a_fire_during_a_broker_outage_is_delivered_afterwards(site):
    beat = site.beat()
    with site.broker.down():
        for schedule in [add(task, task) for task in ("shop.work", "shop.plain")]:
            fired(schedule, 3)
        assert set(Job.objects.values_list("state", flat=True)) == {"pending"}
        missed = set(Job.objects.values_list("id", flat=True))
    site.worker()
    wait_for(lambda: missed <= {run["id"] for run in notes("start")})
    assert beat.alive


@pytest.mark.databases
def test_beat_outlives_a_database_outage(site):
    schedule, beat = add("a"), site.beat()
    fired(schedule, 1)
    with site.database.down():
        wait_for(lambda: "Beat is waiting" in beat.output)
    site.reconnect()
    fired(schedule, len(fires(schedule)) + 3)
    assert_unbroken(schedule)


@pytest.mark.databases("postgresql", "sqlite")
def test_broken_rows_are_reported_once_and_stop_no_others(site):
    damage = {
        "cron": {"cron": "61 * * * *"},
        "timezone": {"timezone": "Mars/Olympus"},
        "args": {"args": {"not": "a list"}},
        "kwargs": {"kwargs": {"colour": "red"}},
        "options": {"options": {"colour": "red"}},
        "misfire": {"misfire": "sometimes"},
    }
    for field, columns in damage.items():
        Schedule.objects.filter(pk=add(field).pk).update(**columns)
    healthy, beat = add("healthy"), site.beat()
    fired(healthy, 4)
    assert Job.objects.exclude(schedule=healthy).count() == 0
    for field in damage:
        assert Schedule.objects.get(name=field).last_error.startswith(f"{field}: ")
        assert beat.output.count(f"Schedule {field} is broken") == 1
    mended = {"cron": "* * * * * *", "timezone": "", "args": ["x"], "kwargs": {}, "options": {}}
    Schedule.objects.update(**mended, misfire="latest")
    for row in Schedule.objects.all():
        fired(row, 1)
    assert not Schedule.objects.exclude(last_error="").exists()


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement.replace("TABLE", "celery_reliable_schedule"))


@pytest.mark.databases
def test_edits_in_sql_take_effect_within_five_seconds(site):
    def row():
        return Schedule.objects.get(name="raw")

    site.beat()
    control = add("control")
    sql("INSERT INTO TABLE (name, task, cron) VALUES ('raw', 'shop.echo', '0 0 1 1 *')")
    wait_for(lambda: row().next_fire_at, 5)
    assert not fires(row())
    sql("UPDATE TABLE SET cron = '* * * * * *' WHERE name = 'raw'")
    wait_for(lambda: fires(row()), 5)
    sql("UPDATE TABLE SET enabled = false WHERE name = 'raw'")
    before = fires(row())
    fired(control, len(fires(control)) + 3)
    assert (fires(row()), row().next_fire_at) == (before, None)
    enabled_at = datetime.now(UTC)
    sql("UPDATE TABLE SET enabled = true WHERE name = 'raw'")
    wait_for(lambda: fires(row()) != before, 5)
    assert fires(row())[len(before)] > enabled_at
    deleted = row()
    sql("DELETE FROM TABLE WHERE name = 'raw'")
    before = fires(deleted)
    fired(control, len(fires(control)) + 2)
    assert fires(deleted) == before
    assert_unbroken(control)


EDITOR = """
from celery_reliable.models import Schedule
with transaction.atomic():
    Schedule.objects.filter(name="edited").update(priority=3)
    note("editing", ""); wait_at("commit")
"""


@pytest.mark.databases
def test_an_uncommitted_edit_blocks_only_its_own_row(site, database_kind):
    edited, other = add("edited"), add("other")
    site.beat()
    site.script(EDITOR)
    wait_for(lambda: notes("editing"))
    if database_kind != "sqlite":  # where it blocks every writer, and loses nothing
        fired(other, len(fires(other)) + 3)
    site.open_gate("commit")
    wait_for(Job.objects.filter(schedule=edited, priority=3).exists)
    fired(edited, 3), fired(other, 3)
    assert_unbroken(edited), assert_unbroken(other)


@pytest.mark.databases("mariadb")
def test_an_overlapping_fire_is_skipped_and_recorded(site):
    site.worker(), site.beat(), site.beat()
    slow = add("slow", args=["slow", "wait"], overlap="skip")
    started("slow")
    wait_for(lambda: slow.skips.filter(reason="overlap").count() >= 2)
    assert (runs("slow"), len(fires(slow))) == (1, 1)
    site.open_gate("slow")
    started("slow", 2)


@pytest.mark.databases("postgresql")
def test_neither_a_key_nor_a_purge_changes_which_occurrences_run(site):
    site.configure(CELERY_RELIABLE_RETENTION=0)  # so only the journal keeps any evidence
    site.worker(), site.beat(), site.beat()
    schedules = add("keyed", "shop.idempotent"), add("purged")
    first = started("purged")["id"]
    wait_for(lambda: not Job.objects.filter(pk=first).exists())
    for schedule in schedules:
        started(schedule.name, runs(schedule.name) + 3)
    Schedule.objects.update(enabled=False)
    all_ended()
    for schedule in schedules:
        ran = sorted(run["occurrence"] for run in notes("start", schedule.name))
        assert ran == [(schedule.next_fire_at + n * SECOND).isoformat() for n in range(len(ran))]


def test_plain_tasks_and_tasks_that_beat_cannot_import(site):
    site.worker()
    site.beat("-S", "reliable", CELERY_IMPORTS=[], CELERY_BEAT_SCHEDULER="celery.beat:Scheduler")
    plain = add("plain", "shop.plain", at=datetime.now(UTC))
    add("reliable", args=["reliable", "fail ok"], at=datetime.now(UTC))
    assert ended(started("plain")["id"], "sent").status == "sent"
    second = started("reliable", 2)
    assert (ended(second["id"]).status, bool(second["occurrence"])) == ("succeeded", True)
    assert fires(plain) == [plain.at]


@pytest.mark.databases("sqlite")
def test_an_embedded_beat(site):
    add("a")
    worker = site.worker("-B")
    started("a", 2)
    assert worker.stop() == 0


STOPPED_MID_QUERY = """
from celery import signals
@signals.beat_init.connect(weak=False)
def arm(**_):
    from celery_reliable.db.statements import execute
    from celery_reliable.ledger import schedules
    from tests.project.shop.journal import note
    schedules.outlook = lambda _: (note("querying", ""), execute("SELECT pg_sleep(600)", ()))
"""


def test_beat_stops_when_told_to_in_the_middle_of_a_query(site):
    beat = site.beat(prelude=STOPPED_MID_QUERY)
    wait_for(lambda: notes("querying"))
    assert beat.stop() == 0
