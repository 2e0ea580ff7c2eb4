import random
from itertools import groupby, pairwise

import pytest
from django.db import transaction

from celery_reliable import operations
from celery_reliable.models import Job, Key, Phase
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import all_ended, ended, job, runs, started

pytestmark = pytest.mark.databases


def order():
    return [run["name"] for run in notes("start")]


PRODUCER = """
import random
rng = random.Random(me)
for n in range(25):
    key = rng.randrange(3)
    script = rng.choice(["ok", "sleep:0.02", "fail ok", "ok", "die ok" if n % 8 == 0 else "ok"])
    with transaction.atomic():
        ordered.delay(f"{key}-{me}-{n}", script, key=key)
    time.sleep(rng.random() / 20)
"""


def test_each_key_keeps_its_order_under_failures_and_kills(site):
    workers = [site.worker(wait=False) for _ in range(3)]
    for worker in workers:
        worker.ready()
    producers = [site.script(f"me = {me}\n{PRODUCER}") for me in range(3)]
    wait_for(lambda: len(order()) > 25, 60)
    workers[0].kill()
    assert [producer.popen.wait(60) for producer in producers] == [0] * 3
    all_ended(90)
    assert set(Job.objects.values_list("state", flat=True)) == {"succeeded"}
    for key in "012":
        events = [note for note in notes() if note["name"].startswith(f"{key}-")]
        for before, after in pairwise(events):  # a job's runs are together, and its last one ends
            assert after["name"] == before["name"] or (before["event"], after["event"]) == (
                "end",
                "start",
            )
        names = [name for name, _ in groupby(note["name"] for note in events)]
        assert len(names) == len(set(names))
        for me in "012":
            numbers = [int(name.split("-")[2]) for name in names if name.split("-")[1] == me]
            assert numbers == sorted(numbers)


@pytest.mark.databases("postgresql")
def test_waiting_jobs_stay_off_the_broker_and_other_keys_go_on(site):
    site.worker()
    sent = [tasks.ordered.delay("head", "needs:go " * 3 + "wait:go", key=1)]
    sent += [tasks.ordered.delay(f"n{n}", key=1) for n in range(10)]
    started("head", 4)
    ended(tasks.ordered.delay("other", key=2))
    wait_for(lambda: Job.objects.filter(phase=Phase.HELD, attempts=0).count() == 10)
    assert site.depth() == 0
    site.open_gate("go")
    all_ended()
    assert order()[5:] == [f"n{n}" for n in range(10)]


@pytest.mark.databases("postgresql", "mariadb")
def test_the_hand_over_does_not_wait_for_a_sweep(site):
    asleep = "import celery_reliable.hooks\nfrom celery import signals\n" + (
        "@signals.worker_ready.connect(weak=False)\n"
        "def stop(sender, **_): sender.controller.reliable.sweeper.stop()"
    )
    site.worker(prelude=asleep)
    for n, script in enumerate(["wait:go", "give_up", "ok", "die", "ok"]):
        tasks.ordered_once.delay(f"n{n}", script, key=1)
    site.open_gate("go")
    all_ended()
    assert order() == [f"n{n}" for n in range(5)]


LATE = """
with transaction.atomic():
    ordered.delay("early", key=1)
    note("enqueued", "early"); wait_at("commit")
"""


@pytest.mark.parametrize("later_has_started", [True, False])
def test_transactions_that_commit_in_the_other_order(site, database_kind, later_has_started):
    if database_kind == "sqlite":  # it has one writer, so they cannot: fake the late commit's place
        tasks.ordered.delay("late", "wait", key=1)
    else:
        producer = site.script(LATE)
        wait_for(lambda: notes("enqueued"))
        tasks.ordered.delay("late", "wait", key=1)
    if later_has_started:
        site.worker()
        started("late")
    if database_kind == "sqlite":
        with transaction.atomic():
            early = tasks.ordered.delay("early", key=1)
            Key.objects.filter(job__id=early.id).update(position=0)
    else:
        site.open_gate("commit")
        assert producer.popen.wait(30) == 0
    if later_has_started:
        behind = wait_for(Job.objects.filter(phase=Phase.HELD).first)
        assert (behind.state, runs("early")) == ("pending", 0)  # it did not take the turn
    else:
        site.worker()
    site.open_gate("late")
    all_ended()
    assert order() == (["late", "early"] if later_has_started else ["early", "late"])


@pytest.mark.databases("sqlite")
def test_a_head_that_is_cancelled_or_retried(site):
    site.worker()
    delayed = tasks.ordered.apply_async(("delayed",), {"key": 1}, countdown=3600)
    running, last = (
        tasks.ordered.delay("running", "wait", key=1),
        tasks.ordered.delay("last", key=1),
    )
    wait_for(lambda: Job.objects.filter(phase=Phase.HELD).count() == 2)
    operations.cancel(delayed.id)
    started("running")
    operations.retry(delayed.id)
    operations.cancel(running.id)  # it keeps the key until its body ends
    ended(tasks.ordered.delay("other", key=2))
    assert (runs("delayed"), job(last).attempts) == (0, 0)
    site.open_gate("running")
    all_ended()
    assert order() == ["running", "other", "delayed", "last"]


def test_a_job_enqueued_as_its_predecessor_ends_is_not_stranded(site):
    site.worker()
    rng = random.Random(7)
    for n in range(80):
        tasks.ordered.delay(f"n{n}", f"sleep:{rng.random() / 200}", key=1)
        wait_for(lambda n=n: notes(rng.choice(["start", "end"]), f"n{n}"), interval=0.001)
    all_ended()
    assert order() == [f"n{n}" for n in range(80)]
