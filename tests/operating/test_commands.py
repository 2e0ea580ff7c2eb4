import signal
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import CommandError, execute_from_command_line
from prometheus_client.parser import text_string_to_metric_families

from celery_reliable import operations, testing
from celery_reliable.ledger import retention
from celery_reliable.metrics import metrics_view
from celery_reliable.models import Job, Schedule
from tests.harness.waiting import wait_for
from tests.operating.commands import run
from tests.operating.rows import add_jobs, ended_as
from tests.project.shop import tasks
from tests.site import ended, job, outcomes, started


@pytest.fixture
def mixed(db):
    jobs = {
        "succeeded": tasks.work.delay("fine"),
        "gave_up": tasks.keyed.delay("failing", "fail fail fail ok", key="order-7"),
        "cancelled": tasks.work.delay("cancelled"),
    }
    operations.cancel(jobs["cancelled"].id)
    testing.drain(skip_waits=True)
    return jobs | {"pending": tasks.echo.apply_async(queue="slow", countdown=3600)}


@pytest.mark.databases
def test_status(mixed):
    add_jobs("owing", **ended_as("gave_up"), owes={"hook": "owed"})
    report = run("status", "--json")
    assert report["jobs"] == {
        "pending": 1,
        "running": 0,
        "succeeded": 1,
        "gave_up": 2,
        "cancelled": 1,
    }
    assert report["failing_tasks"] == [
        {"task": "shop.keyed", "failures": 3, "error": "ValueError: boom"}
    ]
    assert "ValueError: boom" in run("status")


@pytest.mark.databases
def test_the_health_probe_names_each_cause(site):
    with pytest.raises(CommandError, match="No sweeper is alive"):
        run("status", "--check")
    worker = site.worker()
    wait_for(lambda: not run("status", "--json")["problems"])
    assert run("status", "--check") == "OK\n"
    hung, stuck = (
        tasks.work.delay("hung", "wait"),
        tasks.work.apply_async(("stuck",), queue="nobody"),
    )
    started("hung")
    Schedule.objects.create(
        name="late", task="t", cron="@daily", next_fire_at=datetime.now(UTC) - timedelta(hours=1)
    )
    with pytest.raises(CommandError) as failure:
        run("status", "--check", "--max-overdue", "0", "--max-running", "0")
    for cause in (
        f"nobody is overdue: job {stuck.id}",
        f"{hung.id} (shop.work) has been running",
        "late is overdue",
    ):
        assert cause in str(failure.value)
    site.open_gate("hung")
    worker.stop()
    assert run("status", "--json")["sweepers"]["alive"] == 0
    site.broker.flush()


@pytest.mark.databases
def test_listing_and_showing_jobs(mixed):
    def listed(*filters):
        return [row["id"] for row in run("jobs", "list", "--json", *filters)]

    assert (
        len(listed())
        == len(listed("--since", "1h ago"))
        == len(listed("--since", "2020-01-01"))
        == 4
    )
    assert listed("--before", "1h") == []
    failed = [mixed["gave_up"].id]
    assert (
        listed("--state", " Gave Up")
        == listed("--key", "order-7 ")
        == listed("--task", "shop.keyed")
        == failed
    )
    assert listed("--queue", "slow") == [mixed["pending"].id]
    shown = run("jobs", "show", f" {failed[0].upper()}", "--json")
    assert ([a["outcome"] for a in shown["history"]], shown["hook"]) == (["failed"] * 3, "done")
    assert "Not due until" in run("jobs", "show", mixed["pending"].id)


@pytest.mark.databases
def test_changing_jobs(mixed):
    before = list(Job.objects.values())
    assert run("jobs", "retry", "--all", "--dry-run") == "2 jobs would be retried.\n"
    assert list(Job.objects.values()) == before
    usurper = tasks.keyed.delay("usurper", key="order-7")
    with pytest.raises(CommandError, match=f"key now belongs to job {usurper.id}"):
        run("jobs", "retry", mixed["gave_up"].id)
    assert run("jobs", "cancel", "--key", "order-7") == "1 job cancelled.\n"
    run("jobs", "retry", mixed["gave_up"].id)
    run("jobs", "run", "--queue", "slow")
    testing.drain()
    assert (outcomes(mixed["gave_up"]), job(mixed["gave_up"]).attempts) == (
        ["failed"] * 3 + ["succeeded"],
        1,
    )
    assert run("jobs", "delete", "--state", "succeeded") == "3 jobs deleted.\n"


@pytest.mark.databases
def test_a_bulk_change_reaches_every_page(db, monkeypatch):
    monkeypatch.setattr(operations, "_PAGE", 50)
    monkeypatch.setattr(retention, "BATCH", 50)
    tasks.echo.delay_many([()] * 110)  # in few statements, so many share one time
    assert run("jobs", "cancel", "--task", "shop.echo") == "110 jobs cancelled.\n"
    assert run("purge", "--older-than", "0", "--dry-run").endswith("would be deleted.\n")
    assert (run("purge"), Job.objects.count()) == ("0 jobs deleted.\n", 110)
    assert run("purge", "--older-than", "0") == "110 jobs deleted.\n"


def test_users_text_stays_text_in_a_terminal(db):
    result = tasks.echo.apply_async(("\x1b[2J",), task_id="id\x1b]0;title\x07\n")
    Job.objects.update(error="\x1b[31m\u202eerror")
    for output in (run("jobs", "list"), run("jobs", "show", result.id), run("status")):
        assert not set(output) & set("\x1b\x07\u202e")


def test_secrets_are_masked_and_nothing_is_unpickled(db, monkeypatch):
    secret = {"api_key": "hunter2", "plan": "pro"}
    sent = [
        tasks.idempotent.apply_async((secret,), serializer="pickle"),
        tasks.work.delay("a", "ok", "hunter2"),  # the parameter is called "key"
        tasks.idempotent.apply_async(("hunter2",), argsrepr="(<card>,)"),
    ]
    monkeypatch.setattr("kombu.serialization.loads", None)
    shown = [run("jobs", "show", result.id) for result in sent]
    assert "hunter2" not in "".join(shown)
    assert ("'plan': 'pro'" in shown[0], "<card>" in shown[2]) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("jobs show nope", "no job 'nope'"),
        ("jobs delete", "give ids, a filter, or --all"),
        ("jobs list --state lost", "invalid choice"),
        ("jobs list --since lately", "not a duration"),
        ("jobs list --since tomorrow", "today or yesterday"),
        ("jobs", "ACTION"),
        ("jobs delete --before 2026", "needs a unit"),
        ("jobs list --before 9999-12-31T23:59", "a year is from"),
        ("purge --older-than 6M", "minutes or months"),
        ("schedules add a shop.echo --every 1h --ends-at 2037-01-03", "add a time"),
        ("status --max-overdue 5x", "unknown unit"),
        ("schedules add a shop.work --cron @daily", "args: shop.work"),
        ("schedules add a shop.echo --cron @never", "cron: "),
        ("schedules add a shop.echo --every 5m --args [7,", "not JSON"),
        (
            "schedules add a shop.echo --at 2027-03-28T02:30 --timezone Europe/Paris",
            "clocks change",
        ),
        ("schedules run nope", "no schedule 'nope'"),
        ("schedules import-beat", "INSTALLED_APPS"),
    ],
)
def test_bad_input_gets_one_line(db, capsys, arguments, cause):
    with pytest.raises(SystemExit) as end:
        execute_from_command_line(f"manage.py reliable_{arguments}".split())
    (line,) = capsys.readouterr().err.splitlines()
    assert (bool(end.value.code), cause in line) == (True, True), line


def test_sweep_serves_workers_that_scale_to_zero(site):
    worker = site.worker()
    crashed = tasks.work.delay("crashed", "wait ok")
    started("crashed")
    worker.kill()
    wait_for(
        lambda: site.manage("reliable_sweep", "--once").returncode == 0 and job(crashed).crashes
    )
    assert site.depth() == 1
    site.broker.flush()
    site.manage("reliable_sweep", "--once")
    assert site.depth() == 1
    sweeper = site.spawn("-m", "django", "reliable_sweep")
    tasks.work.apply_async(("later",), countdown=0.5)
    wait_for(lambda: site.depth() == 2)
    assert sweeper.stop(signal.SIGTERM) == 0


def test_metrics_count_what_every_process_did(site):
    site.worker(), site.worker()
    for result in [tasks.work.delay(f"n{n}", "die") for n in range(3)]:
        ended(result, "gave_up")
    ended(tasks.echo.delay())
    tasks.echo.apply_async(queue=f"{site.queue}-idle")
    Job.objects.filter(state="gave_up").delete()

    def scrape():
        families = text_string_to_metric_families(metrics_view(None).content.decode())
        return {
            (s.name.removeprefix("celery_reliable_"), *s.labels.values()): s.value
            for f in families
            for s in f.samples
        }

    values = wait_for(lambda: (found := scrape())["give_ups_total",] == 3 and found)
    assert (values["recoveries_total",], values["sweepers_alive",], values["beats_alive",]) == (
        9,
        2,
        0,
    )
    assert (values["jobs", "succeeded"], values["jobs", "pending"]) == (1, 1)
    assert (
        values["oldest_overdue_seconds",]
        == values["queue_overdue_seconds", f"{site.queue}-idle"]
        > 0
    )
    assert values["start_delay_seconds", "0.5"] > 0
    assert values["schedule_lateness_seconds",] == 0
