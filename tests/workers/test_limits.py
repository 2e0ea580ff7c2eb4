"""Concurrency and rate limits, as the bodies see them."""

import os
import signal
import time
from statistics import median

import pytest
from celery import chord
from django.db import transaction

from celery_reliable import operations
from celery_reliable.models import Job, Phase, Place, Schedule
from celery_reliable.scheduling import ticking
from tests.harness.waiting import wait_for
from tests.project.shop import flow, tasks
from tests.project.shop.models import Entry
from tests.site import LEASE, all_ended, ended, job, runs, started
from tests.workers.flow import (
    cut_off,
    finish,
    held,
    most_at_once,
    most_starts,
    on,
    order,
    ready,
    received,
    running,
    states,
    without_sweeper,
)

pytestmark = pytest.mark.usefixtures("with_flow")


@on("postgresql redis", "mariadb rabbitmq")
def test_three_bodies_run_through_a_flush_kills_and_a_freeze(site):
    names = [f"n{n}" for n in range(40)]
    flow.capped.delay_many({"name": name, "script": "wait+sleep:0.02", "key": 1} for name in names)
    wait_for(lambda: site.depth() == 3)
    site.broker.flush(site.queue)
    workers = ready(*(site.worker(concurrency=4, wait=False) for _ in range(2)))

    def busy_worker():
        (pid, _), *_ = running(3)
        return next(worker for worker in workers if pid in worker.family())

    assert {name for _, name in running(3)} == {"n0", "n1", "n2"}
    finish(site, "n0")
    (pid, _), *_ = running(3)
    cut_off([pid])
    os.kill(pid, signal.SIGKILL)

    site.freeze(frozen := busy_worker())
    cut_off(frozen.family())
    running(3)
    frozen.resume()
    wait_for(lambda: "is stopped, because" in frozen.output)

    killed = busy_worker()
    cut_off(killed.family())
    killed.kill()
    running(3)
    for name in names:
        site.open_gate(name)
    all_ended()

    for n in range(4):  # no place has leaked
        flow.capped.delay(f"last{n}", "wait:last", key=1)
    running(3, "last")
    site.open_gate("last")
    all_ended()
    assert (most_at_once(), states(), Place.objects.count()) == (3, {"succeeded"}, 0)
    assert set(order("n")) == set(names)


@on("postgresql redis")
def test_a_place_does_not_wait_in_a_busy_worker_while_another_is_idle(site):
    own = f"{site.queue}-own"
    busy, _ = ready(  # a sweeper would in time take the message for lost
        without_sweeper(site, "-Q", f"{site.queue},{own}", concurrency=1),
        without_sweeper(site, concurrency=4),
    )
    tasks.work.apply_async(("blocker", "wait"), queue=own)
    started("blocker")
    sent = []
    while not any(received(busy, result) for result in sent):
        assert len(sent) < 30, "the busy worker prefetches nothing"
        names = [f"n{len(sent) + n}" for n in range(3)]
        sent += [flow.capped.delay(name, "wait", key=1) for name in names]
        running(3, "n")
        for name, result in zip(names, sent[-3:], strict=True):
            site.open_gate(name)
            ended(result)
    site.open_gate("blocker")
    ended(tasks.work.apply_async(("behind the copies",), queue=own))
    assert sorted(order("n")) == sorted(f"n{n}" for n in range(len(sent)))


@on("postgresql redis")
def test_one_tenants_backlog_is_not_in_anothers_way(site):
    worker = without_sweeper(site, concurrency=4)
    calls = ({"name": f"n{n}", "script": "wait:go", "key": 1} for n in range(2000))
    flow.capped.delay_many(calls)
    worker.ready()
    running(3)
    other = flow.capped.delay("other", key=2)
    assert job(other).phase != Phase.HELD  # the call itself has sent it
    ended(other)
    assert sorted(order()) == ["n0", "n1", "n2", "other"]
    assert (worker.output.count("] received"), site.depth()) == (4, 0)


@pytest.mark.databases
def test_a_place_passes_on_without_a_sweep(site):
    unstarted, behind = (flow.single.delay(name, key=0) for name in ("unstarted", "behind"))
    held(behind)
    operations.cancel(unstarted.id)
    without_sweeper(site, concurrency=3).ready()
    ended(behind)
    assert runs("unstarted") == 0

    for way, state in {
        "ok": "succeeded",
        "fail": "pending",
        "snooze": "pending",
        "retry:3600": "pending",
        "die": None,  # it runs again at once
        "give_up": "gave_up",
        "cancel": "cancelled",
        "replace": None,
    }.items():
        name = f"{way} first"
        if way == "replace":
            first = flow.single_replacing.delay(name, key=way)
        else:
            first = flow.single.delay(name, f"wait+{way} ok", key=way)
        started(name)
        held(second := flow.single.delay(f"{way} second", key=way))
        if way == "cancel":  # it keeps its place until its body ends
            operations.cancel(first.id)
            ended(flow.single.delay("other", key="other"))
            assert job(second).phase == Phase.HELD
        if way == "die":
            cut_off([started(name)["pid"]])
        site.open_gate(name)
        ended(second)
        assert most_at_once(way) == 1
        assert state in (None, job(first).state)
    started("heir")  # which is still running


@on("mariadb rabbitmq")
def test_no_window_holds_more_starts_than_the_rate(site):
    scripts = ["fail ok", "ok", "sleep:0.15", "ok"] * 8
    calls = ({"name": f"n{n}", "script": each, "host": "h"} for n, each in enumerate(scripts))
    sent = flow.rated.delay_many(calls)
    wait_for(lambda: site.depth() == 10)  # an idle key may use all at once
    time.sleep(1)  # with the workers' start, they are on the broker for well over a period
    ready(*(site.worker(concurrency=3, wait=False) for _ in range(2)))
    all_ended()
    assert (len(order()), states()) == (40, {"succeeded"})
    assert most_starts(1) <= 10
    # A backlog keeps up with the rate if places count from the starts, and not from leases' ends.
    counted = dict(Place.objects.values_list("job", "started_by"))
    lags = [
        counted[job(result).number].timestamp() - started(f"n{n}")["at"]
        for n, result in enumerate(sent)
        if scripts[n] != "fail ok"
    ]
    assert median(lags) < LEASE / 4


@on("sqlite redis")
def test_limits_hold_on_threads_and_greenlets(site):
    ready(*(site.worker("-P", pool, concurrency=4, wait=False) for pool in ("threads", "gevent")))
    flow.export.delay_many(
        {"name": f"n{n}", "script": "wait:go+sleep:0.05", "key": 1, "host": "h"} for n in range(24)
    )
    running(3)
    site.open_gate("go")
    all_ended()
    assert (len(order()), states(), most_at_once()) == (24, {"succeeded"}, 3)
    assert most_starts(1) <= 10
    assert most_starts(2) <= 15


@on("postgresql redis")
def test_recording_a_start_does_not_fail_an_atomic_body_under_repeatable_read(site):
    database = site.settings["DATABASES"]["default"] | {"OPTIONS": {"isolation_level": 3}}
    site.worker(concurrency=4, DATABASES={"default": database})
    sent = flow.capped_atomic.delay_many(
        {"name": f"n{n}", "script": "write+sleep:0.15", "key": 1, "host": "h"} for n in range(14)
    )
    all_ended()
    names = sorted(f"n{n}" for n in range(14))
    assert sorted(order()) == sorted(Entry.objects.values_list("name", flat=True)) == names
    assert {(job(each).state, job(each).attempts) for each in sent} == {("succeeded", 1)}
    assert most_at_once() <= 3
    assert most_starts(1) <= 10


@on("postgresql rabbitmq", "mariadb redis")
def test_limits_hold_beside_each_other_and_other_features(site):
    workers = ready(*(site.worker(concurrency=3, wait=False) for _ in range(2)))
    # A name begins with the keys of the `ONE` limits that its job takes.
    nap = "sleep:0.01"
    schedule = Schedule.objects.create(
        name="s", task=flow.single.name, args=["a scheduled", nap, "a"], cron="* * * * * *"
    )
    members = [flow.single.si(f"a member{n}", nap, "a") for n in range(4)]
    canvas = chord(members)(flow.single.si("b callback", nap, "b"))
    for n in range(8):
        for m in range(3):
            flow.export.delay(f"export{n}-{m}", "sleep:0.05", key=1, host="h")
        flow.forwards.delay(f"ab forwards{n}", nap, key="a", host="b")
        flow.backwards.delay(f"ab backwards{n}", nap, key="a", host="b")
        # The first opens the breaker.
        flow.single_line.delay(f"b line{n}", nap if n else "fail fail ok", key="b", host="line")
        with transaction.atomic():
            flow.forwards.delay(f"ab swapped{n}", nap, key="b", host="a")
    while schedule.jobs.count() < 2:  # as a beat would
        ticking.review_edited(site.app)
        ticking.fire_due(site.app, {})
        time.sleep(0.1)
    all_ended()
    ended(canvas)
    assert states() == {"succeeded"}
    assert len(order()) == 8 * 7 + 2 + 5 + schedule.jobs.count()
    assert (most_at_once(("a ", "ab ")), most_at_once(("b ", "ab "))) == (1, 1)
    assert most_at_once("export") <= 3
    assert most_starts(1, "export") <= 10
    assert most_starts(2, "export") <= 15
    assert order("b line") == [f"b line{n}" for n in (0, 0, *range(8))]
    assert not any("deadlock" in worker.output.lower() for worker in workers)


@on("sqlite rabbitmq")
def test_a_job_that_waits_for_one_gate_blocks_no_place_in_another(site):
    site.worker(concurrency=3)
    flow.single.delay("has the limit", "wait:go", key="full")
    tasks.ordered.delay("has the turn", "wait:go", key="line")
    running(2)
    ended(flow.single_guarded.delay("opens", "fail", key=1, host="down"), "gave_up")
    for _ in range(2):
        ended(flow.hourly.delay("uses the rate", host="spent"))
    operations.pause(task=flow.backwards)
    waiting = [
        flow.forwards.delay("limit", key=1, host="full"),
        flow.single_line.delay("turn", key=1, host="line"),
        flow.single_guarded.delay("breaker", key=1, host="down"),
        flow.single_hourly.delay("rate", key=1, host="spent"),
        flow.backwards.delay("pause", key=1, host="free"),
    ]
    held(*waiting)
    ended(flow.forwards.delay("passes", key=1, host="free"))
    assert {job(result).attempts for result in waiting} == {0}

    site.open_gate("go")
    operations.reset_breaker("down")
    operations.resume(task=flow.backwards)
    for result in waiting[:3] + waiting[4:]:
        ended(result)
    assert runs("rate") == 0


@on("sqlite redis")
def test_waiting_jobs_follow_a_deploy_with_no_new_call(site):
    def deploy(places, rate):
        prelude = f"os.environ.update(SHOP_PLACES='{places}', SHOP_RATE='{rate}')"
        return site.worker(concurrency=6, prelude=prelude)

    flow.deployed.delay_many({"name": f"n{n}", "script": "wait:go+sleep:0.05"} for n in range(12))
    flow.deployed_rate.delay_many({"name": f"rated{n}"} for n in range(9))
    wait_for(lambda: site.depth() == 4)
    raised = deploy(4, "5/h")
    running(4, "n")
    wait_for(lambda: Job.objects.filter(state="succeeded").count() == 5)
    raised.popen.terminate()
    wait_for(lambda: "Warm shutdown" in raised.output)
    site.open_gate("go")
    raised.popen.wait(60)
    assert (most_at_once("n"), len(order("rated"))) == (4, 5)

    # Four more have their places by now, and their messages are out.
    wait_for(lambda: Job.objects.filter(phase=Phase.SENT).count() == 4)
    later = tuple({f"n{n}" for n in range(12)} - set(order()))
    (site.folder / "journal").unlink()
    deploy(1, "1/h")
    wait_for(lambda: not Job.objects.filter(task=flow.deployed.name).unsettled().exists())
    assert (sorted(order()), most_at_once()) == (sorted(later), 1)
