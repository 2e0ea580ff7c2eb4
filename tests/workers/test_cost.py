"""Statements and connections, counted at the driver's door and in the server."""

import time

import pytest
from celery import chord
from django.db import connection

from celery_reliable.models import Job, Process
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import all_ended, ended, outcomes

COUNTING = """
from django.db.backends.signals import connection_created
from django.db.backends.utils import CursorWrapper
from tests.project.shop.journal import note
connection_created.connect(lambda **_: note("connect", ""), weak=False)
execute = CursorWrapper._execute
def counted(self, sql, *rest):
    note("sql", " ".join(sql.split())[:60])
    return execute(self, sql, *rest)
CursorWrapper._execute = counted
from celery_reliable.db.libpq import Statements
prepared = Statements.execute
Statements.execute = lambda self, wrapper, sql, params: (
    note("sql", sql.strip()[:60]) or prepared(self, wrapper, sql, params))
"""


@pytest.mark.databases
def test_short_jobs_share_their_writes_and_only_the_main_process_connects(site):
    tasks.echo.delay_many([()] * 400)
    worker = site.worker(prelude=COUNTING, CELERY_RELIABLE_LEASE=15)
    all_ended()
    writes = [n for n in notes("sql") if n["name"].startswith("UPDATE celery_reliable_job")]
    assert 2 <= len(writes) < 400
    assert {note["pid"] for note in notes()} == {worker.pid}


def test_a_pool_process_can_collect_the_metrics(site):
    pushing = """
from celery import shared_task
from tests.project.shop.journal import note
@shared_task(name="push")
def push():
    from celery_reliable.metrics import LedgerCollector
    note("metrics", LedgerCollector().collect()[0].name)
"""
    site.worker(concurrency=1, prelude=pushing)
    site.app.send_task("push")
    assert wait_for(lambda: notes("metrics"))[0]["name"] == "celery_reliable_jobs"


def test_an_atomic_task_keeps_its_connection_for_conn_max_age(site):
    database = site.settings["DATABASES"]["default"] | {"CONN_MAX_AGE": 600}
    worker = site.worker(concurrency=1, prelude=COUNTING, DATABASES={"default": database})

    def connects():
        return len([note for note in notes("connect") if note["pid"] != worker.pid])

    for name in "abc":
        ended(tasks.atomic.delay(name, "write"))
    assert connects() == 1
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
    assert outcomes(ended(tasks.atomic.delay("d", "write"))) == ["succeeded"]


def test_an_idle_worker_makes_at_most_two_queries_a_second(site):
    # With this draw, anything timed at random within the purge's period would fall in the count.
    unlucky = "import random; random.random = lambda: 0.02"
    site.worker(prelude=COUNTING + unlucky, CELERY_RELIABLE_LEASE=15)
    tasks.work.apply_async(("far off",), countdown=3600)
    ended(tasks.echo.delay())
    wait_for(Process.objects.exists)  # the sweeper's first pass, which also purges
    since = time.time() + 1
    wait_for(lambda: notes("sql")[-1]["at"] > since + 10)
    assert len([note for note in notes("sql") if since < note["at"] <= since + 10]) <= 20


def test_a_worker_purges_as_it_starts_so_that_a_short_life_is_enough(site):
    Process.objects.create(id="old", kind=Process.SWEEPER, gone=True, seen_at="2020-01-01 00:00Z")
    site.worker(prelude="import random; random.random = lambda: 0.9")
    wait_for(lambda: not Process.objects.filter(id="old").exists(), 10)


@pytest.mark.parametrize(("pool", "slots"), [("prefork", 16), ("threads", 40), ("gevent", 40)])
def test_connections_are_bounded(site, results, pool, slots):
    site.worker("-P", pool, concurrency=slots)
    endings = ("ok", "fail ok", "give_up", "retry:0 ok")
    for n in range(slots):
        step = tasks.keyed.si(f"n{n}", f"wait:go+{endings[n % 4]}", key=n)
        chord([step], tasks.echo.s() | tasks.plain.si("plain") | tasks.echo.s())()
    wait_for(lambda: len(notes("start")) == slots)
    site.open_gate("go")
    counts = []
    wait_for(lambda: counts.append(site.sessions()) or not Job.objects.unsettled().exists(), 60)
    assert 3 <= max(counts) <= 5
