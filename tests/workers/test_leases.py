"""Killed, frozen and stopped workers, and a database that goes away."""

import signal
import time

import pytest
from django.db import connection

from celery_reliable.models import Attempt, Job, Process
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import LEASE, NOTING_ACCEPTS, all_ended, ended, job, outcomes, runs, started


@pytest.mark.databases("postgresql", "sqlite")
def test_a_killed_child_is_rerun_without_waiting_for_the_lease(site, results):
    site.configure(CELERY_RELIABLE_LEASE="1h")
    site.worker()
    result = tasks.patient.delay("a", "die wait")
    started("a", 2)
    assert result.state == "PENDING"
    site.open_gate("a")
    assert result.get(timeout=30) == "a"
    assert outcomes(ended(result)) == ["crashed", "succeeded"]
    assert not notes("on_failure")


@pytest.mark.databases("postgresql")
def test_a_killed_worker_is_replaced_after_its_lease(site):
    first = site.worker()
    result = tasks.patient.delay("a", "wait ok")
    started("a")
    site.worker()
    first.kill()
    killed_at = time.time()
    assert started("a", 2)["at"] - killed_at < LEASE + 2
    assert outcomes(ended(result)) == ["crashed", "succeeded"]


def test_a_task_has_its_own_lease(site):
    site.configure(
        CELERY_RELIABLE_LEASE="1h", CELERY_TASK_ANNOTATIONS={"shop.patient": {"lease": 1}}
    )
    first = site.worker()
    result = tasks.patient.delay("a", "wait ok")
    started("a")
    site.worker()
    first.kill()
    ended(result)


def test_later_crashes_follow_the_backoff(site, results):
    site.worker()
    result = tasks.tracked.delay("a", "die")
    site.configure(CELERY_TASK_ANNOTATIONS={"shop.tracked": {"backoff": ["1h", "1h"]}})
    longer = tasks.tracked.delay("b", "die")
    assert ended(result, "gave_up").reason == "crashed"
    wait_for(lambda: longer.state == "RETRY")
    found = job(longer)
    assert (found.state, found.attempts) == ("pending", 2)
    assert (found.due_at - found.started_at).total_seconds() >= 3600


@pytest.mark.parametrize(
    ("pool", "script"),
    [("prefork", "gil:10"), ("gevent", "spin:10"), ("threads", "sleep:10"), ("solo", "sleep:10")],
)
def test_a_healthy_body_keeps_its_lease_for_ten_leases(site, pool, script):
    site.configure(CELERY_RELIABLE_LEASE=1)
    site.worker("-P", pool)
    result = tasks.work.delay("a", script)
    started("a")
    site.worker()
    assert outcomes(ended(result)) == ["succeeded"]
    assert runs("a") == 1


@pytest.mark.in_turn("outage", ["frozen", "down", "down"])
def test_a_database_outage_expires_no_living_lease(site, outage):
    site.worker(), site.worker()
    through, during = tasks.work.delay("through", "wait"), tasks.work.delay("during", "wait")
    started("through"), started("during")
    with getattr(site.database, outage)():
        site.open_gate("during")
        wait_for(lambda: notes("end", "during"))
        time.sleep(3 * LEASE)  # the length of the outage
    connection.close()
    assert outcomes(ended(during)) == ["succeeded"]
    back_at = Process.objects.latest("seen_at").seen_at
    wait_for(
        lambda: (Process.objects.earliest("seen_at").seen_at - back_at).total_seconds() > 2 * LEASE
    )
    site.open_gate("through")
    assert outcomes(ended(through)) == ["succeeded"]
    ended(tasks.work.apply_async(("afterwards",), countdown=0.1))
    assert (runs("through"), runs("during")) == (1, 1)


@pytest.mark.brokers
def test_a_broker_outage_expires_no_living_lease(site):
    site.configure(CELERY_WORKER_CANCEL_LONG_RUNNING_TASKS_ON_CONNECTION_LOSS=True)
    site.worker(), site.worker()
    result = tasks.late_ack.delay("a", "wait")
    started("a")
    with site.broker.down():
        time.sleep(3 * LEASE)
        site.open_gate("a")
        assert outcomes(ended(result)) == ["succeeded"]
    ended(tasks.work.delay("afterwards"), timeout=60)
    assert runs("a") == 1


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_warm_shutdown_keeps_the_lease_while_it_drains(site, pool):
    first = site.worker("-P", pool)
    result = tasks.work.delay("a", f"sleep:{3 * LEASE}")
    started("a")
    first.popen.send_signal(signal.SIGTERM)
    site.worker()
    assert outcomes(ended(result)) == ["succeeded"]
    assert first.popen.wait(30) == 0
    assert runs("a") == 1


@pytest.mark.parametrize(
    ("pool", "how"),
    [("prefork", how) for how in ("cold", "soft", "group", "soft group")]
    + [("gevent", how) for how in ("cold", "in the body")],
)
def test_a_worker_that_abandons_a_job_hands_it_back_unspent(site, pool, how):
    patience = {"soft": 1.0, "soft group": 3.0}.get(how, 0.0)
    site.configure(CELERY_RELIABLE_LEASE="1h", CELERY_WORKER_SOFT_SHUTDOWN_TIMEOUT=patience)
    first = site.worker("-P", pool, prelude=NOTING_ACCEPTS * (pool == "prefork"))
    # Under gevent, a signal's handler runs in whichever greenlet has the CPU.
    result = tasks.once.delay("a", "spin:60 wait" if how == "in the body" else "wait ok")
    started("a")
    wait_for(lambda: pool != "prefork" or notes("accepted", result.id))
    if how == "group":  # as systemd does by default
        first.signal_all(signal.SIGTERM)
    elif how == "soft group":
        first.signal_all(signal.SIGQUIT)
    else:
        first.popen.send_signal(signal.SIGQUIT)
    first.popen.wait(60)
    wait_for(lambda: job(result).state == "pending")
    assert (job(result).attempts, outcomes(result)) == (0, ["handed_back"])
    assert "is handed back" in first.output


@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_a_cold_shutdown_lets_a_body_finish_that_it_cannot_stop(site, pool):
    worker = site.worker("-P", pool)
    result = tasks.once.delay("a", "wait")
    started("a")
    worker.popen.send_signal(signal.SIGQUIT)
    wait_for(lambda: "Ctrl+C again" in worker.output)
    site.open_gate("a")
    worker.popen.wait(30)
    assert (outcomes(result), "NotImplementedError" in worker.output) == (["succeeded"], False)


@pytest.mark.in_turn("ending", ["ok", "fail", "give_up"])
def test_a_frozen_worker_changes_nothing_when_it_resumes(site, results, ending):
    frozen = site.worker()
    result = tasks.work.delay("a", f"wait:resumed+{ending} wait:second")
    started("a")
    site.freeze(frozen)
    site.worker()
    started("a", 2)
    before = Job.objects.values().get()
    site.open_gate("resumed")
    frozen.resume()
    wait_for(lambda: "this attempt is void" in frozen.output or "ignored" in frozen.output)
    assert Job.objects.values().get() == before
    assert result.state == "PENDING"
    site.open_gate("second")
    assert outcomes(ended(result)) == ["crashed", "succeeded"]
    assert not notes("hook")


@pytest.mark.databases("sqlite")
def test_on_sqlite_a_frozen_atomic_task_is_an_outage_and_leaves_one_effect(site):
    frozen = site.worker()
    result = tasks.atomic.delay("a", "write+wait write")
    started("a")
    frozen.freeze()
    site.worker()
    time.sleep(3 * LEASE)
    site.open_gate("a")
    frozen.resume()
    assert outcomes(ended(result)) == ["succeeded"]
    assert Entry.objects.count() == 1


def test_a_long_atomic_task_commits_under_serializable_isolation(site):
    database = site.settings["DATABASES"]["default"] | {"OPTIONS": {"isolation_level": 4}}
    site.worker(DATABASES={"default": database})
    assert outcomes(ended(tasks.atomic.delay("a", f"write+sleep:{LEASE}"))) == ["succeeded"]


@pytest.mark.databases("mariadb")
def test_a_job_that_kills_its_process_gives_up_and_others_finish(site, results):
    site.worker()
    poison = tasks.work.delay("poison", "die")
    others = [tasks.work.delay(f"n{n}") for n in range(20)]
    found = ended(poison, "gave_up")
    assert (found.reason, outcomes(found), runs("poison")) == ("crashed", ["crashed"] * 3, 3)
    assert [(hook["reason"], hook["attempts"]) for hook in notes("hook")] == [("crashed", 3)]
    assert [note["error"] for note in notes("on_failure")] == ["WorkerLostError"]
    assert poison.state == "FAILURE"
    assert all(ended(other).attempts == 1 for other in others)


DYING_SWEEPER = """
import os, random, signal
from django.db.backends.utils import CursorWrapper
from celery_reliable.maintenance.sweeper import Sweeper
execute, left = CursorWrapper._execute, [{writes}]
def counted(self, sql, *rest):
    result = execute(self, sql, *rest)
    if "celery_reliable_job" in sql[:40] or "celery_reliable_attempt" in sql[:40]:
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    return result
CursorWrapper._execute = counted
Sweeper(app, "dying").run()
"""


@pytest.mark.databases
def test_sweepers_killed_at_any_point_charge_one_attempt_per_crash(site):
    count = 30
    first = site.worker("-P", "threads", concurrency=count)
    for n in range(count):
        tasks.work.delay(f"n{n}", "wait:never ok")
    wait_for(lambda: len(notes("start")) == count)
    first.kill()
    sweepers = [site.script(DYING_SWEEPER.format(writes=writes)) for writes in range(1, 6)]
    wait_for(lambda: not any(sweeper.alive for sweeper in sweepers), 60)
    assert {sweeper.popen.returncode for sweeper in sweepers} == {-signal.SIGKILL}
    site.worker(), site.worker()
    all_ended()
    assert set(Job.objects.values_list("state", "attempts", "crashes")) == {("succeeded", 2, 1)}
    assert Attempt.objects.count() == count
