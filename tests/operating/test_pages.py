"""What the pages, the commands and the metrics say is so."""

import os
import re
import subprocess
import sys
from html import unescape

import pytest
from django.contrib import admin
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from celery_reliable import operations
from celery_reliable.admin import gate_links
from celery_reliable.ledger import lost
from celery_reliable.metrics import metrics_view
from celery_reliable.models import BreakerState, Lease, Phase, Process, Schedule
from celery_reliable.policy.keys import digest
from celery_reliable.reports import errors, overview
from tests.operating.commands import run
from tests.operating.pages import JOBS, OVERVIEW, ask, confirm, job_page, listed, text
from tests.operating.rows import add_failures, add_jobs, ago, ended_as, numbered


def open_breakers(*keys):
    rows = [BreakerState(id=digest(key), key=key, open_until=ago(hours=-1)) for key in keys]
    BreakerState.objects.bulk_create(rows)


@pytest.mark.databases
def test_every_admin_url_opens(staff):
    add_jobs("j", **ended_as("gave_up"))
    open_breakers("host")
    schedule = Schedule.objects.create(name="s", task="shop.echo", cron="@daily")
    keys = {"job": "j", "schedule": schedule.pk, "overview": gate_links.name(digest("host"))}
    keys["pause"] = gate_links.name(operations.pause(task="shop.echo").pk)
    addresses = [
        reverse(f"admin:celery_reliable_{model._meta.model_name}_changelist")
        + re.sub(r"<.*?>", str(keys.get(model._meta.model_name)), str(url.pattern))
        for model, model_admin in admin.site._registry.items()
        if model._meta.app_label == "celery_reliable"
        for url in model_admin.get_urls()
    ]
    assert {OVERVIEW, job_page("j", "history")} < set(addresses)
    addresses += [f"{JOBS}{no}/{page}/" for no in ("x", "%00") for page in ("change", "history")]
    for client, forbidden in (
        (staff(), r"/job/.*(add|delete)/$"),
        (staff("view_job", "view_schedule"), r"/(add|delete|reset|resume)/$"),
    ):
        for address in addresses:
            expected = 403 if re.search(forbidden, address) else 200
            assert client.get(address, follow=True).status_code == expected, address


def test_the_history_says_who_retried(staff):
    add_jobs("j", **ended_as("gave_up"))
    operator, viewer = staff("view_job", "retry_job"), staff("view_job")
    confirm(operator, ask(operator, "retry"))
    assert job_page("j", "history") in viewer.get(job_page("j")).content.decode()
    assert "user0 Retried." in text(viewer.get(job_page("j", "history")))


def test_a_job_names_its_parent_and_root_and_links_those_that_exist(staff):
    add_jobs("parent")
    add_jobs("child", parent_id="parent", root_id="purged")
    page = staff("view_job").get(job_page("child"))
    assert "Parent parent Root purged" in text(page)
    html = page.content.decode()
    assert (job_page("parent") in html, job_page("purged") in html) == (True, False)
    shown = run("jobs", "show", "child", "--json")
    assert (shown["parent_id"], shown["root_id"]) == ("parent", "purged")


def test_links_and_checkboxes_have_celerys_id(staff):
    add_jobs("a/b")
    client = staff()
    assert 'name="_selected_action" value="a/b"' in client.get(JOBS).content.decode()
    for address in (JOBS, job_page("a/b", "history")):
        assert f'href="{job_page("a/b")}"' in client.get(address).content.decode(), address


def test_lists_and_questions_make_no_query_for_each_job(staff):
    client, counts = staff(), []
    for prefix, count in (("few", 1), ("many", 20)):
        add_jobs(*numbered(prefix, count), **ended_as("gave_up"), owes={"failures": 1})
        add_jobs(*numbered(f"{prefix}~", count), **ended_as("gave_up"), former_id=prefix)
        with CaptureQueriesContext(connection) as queries:
            client.get(JOBS), ask(client, "retry"), ask(client, "remove"), run("jobs", "list")
        counts.append(len(queries))
    assert counts[1] <= counts[0]


@pytest.mark.databases
def test_paging_shows_every_job_though_many_share_an_instant(staff):
    ids = numbered("j", 210)
    for batch in range(3):  # as `delay_many` leaves them
        add_jobs(*ids[batch * 70 : batch * 70 + 70], **ended_as("gave_up"))
    client = staff()
    seen = [pk for page in range(1, 6) for pk in listed(client, f"{JOBS}?state=gave_up&p={page}")]
    assert sorted(seen) == ids


def test_the_overview_shows_a_tasks_latest_error(staff):
    add_failures("t", "OldError: fixed", 5, ago(hours=20))
    add_failures("t", "NewError: today", 1, ago(minutes=1))
    for shown in (text(staff().get(OVERVIEW)), run("status")):
        assert ("NewError" in shown, "OldError" in shown) == (True, False)


@pytest.mark.databases
def test_the_overview_leads_with_trouble_and_each_count_opens_what_it_counted(staff):
    Process.objects.create(id="s", kind="sweeper", seen_at=ago(hours=-1))
    open_breakers("host")
    guarded = {"breaker": "host"}
    add_jobs("held1", "held2", phase=Phase.HELD, **guarded)
    add_jobs("backing-off", wake_at=ago(hours=-1), **guarded)
    add_jobs("fine", **ended_as("succeeded"), **guarded)
    add_jobs("old", **ended_as("gave_up", ago(days=2)))
    add_jobs("new1", "new2", **ended_as("gave_up"))
    add_jobs("owing", **ended_as("gave_up"), owes={"failures": 1})
    client = staff()
    page = client.get(OVERVIEW)
    top = text(page).partition("Sweepers:")[0]
    for line in ("1 breaker is open", "3 jobs gave up in the last day", "1 job has a hook"):
        assert line in top
    assert "overdue" not in top
    assert "Last hour 1 succeeded 0 cancelled 3 gave up" in text(page)
    links = re.findall(rf'href="({JOBS}\?[^"]*)">(?:<strong>)?(\d+)', page.content.decode())
    assert len(links) == 8
    for address, count in links:
        assert len(listed(client, unescape(address))) == int(count), address
    assert run("status", "--check") == "OK\n"


def test_a_list_that_is_cut_says_so(staff, monkeypatch):
    open_breakers(*numbered("host", 23))
    running = {"state": "running", "phase": Phase.RUNNING, "started_at": ago(hours=2)}
    add_jobs(*numbered("hung", 24), **running, wake_at=ago(hours=-1), token="t")
    add_jobs(*numbered("hook", 25), **ended_as("gave_up"), owes={"failures": 1})
    for task in numbered("task", 26):
        add_failures(task, "Error", 1, ago(minutes=1))
    rows = [{"id": n, "name": f"s{n}", "last_error": "E", "seconds": 99} for n in range(1000)]
    monkeypatch.setattr(overview, "broken_schedules", lambda: rows[:27])
    monkeypatch.setattr(overview, "late_schedules", lambda *_: rows)
    monkeypatch.setattr(errors, "MOST_FAILURES", 27)
    client = staff()
    for shown in (text(client.get(OVERVIEW)), run("status")):
        for more in ("3", "4", "5", "6", "7", "at least 980"):
            assert f"and {more} more" in shown
        assert "19 more jobs have been running" in shown
    for shown in (text(client.get(f"{OVERVIEW}?all=1")), run("status", "--all")):
        assert all(key in shown for key in numbered("host", 23))
    monkeypatch.setattr(errors, "MOST_FAILURES", 2)
    for shown in (text(client.get(OVERVIEW)), run("status")):
        assert "only the newest" in shown


def test_filters_and_the_commands_list_say_when_they_are_cut(staff, monkeypatch, capsys):
    monkeypatch.setattr("celery_reliable.admin.filters.CHOICES", 2, raising=False)
    for task in "abc":
        add_jobs(task, task=task)
    assert "Only the first 2" in text(staff().get(JOBS))
    run("jobs", "list", "--limit", "3")
    assert capsys.readouterr().err == ""
    assert len(run("jobs", "list", "--limit", "2", "--json")) == 2
    assert "More jobs match" in capsys.readouterr().err


def test_one_queues_backlog_does_not_hide_another(db):
    add_jobs(*numbered("j", 1001), due_at=ago(hours=2), wake_at=ago(hours=2))
    add_jobs("other", queue="other", due_at=ago(hours=1), wake_at=ago(hours=1))
    assert [row["queue"] for row in run("status", "--json")["overdue"]] == ["q", "other"]


@pytest.mark.databases
def test_an_expired_lease_does_not_read_as_running(staff):
    running = {"state": "running", "phase": Phase.RUNNING, "started_at": ago(hours=2)}
    for name, until in {"dead": ago(minutes=5), "alive": ago(hours=-1)}.items():
        add_jobs(name, **running, wake_at=ago(hours=1), token=name, worker="w1")
        Lease.objects.create(token=name, until=until)
    client = staff()
    assert "Running on w1" in text(client.get(job_page("alive")))
    dead = text(client.get(job_page("dead")))
    assert ("lease expired" in dead, "running" in dead.lower()) == (True, False)
    assert text(client.get(JOBS)).count("lease expired") == 1
    assert run("jobs", "list").count("lease expired") == 1
    assert "1 job has an expired lease" in text(client.get(OVERVIEW))
    assert [row["id"] for row in run("status", "--json")["long_running"]] == ["alive"]


@pytest.mark.databases
def test_a_lost_message_does_not_read_as_not_due(db):
    add_jobs("j", phase=Phase.SENT, sends=9, due_at=ago(hours=1), wake_at=ago(minutes=1))
    assert lost.resend(lost.Route("q", 0), ago(seconds=1), 1, lease=60) == 1
    assert "message was lost" in run("jobs", "show", "j", "--json")["why"]
    assert [row["id"] for row in run("status", "--json")["overdue"]] == ["j"]


@pytest.mark.databases
def test_a_count_is_exact_or_says_that_it_is_not(staff, monkeypatch):
    monkeypatch.setattr(overview, "COUNT_CAP", 3)
    add_jobs(*numbered("ok", 4), **ended_as("succeeded"))
    add_jobs(*numbered("owing", 5), **ended_as("gave_up"), owes={"hook": "owed"})
    add_jobs("pending")
    scraped = metrics_view(None).content.decode()
    for state, count, capped in (("succeeded", 3, 1), ("gave_up", 5, 0), ("pending", 1, 0)):
        assert f'jobs{{state="{state}"}} {count}.0' in scraped
        assert f'jobs_capped{{state="{state}"}} {capped}.0' in scraped
    assert "1 pending 0 running 3+ succeeded" in text(staff().get(OVERVIEW))
    assert run("status", "--json")["at_least"] == []


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("count", [1, 300], ids=["buffered", "written"])
def test_a_command_is_quiet_when_its_reader_has_gone(db, count):
    add_jobs(*numbered("j", count))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "django", "reliable_jobs", "list", "--limit", "300"]
    environment = db.environment() | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, env=environment, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
