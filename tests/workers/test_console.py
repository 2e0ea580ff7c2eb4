"""What real workers and beats tell the console, and stopping their bodies from it."""

import signal
from contextlib import suppress
from importlib.metadata import version

import psutil
import pytest

from celery_reliable import operations
from celery_reliable.models import Summary
from tests.harness.waiting import wait_for
from tests.operating.commands import run
from tests.operating.rows import add_jobs, ago, ended_as
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import ended, outcomes, runs, started

SUMMING_OFTEN = """
import django; django.setup()
from celery_reliable.ledger import figures; figures.EVERY = 1
"""


def rows(command, key):
    return {row[key]: row for row in run(command, "--json")[command]}


def seen(name, condition):
    def read():
        row = rows("workers", "name").get(name)
        return row and condition(row) and row

    return wait_for(read, what=f"a report of {name}", interval=0.2)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_stop_ends_a_hung_body_and_frees_its_key_and_its_slot(site, results, pool):
    worker = site.worker("-P", pool, concurrency=1)
    hung, behind = tasks.ordered.delay("hung", "wait ok", key=1), tasks.ordered.delay("b", key=1)
    pid = started("hung")["pid"]
    assert "1 job stopped" in run("jobs", "stop", hung.id)
    assert ended(hung, "cancelled").reason == "stopped"
    ended(behind)
    wait_for(lambda: hung.state == "REVOKED")
    if pool == "prefork":
        wait_for(lambda: not psutil.pid_exists(pid))
    else:
        assert [note["name"] for note in notes("end")] == ["hung", "b"]
    assert runs("hung") == 1 and worker.alive and "crashed" not in outcomes(hung)
    operations.retry(hung.id)
    ended(hung)


def test_stop_ends_the_programs_that_a_body_has_started(site):
    site.worker()
    result = tasks.work.delay("a", "program")
    (program,) = wait_for(lambda: psutil.Process(started("a")["pid"]).children())
    wait_for(program.children)
    programs = [program, *program.children()]
    operations.stop(result.id)
    ended(result, "cancelled")
    wait_for(lambda: not any(map(is_running, programs)), 10)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_stop_is_repeated_for_a_greenlet_that_ignores_it(site):
    site.worker("-P", "gevent")
    result = tasks.work.delay("a", "wait_deafly+wait")
    started("a"), operations.stop(result.id)
    ended(result, "cancelled", timeout=15)


def test_stop_rolls_an_atomic_body_back_also_after_a_cancel(site):
    site.worker()
    result = tasks.atomic.delay("a", "write+lock:a+wait")
    wait_for(lambda: notes("locked"))
    operations.cancel(result.id), operations.stop(result.id)
    assert ended(result, "cancelled").reason == "stopped"
    assert not tasks.Entry.objects.exists()


def test_stop_is_refused_on_a_pool_that_cannot_do_it(site):
    site.worker("-P", "threads")
    result = tasks.work.delay("a", "wait")
    started("a"), seen("w0@test", bool)
    with pytest.raises(operations.Refused, match="thread pool cannot interrupt"):
        operations.stop(result.id)
    site.open_gate("a")
    ended(result)


def test_workers_and_beats_say_what_they_do_and_how_they_went(site):
    add_jobs("earlier", **ended_as("succeeded", ago(minutes=5)))
    busy, idle = site.worker(concurrency=3), site.worker("-Q", "mail,sms", concurrency=1)
    site.beat(prelude=SUMMING_OFTEN)
    job, plain = tasks.work.delay("job", "wait"), tasks.plain.delay("plain", "wait")
    tasks.work.apply_async(("stranded",), queue="reports")
    site.app.control.cancel_consumer("sms", destination=["w1@test"])

    row = seen("w0@test", lambda row: row["slots_in_use"] == 2)
    assert {(it["id"], it["task"], it["is_job"]) for it in row["running"]} == {
        (job.id, "shop.work", True),
        (plain.id, "shop.plain", False),
    }
    expected = ("alive", version("celery-reliable"), "prefork", 3, [site.queue])
    assert tuple(row[it] for it in ("status", "version", "pool", "slots", "queues")) == expected
    seen("w1@test", lambda row: row["queues"] == ["mail"])
    roles = [row["role"] for row in run("workers", "--json")["workers"]]
    assert roles == ["worker", "worker", "beat"]
    queues = rows("queues", "queue")
    assert (queues["reports"]["waiting"], queues["reports"]["workers"]) == (1, [])
    assert (queues[site.queue]["running"], queues[site.queue]["workers"]) == (1, ["w0@test"])

    idle.kill(), busy.popen.send_signal(signal.SIGTERM)
    assert seen("w0@test", lambda row: row["status"] == "stopping")["queues"] == []
    site.open_gate("job"), site.open_gate("plain")
    seen("w0@test", lambda row: row["status"] == "stopped")
    seen("w1@test", lambda row: row["status"] == "silent")
    wait_for(Summary.objects.filter(kind="task", name="shop.echo").exists)
