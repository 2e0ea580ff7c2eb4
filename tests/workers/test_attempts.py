"""Backoff, give-ups and hooks, on real workers."""

from itertools import pairwise

import pytest

from celery_reliable.ledger.dispatch import MOST_SENDS
from celery_reliable.models import Job, Phase
from celery_reliable.policy.text import MAX_ERROR, MAX_TRACEBACK
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import all_ended, ended, job, outcomes, runs, started


@pytest.mark.databases
def test_each_way_that_an_attempt_can_end(site):
    site.worker()
    cases = {
        "ok": ("succeeded", "", ["succeeded"]),
        "fail ok": ("succeeded", "", ["failed", "succeeded"]),
        "fail": ("gave_up", "exhausted", ["failed"] * 3),
        "give_up": ("gave_up", "requested", ["failed"]),
        "retry_after ok": ("succeeded", "", ["failed", "succeeded"]),
        "retry_after": ("gave_up", "exhausted", ["failed"] * 3),
        "snooze snooze snooze snooze ok": ("succeeded", "", ["snoozed", "succeeded"]),
        "ignore": ("succeeded", "ignored", ["succeeded"]),
        "reject": ("gave_up", "requested", ["failed"]),
        "requeue ok": ("succeeded", "", ["snoozed", "succeeded"]),
    }
    sent = {script: tasks.work.delay(script, script) for script in cases}
    for script, (state, reason, history) in cases.items():
        found = ended(sent[script], state)
        assert (found.reason, outcomes(found)) == (reason, history), script
        assert found.attempts == len([outcome for outcome in history if outcome != "snoozed"])
        assert len(notes("hook", script)) == (state == "gave_up"), script
    (hook,) = notes("hook", "fail")
    assert (hook["attempts"], hook["error"], hook["reason"]) == (3, "ValueError: boom", "exhausted")
    assert [run["retries"] for run in notes("start", "fail")] == [0, 1, 2]
    assert job(sent["give_up"]).error == "GiveUp: no such card"
    assert "raise ERRORS[verb]()" in job(sent["fail"]).history[0].traceback


def test_retry_on_and_give_up_on(site):
    site.worker()
    listed, vetoed = tasks.picky.delay("a", "fail ok"), tasks.picky.delay("b", "other ok")
    unlisted = tasks.picky.delay("c", "needs:never ok")
    assert ended(listed).attempts == 2
    for result in (vetoed, unlisted):
        found = ended(result, "gave_up")
        assert (found.attempts, found.reason) == (1, "not_retryable")


@pytest.mark.in_turn("pool", ["prefork", "threads", "prefork"])
def test_any_error_is_recorded(site, pool):
    worker = site.worker("-P", pool)
    errors = {
        "huge": "ValueError: xxx",
        "nul": "ValueError: a\\x00b \\ud800 😀",
        "unprintable": "Unprintable",
        "memory": "MemoryError",
        "exit": "RuntimeError: the body raised SystemExit(3)",
        "interrupt": "RuntimeError: the body raised KeyboardInterrupt()",
    }
    sent = {script: tasks.work.delay(script, script) for script in errors}
    for script, text in errors.items():
        found = ended(sent[script], "gave_up")
        assert found.error.startswith(text)
        assert outcomes(found) == ["failed"] * 3
        assert len(found.error) <= MAX_ERROR
        assert len(found.history[0].traceback) <= MAX_TRACEBACK
    ended(tasks.work.delay("afterwards"))
    assert worker.alive


@pytest.mark.databases("sqlite")
def test_attempts_start_on_time(site):
    site.worker()
    history = ended(tasks.timed.delay("a", "fail fail fail ok")).history
    for wait, (before, after) in zip((0.5, 1, 2), pairwise(history), strict=True):
        # How late they are is measured in the benchmarks; this bound only catches a missed wake-up.
        assert wait <= (after.started_at - before.finished_at).total_seconds() < wait + 1


@pytest.mark.databases
def test_an_atomic_task_commits_once_or_never(site):
    site.worker()
    retried = tasks.atomic.delay("retried", "write+enqueue:lost+fail write+enqueue:kept")
    failed = tasks.atomic.delay("failed", "write+fail")
    killed = tasks.atomic.delay("killed", "write+die write")
    ended(retried), ended(failed, "gave_up"), ended(killed)
    all_ended()
    assert sorted(Entry.objects.values_list("name", flat=True)) == ["killed", "retried"]
    assert (runs("lost"), runs("kept")) == (0, 1)


@pytest.mark.in_turn("name", ["hook-dies", "hook-raises", "hook-dies"])
def test_a_hook_that_fails_runs_again(site, name):
    site.worker()
    found = ended(tasks.once.delay(name, "fail"), "gave_up")
    assert (found.hook, len(notes("hook", name)), runs(name)) == ("done", 2, 1)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_hook_whose_whole_worker_dies_runs_again(site):
    first = site.worker()
    result = tasks.once.delay("hook-waits", "fail")
    wait_for(lambda: notes("hook"))
    assert job(result).hook == "owed"
    first.kill()
    site.open_gate("hook-waits")
    site.worker()
    assert ended(result, "gave_up").hook == "done"
    assert (len(notes("hook")), runs("hook-waits")) == (2, 1)


@pytest.mark.databases
def test_corrupt_rows_give_up_and_the_rest_go_on(site):
    damage = [{"message": b"junk"}, {"message": b""}, {"stored_rules": "{"}]
    victims = [tasks.work.apply_async((f"bad{n}",), countdown=0.1) for n in range(len(damage) + 1)]
    damage.append({"message": bytes(job(victims[-1]).message)[:-5] + b"wrong"})
    for victim, columns in zip(victims, damage, strict=True):
        Job.objects.filter(pk=victim.id).update(**columns)
    in_flight = tasks.work.delay("in flight")
    Job.objects.filter(pk=in_flight.id).update(stored_rules="[]")
    healthy = tasks.work.apply_async(("healthy",), countdown=0.2)
    site.worker()
    ended(healthy)
    for victim in (*victims, in_flight):
        found = ended(victim, "gave_up")
        assert (found.reason, found.hook) == ("corrupt", "done")
    assert [run["name"] for run in notes("start")] == ["healthy"]


def test_a_job_that_no_worker_knows_yet_waits_unspent(site):
    forget = "from celery import signals\nsignals.worker_init.connect(lambda **_: {}, weak=False)"
    old = site.worker(prelude=forget.format("app.tasks.pop('shop.work')"))
    result = tasks.work.delay("new")
    wait_for(lambda: "knows its task" in job(result).error)
    assert (job(result).state, job(result).attempts) == ("pending", 0)
    old.kill()
    site.worker()
    assert ended(result).attempts == 1


def test_a_job_that_no_worker_ever_knows_gives_up_after_three_days(site, results):
    site.worker(CELERY_IMPORTS=[])
    result = tasks.echo.delay()
    wait_for(lambda: job(result).phase == Phase.POSTPONED)
    assert result.state == "PENDING"
    Job.objects.update(sends=MOST_SENDS)
    assert ended(result, "gave_up").reason == "unknown_task"
    assert result.state == "FAILURE"


def test_a_newer_message_format_waits_for_an_upgrade(site):
    result = tasks.work.apply_async(("future",), countdown=0.1)
    stored = bytes(job(result).message)
    Job.objects.update(message=b"3" + stored[1:])
    site.worker()
    wait_for(lambda: "format 3" in job(result).error)
    assert (job(result).state, runs("future")) == ("pending", 0)
    Job.objects.update(message=stored)
    started("future")


def test_the_sweeper_purges_by_itself(site):
    site.configure(CELERY_RELIABLE_RETENTION="1s")
    site.worker()
    done, failed = tasks.work.delay("a"), tasks.once.delay("b", "fail")
    ended(failed, "gave_up"), started("a")
    wait_for(lambda: not Job.objects.filter(pk=done.id).exists())
    assert job(failed).state == "gave_up"
