"""Real processes of both versions, on tables that were upgraded with work in them."""

import pytest

from celery_reliable import operations
from celery_reliable.models import Job, Schedule

from ..harness.waiting import wait_for
from ..project.shop import journal, tasks
from ..site import get, runs, started
from . import tables
from .tables import migrate

OLD_CALLS = """
import django
from tests.project.celery import app
django.setup()
from django.core.management import CommandError, call_command
from django.db import DatabaseError
from celery_reliable import operations
from celery_reliable.models import Schedule
from tests.project.shop import tasks

for step in (
    lambda: tasks.work.delay("old"),
    lambda: tasks.keyed.delay("old", key="old"),
    lambda: tasks.work.delay_many([("old",), ("older",)]),
    lambda: operations.cancel({later!r}),
    lambda: operations.retry({gave_up!r}),
    lambda: operations.delete({succeeded!r}),
    lambda: operations.reset_breaker("down"),
    lambda: operations.run_schedule(Schedule.objects.get(name="often")),
    lambda: call_command("reliable_purge", "--older-than=0s", "--gave-up-older-than=0s"),
    lambda: call_command("reliable_sweep", "--once"),
):
    try:
        step()
    except (CommandError, DatabaseError) as error:
        assert isinstance(error, DatabaseError) or "database failed" in str(error), error
        continue
    raise SystemExit(f"line {{step.__code__.co_firstlineno}} did not fail")
"""


@pytest.mark.databases
def test_all_work_carries_on(site, database_kind, request):
    if database_kind == "postgresql":  # which counts chords in a table
        site.configure(CELERY_RESULT_BACKEND="django-db")
    else:
        request.getfixturevalue("results")
    ids = site.write_old_data()
    assert site.depth() >= 8
    migrate()
    journal.open_gate("host")
    # With this lease nothing is taken for lost in time, so the old messages must do their work.
    site.beat(wait=False, CELERY_RELIABLE_LEASE=120)
    site.worker(CELERY_RELIABLE_LEASE=120)

    def job(name):
        return Job.objects.get(id=ids[name])

    def settle(*but):
        rows = Job.objects.unsettled().filter(schedule=None).exclude(id__in=map(ids.get, but))
        try:
            wait_for(lambda: not rows.exists(), 45, "the old jobs to end", 0.1)
        except AssertionError as error:
            names = {job_id: name for name, job_id in ids.items()}
            error.add_note(str([(names.get(j.id, j.task), j.phase, j.owed) for j in rows.all()]))
            raise

    waiting = ("later", "backing_off", "last_member", "replacing")
    settle(*waiting)
    assert [job(name).state for name in waiting] == ["pending"] * 4

    for key, name in {"held": "key_held", "sent": "sent_keyed"}.items():
        repeat = tasks.keyed.delay(name, "ok", key=key)
        assert (repeat.duplicate, repeat.id) == (True, ids[name])
    for name, step in {
        "replaced": tasks.add.si(1, 2),
        "replacing": tasks.add.si(3, 4).set(countdown=3600),
    }.items():
        repeat = tasks.posting.delay(name, step)
        assert (repeat.duplicate, repeat.id) == (True, ids[name])
    ids["skipped"] = tasks.skipping.delay("skipped", host="down").id
    ids["line4"] = tasks.ordered.delay("line4", key="line").id
    for name in waiting:
        operations.run_now(ids[name])
    for name in ("gave_up", "key_freed"):
        operations.retry(ids[name])
    values = {"callback": 18, "next": 321, "replacing": 7, "replacement_owed": 101}
    values["after_duplicate"] = "original"
    assert {name: get(site.app.AsyncResult(ids[name])) for name in values} == values
    started("scheduled")
    started("sent_plain")
    settle()

    failures = {name: job(name).reason for name in ids if job(name).state != "succeeded"}
    assert failures == {
        **dict.fromkeys(("opener0", "opener1", "hook-raises", "hook_owed"), "exhausted"),
        **dict.fromkeys(("cancelled", "stopping", "revoke_owed"), "operator"),
        **dict.fromkeys(("bad_phase", "bad_state", "bad_count", "bad_rules"), "corrupt"),
        "skipped": "breaker_open",
        "forwarded": "sent",
    }
    for name in ("sent", "sent_keyed", "original", "key_held", "later", "running", "add7"):
        assert runs(name) == 1, name
    assert (runs("add20"), runs("add300"), runs("replacing-task")) == (0, 1, 1)
    line = [note["name"] for note in journal.notes("start") if note["name"].startswith("line")]
    assert line == [f"line{number}" for number in range(5)]
    assert [attempt.outcome for attempt in job("running").history] == ["crashed", "succeeded"]
    assert [attempt.outcome for attempt in job("backing_off").history] == ["failed", "succeeded"]
    hooks = {"opener0": 1, "hook_owed": 1, "hook-raises": 2, "bad_phase": 1}
    assert {name: len(journal.notes("hook", name)) for name in hooks} == hooks
    assert {job(name).hook for name in hooks} == {"done"}
    assert site.app.AsyncResult(ids["hook_owed"]).state == "FAILURE"
    assert site.app.AsyncResult(ids["revoke_owed"]).state == "REVOKED"
    assert job("forwarded").schedule.name == "plain"


@pytest.mark.databases
def test_the_old_version_fails_loudly_and_changes_nothing(site, ids):
    migrate()
    before, ran = tables.everything(), journal.notes()
    celery = ("-m", "celery", "-A", "tests.project.celery")
    alone = ("--without-gossip", "--without-mingle", "--without-heartbeat")
    worker, beat = site.old(*celery, "worker", "-c", "2", *alone), site.old(*celery, "beat")
    caller = site.old("-c", OLD_CALLS.format_map(ids))
    assert caller.popen.wait(60) == 0, caller.output
    wait_for(lambda: "The sweeper is waiting" in worker.output)
    wait_for(lambda: "Beat is waiting" in beat.output)
    wait_for(lambda: "Waiting for the database" in worker.output or "Traceback" in worker.output)
    worker.kill()
    beat.kill()
    after = tables.everything()
    for table in ("process", "lease"):  # which only say who is alive
        del before[table], after[table]
    assert after == before
    assert {note["name"] for note in journal.notes()[len(ran) :]} <= {"sent_plain"}


def test_an_old_beat_with_nothing_to_fire_changes_no_schedule(site):
    migrate()
    Schedule.objects.create(name="new", task="shop.echo", cron="0 9 * * *")
    before = tables.read("schedule")
    site.configure(CELERY_BEAT_SCHEDULE={"code": {"task": "shop.echo", "schedule": 3600}})
    beat = site.old("-m", "celery", "-A", "tests.project.celery", "beat")
    wait_for(lambda: "Beat is waiting" in beat.output or tables.read("schedule") != before)
    assert tables.read("schedule") == before
