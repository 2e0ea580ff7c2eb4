from itertools import pairwise

import pytest

from celery_reliable import operations, testing
from celery_reliable.ledger import retention
from celery_reliable.models import BreakerState, Job, Key, Kind, Phase
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import all_ended, ended, job, runs, started

pytestmark = pytest.mark.databases

SMALL_LOOKS = """
from celery import signals
@signals.worker_init.connect(weak=False)
def shrink(**_):
    from celery_reliable.ledger.gates import base
    base.BATCH = 15
"""


def is_open(host):
    return BreakerState.objects.filter(key=host, open_until__isnull=False).exists()


@pytest.mark.databases("postgresql", "mariadb")
def test_a_dead_host_gets_one_probe_per_cool_off(site):
    count = 40  # more than two looks let go
    tasks.guarded.delay_many([("dead", "needs:up", n, "dead") for n in range(count)])
    site.worker(prelude=SMALL_LOOKS)
    wait_for(lambda: Job.objects.filter(phase=Phase.HELD).count() >= count - 1, 60)
    healthy = [tasks.guarded.delay("healthy", host="healthy") for _ in range(20)]
    assert all(ended(result).attempts == 1 for result in healthy)
    assert is_open("dead")  # another key's successes did not close it
    started("dead", runs("dead") + 2)
    probes = [run["at"] for run in notes("start", "dead")][4:]  # three failures, and one in flight
    assert all(after - before >= 2 for before, after in pairwise(probes))
    assert site.depth() <= 1
    site.open_gate("up")
    all_ended()
    assert set(Job.objects.values_list("state", flat=True)) == {"succeeded"}
    assert not is_open("dead")


@pytest.mark.in_turn("probe", ["wait:never ok", "give_up", "die"])
def test_a_probe_with_no_verdict_does_not_jam_it(site, probe):
    worker = site.worker()
    opener = tasks.guarded.delay("opener", "fail fail fail give_up", host="h")
    wait_for(lambda: is_open("h"))
    operations.cancel(opener.id)
    tasks.guarded.delay("probe", probe, host="h")
    rest = [tasks.guarded.delay(f"n{n}", host="h") for n in range(3)]
    started("probe")
    if probe.startswith("wait"):
        assert not any(job(result).attempts for result in rest)
        worker.kill()
        site.worker()
    assert all(ended(result).attempts == 1 for result in rest)


@pytest.mark.databases("sqlite")
def test_max_wait(site):
    site.worker()
    ended(tasks.impatient.delay("opener", "fail", host="h"), "gave_up")
    found = ended(tasks.impatient.delay("held", host="h"), "gave_up")
    assert (found.reason, found.attempts, runs("held")) == ("breaker_open", 0, 0)
    assert (found.finished_at - found.enqueued_at).total_seconds() >= 1
    ended(tasks.skipping.delay("skipped", host="h"), "gave_up")  # another task, the same breaker
    assert [hook["reason"] for hook in notes("hook")] == [
        "exhausted",
        "breaker_open",
        "breaker_open",
    ]


@pytest.mark.databases("mariadb")
def test_with_an_ordering_key(site):
    site.worker()
    for n in range(6):
        tasks.guarded_line.delay(f"{n % 2}-{n}", "needs:up", key=n % 2, host="h")
    wait_for(lambda: Key.objects.filter(kind=Kind.BREAKER, position__gte=0).count() == 2)
    site.open_gate("up")
    all_ended()
    for key in "01":
        names = [run["name"] for run in notes("start") if run["name"][0] == key]
        assert names == sorted(names)
        assert len(set(names)) == 3


def test_only_retryable_failures_in_a_row_count(db):
    for script in ("give_up", "give_up", "fail", "ok", "fail", "snooze give_up"):
        tasks.skipping.delay(script, script, host="h")
        testing.drain(skip_waits=True)
        assert not is_open("h")
    tasks.skipping.delay("second in a row", "fail", host="h")
    testing.drain()
    assert is_open("h")


def test_a_reset_releases_the_held_jobs(db):
    tasks.impatient.delay("opener", "fail", host="h")
    testing.drain()
    held = tasks.guarded.delay("held", host="h")
    assert testing.drain() == []
    operations.reset_breaker("h")
    assert [row.id for row in testing.drain()] == [held.id]


def test_idle_breakers_are_purged(db):
    tasks.skipping.delay("a", "fail", host="idle")
    tasks.impatient.delay("b", "fail", host="open")
    tasks.skipping.delay("c", "fail", host="recent")
    testing.drain()
    BreakerState.objects.exclude(key="recent").update(changed_at="2020-01-01 00:00Z")
    list(retention.purge_the_rest())
    assert {state.key for state in BreakerState.objects.all()} == {"open", "recent"}


@pytest.mark.databases("postgresql")
def test_a_success_that_was_under_way_does_not_close_it(site):
    site.worker()
    slow = tasks.impatient.delay("slow", "wait", host="h")
    started("slow")
    ended(tasks.impatient.delay("opener", "fail", host="h"), "gave_up")
    assert is_open("h")
    site.open_gate("slow")
    ended(slow)
    assert is_open("h")
