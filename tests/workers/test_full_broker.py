"""Brokers that are out of memory, and one that two ledgers share."""

import time

import psutil
import pytest
import redis
from django.core.management import call_command

from celery_reliable.broker.publisher import publisher
from celery_reliable.maintenance.full_broker import make_room
from celery_reliable.models import Job, Phase
from tests.harness.servers import Redis
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.site import all_ended, ended, job, runs, started, use_database

LOAD = "x" * 4000


@pytest.fixture
def own_redis(db):
    db.use_broker(server := Redis())
    yield server.client()
    server.close()


def used(client):
    return client.info("memory")["used_memory"]


@pytest.mark.parametrize("tells", [True, False], ids=["with INFO", "without"])
def test_a_backlog_that_outgrows_redis_drains_from_the_ledger(db, own_redis, tells):
    if not tells:
        own_redis.execute_command("ACL SETUSER blind on >secret ~* &* +@all -info")
        db.configure(CELERY_BROKER_URL=db.broker.url.replace("//", "//blind:secret@"))
    db.configure(CELERY_RELIABLE_LEASE=4)
    tasks.plain.apply_async(("plain",), queue="idle")
    tasks.echo.delay_many([(LOAD,)] * 800, queue="idle")
    tasks.plain.apply_async(("plain",), queue="idle")
    own_redis.config_set("maxmemory", limit := used(own_redis) * 3 // 4)
    with pytest.raises(redis.ResponseError):
        own_redis.set("room", 1)
    tasks.echo.delay(LOAD)
    worker = db.worker()
    ended(tasks.work.apply_async(("another queue",), countdown=0.1))
    wait_for(lambda: used(own_redis) < 0.9 * limit)
    db.app.control.add_consumer("idle")
    all_ended()
    assert (runs("plain"), worker.alive) == (2, True)
    assert set(Job.objects.values_list("state", "attempts")) == {("succeeded", 1)}


def test_callers_and_sweepers_leave_room(db, own_redis):
    own_redis.config_set("maxmemory", limit := used(own_redis) + 3 * 2**20)
    tasks.echo.delay_many([(LOAD,)] * 800)
    assert used(own_redis) < 0.9 * limit
    own_redis.flushall()
    Job.objects.update(phase=Phase.WAITING)
    db.worker("-Q", "other")
    wait_for(lambda: db.depth() > 100)
    ended(tasks.echo.apply_async(queue="other", countdown=1))
    assert used(own_redis) < 0.9 * limit
    assert own_redis.info("errorstats").get("errorstat_OOM") is None


def test_plain_tasks_do_not_keep_jobs_off_a_redis_that_is_nearly_full(db, own_redis):
    for n in range(100):
        tasks.plain.delay(f"n{n}")
    own_redis.config_set("maxmemory", used(own_redis) * 8 // 7)
    results = [tasks.echo.delay(LOAD) for _ in range(20)]
    assert [job(each).phase for each in (results[0], results[-1])] == [Phase.SENT, Phase.WAITING]


def test_what_is_let_into_a_redis_that_others_fill_is_not_taken_back(db, own_redis):
    own_redis.setrange("cache", 30_000_000, "x")
    own_redis.config_set("maxmemory", int(used(own_redis) / 0.96))
    tasks.echo.delay_many([()] * 300)
    depth = db.depth()
    assert (len(list(make_room(db.app))) > 0, depth > 100) == (True, True)
    assert db.depth() == depth


@pytest.mark.brokers("rabbitmq")
def test_a_memory_alarm_costs_a_bounded_number_of_connections(site):
    def connections():
        sockets = (each for pid in site.broker.process.family() for each in open_in(pid))
        return sum(each.laddr.port == site.broker.port and bool(each.raddr) for each in sockets)

    def open_in(pid):
        return psutil.Process(pid).net_connections()

    before = connections()
    with site.broker.full():
        first = tasks.work.delay("a")
        for _ in range(50):  # the length of the alarm
            assert not publisher(site.app).usable
            time.sleep(0.1)
        assert connections() - before <= 2
    wait_for(lambda: publisher(site.app).usable)
    site.worker()
    ended(first)


def test_a_message_from_another_ledger_is_logged_and_not_lost(site, tmp_path):
    production = site.settings["DATABASES"]["default"]
    staging = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "staging")}
    use_database(staging), call_command("migrate", verbosity=0), use_database(production)
    wrong = site.worker(DATABASES={"default": staging})
    result = tasks.work.delay("a")
    wait_for(lambda: "such as staging and production, share a broker" in wrong.output)
    assert f"{result.id!r} is dropped, because it comes from the ledger d" in wrong.output
    wrong.kill()
    right = site.worker()
    started("a"), ended(result)
    assert "is dropped" not in right.output
