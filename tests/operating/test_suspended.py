"""Jobs that sleep or await an event are no backlog. Old events and a stuck inbox are dealt with."""

import pytest
from django.core.management import CommandError

from celery_reliable import GiveUp, operations, send_event
from celery_reliable.models import Inbox, Job, Key, Kind, Phase, SentEvent
from celery_reliable.reports import errors, waiting
from celery_reliable.testing import drain, no_broker
from tests.operating.commands import run
from tests.operating.pages import JOBS, OVERVIEW, listed, text
from tests.operating.rows import add_jobs, ago, ended_as
from tests.operating.test_steps import started
from tests.operating.test_waiting import assert_healthy, scrape
from tests.project.shop import tasks
from tests.resuming.helpers import as_body

pytestmark = pytest.mark.usefixtures("db")


def fail(job):
    raise ValueError("no")


def wait(job):
    job.wait_for("paid")


@pytest.mark.databases
def test_they_are_told_from_retrying_jobs_and_hide_no_other_figure(staff, monkeypatch):
    monkeypatch.setattr(errors, "MOST_FAILURES", 2)
    monkeypatch.setattr(waiting, "MOST_COUNTED", 3)
    jobs = {"retrying": [started(fail)]}
    Job.objects.update(due_at=ago(hours=-1), wake_at=ago(hours=-1))
    jobs["sleeping"] = [started(lambda job: job.sleep("s", "1h")) for _ in range(2)]
    jobs["awaiting_event"] = [started(wait) for _ in range(4)]
    tasks.ordered.apply_async(("first", "ok", 1), countdown=3600)
    tasks.ordered.delay("second", "ok", 1)
    report, client, metrics = run("status", "--json"), staff("view_job"), scrape()
    assert report["suspended"] == {"sleeping": 2, "awaiting_event": 4}
    assert [(row["gate"], row["waiting"]) for row in report["waiting_keys"]] == [
        ("ordering key", 1)
    ]
    assert [row["failures"] for row in report["failing_tasks"]] == [1]
    assert (report["at_least"], report["overdue"]) == ([], [])
    assert [metrics["suspended_jobs", name] for name in report["suspended"]] == [2, 4]
    assert "2 sleeping and 4 awaiting an event" in text(client.get(OVERVIEW))
    assert "pending 9 sleeping 2 awaiting an event 4" in " ".join(run("status").split())
    for state, ids in jobs.items():
        assert listed(client, f"{JOBS}?state={state}") == ids
        found = run("jobs", "list", "--state", state, "--json")
        assert [(row["id"], row["wait"]) for row in found] == [(i, state) for i in ids]
    page, table = text(client.get(JOBS)), run("jobs", "list")
    for words, count in (("retrying", 1), ("sleeping", 2), ("awaiting an event", 4)):
        assert (page.count(f"pending {words}"), table.count(f"pending ({words})")) == (count,) * 2


def test_the_wait_for_an_event_is_not_time_overdue():
    started(wait)
    Job.objects.update(phase=Phase.WAITING, due_at=ago(hours=2), wake_at=ago(hours=2))  # not held
    assert_healthy()
    SentEvent.objects.create(pk=Key.objects.get(kind=Kind.EVENT).gate, stored_payload=b"")
    assert scrape()["oldest_overdue_seconds",] > 3600
    Job.objects.update(wake_at=ago(seconds=1))  # as when the event wakes it
    assert_healthy()


def test_an_event_is_no_key():
    job_id = started(wait)
    assert run("jobs", "list", "--key", "paid", "--json") == []
    assert not any(v for k, v in run("jobs", "show", job_id, "--json").items() if "key" in k)
    with pytest.raises(CommandError, match=r"No key 'paid' is known\. Nothing"):
        run("jobs", "pause", "--key", "paid")
    operations.pause(key="paid")
    with as_body(wait), no_broker():
        send_event("paid")
        drain()
    assert Job.objects.get().state == "succeeded"


@pytest.mark.databases
def test_purging_takes_events_along_and_a_dry_run_counts_them():
    def wait_and_fail(job):
        job.wait_for("read")
        raise GiveUp("no")

    started(wait_and_fail)
    with as_body(wait_and_fail), no_broker():
        send_event("read"), send_event("unread"), drain()
    add_jobs("plain", **ended_as("succeeded") | {"state": "sent", "phase": Phase.FORWARDED})
    for options, what in (
        ("", "0 jobs"),
        ("--older-than 0 --events-older-than 1d", "1 job"),
        ("--older-than 0", "0 jobs and 1 event"),
        ("--gave-up-older-than 0 --events-older-than 0", "1 job and 1 event"),
    ):
        assert run("purge", *options.split(), "--dry-run") == f"{what} would be deleted.\n"
        assert run("purge", *options.split()) == f"{what} deleted.\n"
    assert not SentEvent.objects.exists()


def test_purging_takes_along_the_inbox_row_that_a_job_stood_in_for():
    Inbox.objects.create(task="nobodys", args='["private"]'), drain()
    operations.cancel(Job.objects.get().id), drain()
    assert (run("purge", "--older-than", "0"), Inbox.objects.count()) == ("1 job deleted.\n", 0)


def test_an_overdue_inbox_is_a_problem(staff):
    Inbox.objects.bulk_create([Inbox(task="t"), Inbox(task="t"), Inbox(waits_for="a job")])
    assert_healthy()
    Inbox.objects.update(inserted_at=ago(minutes=10))
    problem = "The SQL inbox is overdue: it has 2 rows, and the oldest has waited for 10m"
    with pytest.raises(CommandError, match=problem):
        run("status", "--check")
    assert problem in text(staff("view_job").get(OVERVIEW))
    assert run("status", "--check", "--max-overdue", "1h") == "OK\n"
    metrics = scrape()
    assert (metrics["inbox_rows",], metrics["oldest_inbox_seconds",] >= 600) == (2, True)
