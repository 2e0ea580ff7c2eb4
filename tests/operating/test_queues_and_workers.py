"""The pages and commands for queues, workers and tasks, and the same figures as metrics."""

import re
import time
from datetime import timedelta
from html import unescape

import pytest
from django.core.management import CommandError

from celery_reliable import metrics, operations
from celery_reliable.models import Pause, Phase, Process
from celery_reliable.reports import queues
from tests.operating.commands import run
from tests.operating.pages import JOBS, MARKUP, OVERVIEW, QUEUES, TASKS, WORKERS, listed, text
from tests.operating.rows import (
    add_failures,
    add_jobs,
    add_worker,
    ago,
    ended_as,
    numbered,
    running_on,
)
from tests.operating.test_waiting import scrape
from tests.project.shop import tasks

pytestmark = pytest.mark.usefixtures("db")


def by_name(command, name, *options):
    return {row[name]: row for row in run(command, *options, "--json")[command]}


@pytest.mark.databases
def test_each_queue_has_its_backlog_and_workers_and_a_stranded_one_comes_first(db, staff):
    due = {"due_at": ago(minutes=3), "wake_at": ago(minutes=3)}
    add_jobs("a1", "a2", queue="a", phase=Phase.SENT, **due)
    add_jobs("a3", queue="a", phase=Phase.SENT, priority=5)
    add_jobs("a4", queue="a")
    add_jobs("a5", queue="a", due_at=ago(hours=-1), wake_at=ago(hours=-1))
    add_jobs("a6", queue="a", **running_on("w1"))
    add_jobs("m", queue=MARKUP, phase=Phase.SENT)
    add_jobs(*numbered("done", 130), queue="quiet", **ended_as("succeeded"))
    add_worker("w1", "a", "idle"), add_worker("w2", "a"), add_worker("w3", MARKUP, seen=ago(days=1))
    operations.pause(queue="off", reason="moving", by="ops")
    rows = by_name("queues", "queue")
    assert list(rows) == [MARKUP, "a", "idle", "off", db.queue, "quiet"]
    a = rows["a"]
    assert (a["waiting"], a["running"], a["workers"]) == (4, 1, ["w1", "w2"])
    assert a["oldest_due"]["id"] in ("a1", "a2") and a["oldest_due"]["seconds"] >= 180
    assert (rows[MARKUP]["workers"], rows["off"]["pause"]["reason"]) == ([], "moving")
    assert 2 <= rows["quiet"]["per_minute"] < 2.2
    assert re.search(f"{re.escape(MARKUP)} +1 .*NO WORKER", run("queues"))

    client = staff("view_job")
    page = client.get(QUEUES).text
    assert (page.count('<tr class="problem">'), MARKUP in page) == (1, False)
    assert "Pause a" not in page and "Resume" not in page
    for address, count in re.findall(rf'href="({JOBS}\?[^"]*state=[^"]*)">(\d+)', page):
        assert len(listed(client, unescape(address))) == int(count), address
    assert "1 queue has jobs waiting and no worker" in text(client.get(OVERVIEW))
    found = scrape()
    assert [found["queue_waiting_jobs", name] for name in ("a", MARKUP, "idle")] == [4, 1, 0]
    assert [found["queue_workers", name] for name in ("a", MARKUP)] == [2, 0]
    assert found["queue_running_jobs", "a"] == 1


def test_a_count_that_stopped_says_so_and_hides_no_other_queue(monkeypatch):
    monkeypatch.setattr(queues, "MOST_COUNTED", 3)
    add_jobs(*numbered("big", 5), queue="big", phase=Phase.SENT, wake_at=ago(hours=1))
    add_jobs("small", queue="small", phase=Phase.SENT)
    assert re.search(r"big +3\+ .*\nsmall +1 ", run("queues"))
    for number in range(5):
        add_jobs(f"unsent{number}", queue="unsent", wake_at=ago(minutes=number))
    assert re.search(r"unsent +3\+ ", run("queues"))


def test_pausing_a_queue_from_its_row_leads_back_there(db, staff):
    client = staff("view_job", "pause_jobs")
    for verb, count in (("Pause", 1), ("Resume", 0)):
        (link,) = re.findall(f'href="([^"]*)" aria-label="{verb} ', client.get(QUEUES).text)
        assert f'href="{QUEUES}">Go back' in client.get(unescape(link)).text
        done = client.post(unescape(link), {"kind": "queue", "name": db.queue})
        assert (done.url, Pause.objects.count()) == (QUEUES, count)


@pytest.mark.databases
def test_workers_are_alive_or_last_seen_with_what_they_run(staff):
    plain = {"plain_count": 1, "plain": [["shop.plain", "p1", time.time() - 9]]}
    add_worker("busy", "a", "b", holding=["begun"], slots=4, pool="prefork", **plain)
    add_worker("busy", "a", seen=ago(days=1))  # before a restart
    add_worker("leaving", is_stopping=True)
    add_worker("killed", "a", seen=ago(hours=2)), add_worker("killed", seen=ago(hours=3))
    Process.objects.filter(pk=add_worker("left", seen=ago(hours=1)).pk).update(
        gone=True, stopped_at=ago(hours=1)
    )
    add_worker("beat@x", role="beat")
    Process.objects.create(id="b", kind="beat", name="beat@x", seen_at=ago(hours=-1))
    add_jobs("claimed", **running_on("busy"))
    add_jobs("begun", "prefetched", **running_on("busy"), ahead=True)
    add_jobs("orphan", **running_on("killed"))
    rows = run("workers", "--json")["workers"]
    assert [(row["name"], row["role"], row["status"]) for row in rows] == [
        *(("busy", "worker", "alive"), ("leaving", "worker", "stopping")),
        *(("beat@x", "beat", "alive"), ("left", "worker", "stopped")),
        ("killed", "worker", "silent"),
    ]
    assert {each["id"] for each in rows[0]["running"]} == {"claimed", "begun", "p1"}
    assert [row["slots_in_use"] for row in rows] == [3, 0, 0, 0, 0]
    for shown in (text(staff("view_job").get(WORKERS)), " ".join(run("workers").split())):
        for words in ("3 of 4", "9.9", "a, b", "prefork", "silent last seen 2h ago", "shop.plain"):
            assert words in shown
    assert set(listed(staff(), f"{JOBS}?worker=killed")) == {"orphan"}


def test_tasks_have_their_figures_for_an_hour_and_a_day(staff):
    for name, end in (("now", ago(minutes=1)), ("earlier", ago(hours=5))):
        times = {"started_at": end - timedelta(seconds=2), "due_at": end - timedelta(seconds=42)}
        add_jobs(*numbered(name, 3), task=MARKUP, **ended_as("succeeded", end), **times)
    add_jobs("bad", task=MARKUP, **ended_as("gave_up"))
    add_failures(MARKUP, "KeyError", 1, ago(minutes=1), "bad")
    client, found = staff("view_job"), scrape()
    for window, succeeded, rate in (("hour", 3, "25.0%"), ("day", 6, "14.3%")):
        page = client.get(f"{TASKS}?window={window}")
        times = r"((39|4\d)s ){2}(1.9|2|2.1)s (1.9|2|2.1)s"
        words = rf"{re.escape(MARKUP)} {succeeded} 1 [\d.]+ {rate} {times}"
        assert re.search(words, text(page)) and MARKUP not in page.text
        assert re.search(words, " ".join(run("tasks", "--window", window).split()))
        row = by_name("tasks", "task", "--window", window)[MARKUP]
        for kind, name in (("task", MARKUP), ("queue", "q")):
            labelled = {
                frozenset(key[1:]): value for key, value in found.items() if key[0].startswith(kind)
            }
            assert labelled[frozenset((name, window, "succeeded"))] == succeeded
            assert row["failure_rate"] == found[f"{kind}_failure_ratio", name, window]
            (p95,) = (
                value
                for key, value in found.items()
                if set(key) == {f"{kind}_run_seconds", name, window, "0.95"}
            )
            assert p95 == row["run_p95"] == pytest.approx(2, rel=0.05)
    assert run("tasks", "--window", " 24H", "--json")["tasks"][0]["succeeded"] == 6
    with pytest.raises(CommandError, match="week"):
        run("tasks", "--window", "week")


def test_metrics_name_only_the_busiest_and_add_up_the_rest(monkeypatch):
    monkeypatch.setattr(metrics, "MOST_LABELS", 2)
    for count, name in enumerate("abcde", 1):
        add_jobs(*numbered(name, count), task=name, queue=name, **ended_as("succeeded"))
        add_jobs(*numbered(f"due{name}", count), queue=name, phase=Phase.SENT)
    found = scrape()
    labels = {label for key in found if key[0].startswith(("task_", "queue_")) for label in key[1:]}
    assert len(labels & set("abcde")) <= 4  # the oldest due jobs are on other queues
    assert [found["queue_waiting_jobs", name] for name in ("e", "d", "(others)")] == [5, 4, 6]
    ended = {
        key: n for key, n in found.items() if {"task_ended_jobs", "hour", "succeeded"} < {*key}
    }
    assert sorted(ended.values()) == [4, 5, 6]


@pytest.mark.databases
def test_a_paused_job_whose_message_is_out_is_not_waiting(db):
    tasks.echo.delay(), tasks.once.delay("a")
    operations.pause(task="shop.echo")
    queues = run("queues", "--json")["queues"]
    assert [row["waiting"] for row in queues if row["queue"] == db.queue] == [1]
