"""Short jobs are claimed before a slot is free for them."""

import signal
import time

import pytest

from celery_reliable import operations
from celery_reliable.models import Job
from celery_reliable.policy import pace
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import NOTING_ACCEPTS, all_ended, ended, job, outcomes, runs, started

#: However busy the machine is, every body counts as short and every start as recent.
EAGER = """
from celery_reliable.policy import pace
pace.SHORT = pace.WINDOW = pace.HORIZON = 60
"""
NO_GIVING_BACK = EAGER + "pace.LIFE = 60"


def behind_a_long_body(site, *arguments, count=3, **options):
    """A worker whose one slot is taken, and the jobs that it has claimed meanwhile."""
    worker = site.worker(*arguments, concurrency=1, **options)
    tasks.brief.delay_many([()] * 8), all_ended()
    long, *behind = tasks.brief.delay_many([("long",), *((f"n{n}",) for n in range(count))])
    started("long")
    ids = [result.id for result in behind]
    wait_for(lambda: Job.objects.filter(id__in=ids, ahead=True).count() == count)
    for n in range(count):
        site.open_gate(f"n{n}")
    return worker, long, behind


@pytest.mark.parametrize(
    ("database_kind", "broker_kind", "pool"),
    [
        ("postgresql", "redis", "prefork"),
        ("mariadb", "rabbitmq", "prefork"),
        ("sqlite", "redis", "threads"),
    ],
)
def test_a_claim_behind_a_long_body_goes_to_another_worker(site, pool):
    site.configure(CELERY_RELIABLE_LEASE="1h")
    _, long, (cancelled, *others) = behind_a_long_body(site, "-P", pool, prelude=EAGER)
    operations.cancel(cancelled.id)
    assert ended(cancelled, "cancelled").attempts == 0
    site.worker()
    # The first worker has room for their new messages too, and then keeps them as Celery does.
    for result in others:
        wait_for(lambda result=result: job(result).state != "running")
    site.open_gate("long")
    all_ended()
    assert [outcomes(result) for result in (long, *others)] == [["succeeded"]] * 3
    assert [runs(f"n{n}") for n in range(3)] == [0, 1, 1]


def test_a_dead_workers_unstarted_jobs_are_not_charged(site):
    worker, long, behind = behind_a_long_body(site, prelude=NO_GIVING_BACK)
    worker.kill()
    site.open_gate("long")
    site.worker(prelude=EAGER), all_ended()
    for result in behind:
        found = job(result)
        assert (found.attempts, found.crashes, found.ahead) == (1, 0, False)
    assert job(long).deaths == 1


def test_a_dead_childs_job_is_charged_and_those_behind_it_are_not(site):
    site.worker(concurrency=1, prelude=EAGER)
    for n in range(4):
        ended(tasks.work.delay(f"warm{n}"))
    dying, behind = tasks.work.delay_many([("a", "die ok"), ("b",)])
    assert (outcomes(ended(dying)), job(dying).attempts) == (["crashed", "succeeded"], 2)
    assert outcomes(ended(behind)) == ["succeeded"]


def test_a_worker_that_stops_gives_back_what_it_has_claimed(site):
    site.configure(CELERY_RELIABLE_LEASE="1h")
    worker, _, behind = behind_a_long_body(site, prelude=NO_GIVING_BACK)
    worker.popen.terminate()
    wait_for(lambda: "Warm shutdown" in worker.output)
    site.open_gate("long")
    assert worker.popen.wait(30) == 0
    assert "running" not in {job(result).state for result in behind}
    site.worker(), all_ended()
    assert [outcomes(result) for result in behind] == [["succeeded"]] * 3


def test_a_last_attempt_is_never_claimed_ahead(site):
    for task in (tasks.once, tasks.work):
        task.delay_many([(f"n{n}",) for n in range(30)])
    site.worker(prelude=EAGER), all_ended()
    assert set(Job.objects.filter(ahead=True).values_list("task", flat=True)) == {"shop.work"}


def test_plain_messages_and_other_priorities_are_not_fetched_with_the_jobs(site):
    site.configure(CELERY_BROKER_TRANSPORT_OPTIONS={"global_keyprefix": "shop:"})
    for n in range(10):
        tasks.echo.delay_many([()] * 20), tasks.plain.delay(f"plain{n}")
    last = tasks.echo.apply_async(priority=9)
    site.worker(prelude=EAGER), all_ended()
    wait_for(lambda: [runs(f"plain{n}") for n in range(10)] == [1] * 10)
    assert Job.objects.latest("started_at").started_at == job(last).started_at
    assert site.broker.client().info("commandstats")["cmdstat_rpop"]["calls"] > 0


def test_threads_and_the_consumer_acknowledge_a_message_once(site):
    tasks.echo.delay_many([()] * 1500)
    worker = site.worker("-P", "threads", concurrency=8)
    wait_for(lambda: not (worker.alive and Job.objects.unsettled().exists()), 60, interval=0.2)
    assert worker.alive


def test_a_cold_shutdown_stops_a_late_acknowledged_job_that_was_claimed_ahead(site):
    worker = site.worker(concurrency=1, prelude=NOTING_ACCEPTS + NO_GIVING_BACK)
    for n in range(4):
        ended(tasks.late_ack.delay(f"warm{n}"))
    result = tasks.late_ack.delay("a", "wait")
    started("a")
    assert job(result).ahead
    wait_for(lambda: notes("accepted", result.id))
    worker.stop(signal.SIGQUIT, timeout=20)
    assert outcomes(result) == ["handed_back"]


def test_the_solo_pool_starts_nothing_more_once_it_is_told_to_stop(site):
    tasks.brief.delay_many([()] * 30 + [(f"n{n}",) for n in range(20)])
    worker = site.worker("-P", "solo", concurrency=1, prelude=NO_GIVING_BACK)
    started("n0")
    worker.popen.terminate()
    wait_for(lambda: "Warm shutdown" in worker.output)
    for n in range(20):
        site.open_gate(f"n{n}")
    assert (worker.popen.wait(30), len(notes("start"))) == (0, 1)
    assert Job.objects.filter(state="pending", attempts=0).count() == 19


def test_a_slot_does_not_start_on_a_claim_that_is_over_but_not_yet_given_back(site):
    held_up = """
import django; django.setup()
from celery_reliable.worker.offers import Offers
Offers.give_back_unstarted = lambda *_: None  # as while the client waits on a stalled link
"""
    _, _, (cancelled,) = behind_a_long_body(site, count=1, prelude=EAGER + held_up)
    operations.cancel(cancelled.id)
    time.sleep(pace.LIFE)
    site.open_gate("long")
    assert (ended(cancelled, "cancelled").attempts, runs("n0")) == (0, 0)
