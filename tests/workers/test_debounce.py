"""Debounced calls, as the bodies see them."""

import random
import time
from datetime import timedelta

import pytest
from django.db import transaction

from celery_reliable import operations, testing
from celery_reliable.models import Job, Reason
from tests.harness.waiting import wait_for
from tests.project.shop import flow, tasks
from tests.project.shop.journal import notes
from tests.site import all_ended, elsewhere, ended, foreign, job, started
from tests.workers.flow import held, most_at_once, on, order, received, states

pytestmark = pytest.mark.usefixtures("with_flow")

#: Four processes, each with 25 calls that commit, and then one more that does not.
PRODUCERS = """
from tests.project.shop.flow import debounced_for_long

def call(name, how):
    if how == "plain":
        note("before", name)
        result = debounced_for_long.delay(name, key=1)
    else:
        with transaction.atomic():
            result = debounced_for_long.delay(name, key=1)
            if how == "rollback":
                return transaction.set_rollback(True)
            note("before", name)
            time.sleep(0.005)
    note("committed", name, id=result.id, duplicate=result.duplicate)

me = 2 * bool(os.fork()) + bool(os.fork())
note("ready", str(me))
wait_at("call")
for n in range(25):
    call(f"{me}-{n}", ["plain", "atomic"][(me + n) % 2])
    if n % 4 == 0:
        call("undone", "rollback")
note("done", str(me))
wait_at("never")
"""


@on("postgresql redis", "mariadb rabbitmq")
def test_a_hundred_calls_give_one_run_with_the_arguments_that_committed_last(site):
    worker = site.worker(wait=False)
    producers = site.script(PRODUCERS)
    worker.ready()
    wait_for(lambda: len(notes("ready")) == 4)
    site.open_gate("call")
    wait_for(lambda: len(notes("done")) == 4 or "Traceback" in producers.output, 60)
    calls = notes("committed")
    assert [call["duplicate"] for call in calls].count(True) == 99 == len(calls) - 1
    (job_id,) = {call["id"] for call in calls}

    before = job(job_id)
    with transaction.atomic():
        flow.debounced_for_long.delay("undone", key=1)
        transaction.set_rollback(True)
    assert (job(job_id).due_at, order()) == (before.due_at, [])
    operations.run_now(job_id)
    all_ended()
    (name,) = order()
    # No other call can have committed later.
    events = [(each["event"], each["name"]) for each in notes()]
    assert "before" not in dict(events[events.index(("committed", name)) :])


@on("postgresql rabbitmq")
def test_a_call_before_at_or_after_the_start_or_during_a_backoff(site):
    worker = site.worker(concurrency=2)
    call = flow.debounced_briefly.delay

    # Just before: the worker has its message, and no slot for it.
    for n in range(2):
        tasks.work.delay(f"blocker{n}", "wait:go")
        started(f"blocker{n}")
    first = call("before old", key="before")
    wait_for(lambda: received(worker, first))
    assert call("before new", key="before").id == first.id
    # A slot gets the newer message while yet another call has not committed.
    wait_for(lambda: received(worker, first) >= 2)
    with elsewhere(lambda: call("before last", key="before")):
        site.open_gate("go")
        wait_for(lambda: len(notes("end")) == 2)
        time.sleep(0.3)
        assert order("before") == []
    ended(first)
    assert order("before") == ["before last"]

    # After: one more run, which waits although a slot is free.
    first = call("after first", "wait", key="after")
    started("after first")
    with transaction.atomic():
        second, third = call("after second", key="after"), call("after third", key="after")
    assert (second.duplicate, third.duplicate, third.id) == (False, True, second.id)
    held(second)
    site.open_gate("after first")
    ended(second)
    assert (order("after"), most_at_once("after")) == (["after first", "after third"], 1)

    # During a backoff of an hour, which has begun or is about to.
    for key in ("backoff", "failing"):
        first = flow.debounced.delay(f"{key} old", "wait+fail", key=key)
        started(f"{key} old")
        if key == "backoff":
            site.open_gate(f"{key} old")
            wait_for(lambda first=first: job(first).state == "pending")
        second = flow.debounced.delay(f"{key} new", key=key)
        if key == "failing":
            held(second)
            site.open_gate(f"{key} old")
        ended(second)
        assert ended(first).reason == Reason.DUPLICATE
        assert order(key) == [f"{key} old", f"{key} new"]


@on("mariadb redis")
def test_a_call_that_races_the_start_is_never_lost(site):
    site.worker(concurrency=3)
    rng, due, uncommitted_at = random.Random(3), {}, {}
    for key in range(16):
        due[key] = job(flow.debounced.delay(f"{key} old", "sleep:0.05", key=key)).due_at
        time.sleep(0.04)
    for key, at in due.items():
        time.sleep(max(at.timestamp() + rng.uniform(-0.01, 0.04) - time.time(), 0))
        with transaction.atomic():
            flow.debounced.delay(f"{key} new", key=key)
            time.sleep(rng.choice([0, 0.01]))
            uncommitted_at[key] = time.time()
    all_ended()
    for key in due:
        assert order(f"{key} ") in ([f"{key} new"], [f"{key} old", f"{key} new"])
        assert started(f"{key} new")["at"] > uncommitted_at[key]
        assert most_at_once(f"{key} ") == 1
    assert states() == {"succeeded"}


@on("sqlite rabbitmq")
def test_calls_that_never_stop_run_at_max_wait(site):
    site.worker()
    called_at = {}

    def call_unless_it_ran():
        called_at[name := str(len(called_at))] = time.time()
        flow.bounded.delay(name, key=1)
        return notes("start")

    run, *_ = wait_for(call_unless_it_ran, interval=0.05)
    first = job(run["id"])
    assert first.due_at - first.enqueued_at <= timedelta(seconds=3)
    assert run["at"] >= min(called_at["0"] + 3, called_at[run["name"]] + 1) - 0.01
    all_ended()
    assert order()[-1] == str(len(called_at) - 1)


@on("postgresql redis")
def test_calls_from_a_foreign_service_merge_too(site):
    site.worker()
    own = flow.debounced_for_long.delay("own", key="shared")
    send = "app.send_task('shop.debounced_for_long', [f'{key}{n}'], {'key': key})"
    foreign(site, f"for key in ('shared', 'theirs'):\n for n in range(5): {send}")

    def have_the_last_arguments():
        found = testing.enqueued(flow.debounced_for_long)
        return {"shared4", "theirs4"} <= {each.args[0] for each in found}

    wait_for(have_the_last_arguments)
    waiting = Job.objects.filter(due_at__gt=job(own).enqueued_at + timedelta(minutes=30))
    assert len(waiting) == 2
    assert order() == []
    for each in waiting:
        operations.run_now(each.id)
    all_ended()
    assert (sorted(order()), states()) == (["shared4", "theirs4"], {"succeeded"})
