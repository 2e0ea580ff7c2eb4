"""A worker whose database is full, stalled, locked or out of its reach."""

import re
import time
from contextlib import suppress

import pytest
from django.db import OperationalError, connection

from celery_reliable.db import connections
from celery_reliable.db.clock import Now, database_now
from celery_reliable.db.retries import retry_while_down
from celery_reliable.db.statements import execute
from celery_reliable.ledger import claims, recovery
from celery_reliable.ledger.claims import ClaimRequest
from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import (
    LEASE,
    elsewhere,
    ended,
    foreign,
    job,
    locked_elsewhere,
    outcomes,
    runs,
    started,
    use_database,
)

SET_UP = "import django; django.setup()\n"


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


def leases_pass(count):
    """On a queue that has a free slot."""
    ended(tasks.echo.apply_async(countdown=count * LEASE))


def worker_with_connections(site, limit):
    role, rights = site.queue.replace("-", "_"), "pg_read_all_data, pg_write_all_data"
    sql(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT {limit} IN ROLE {rights}")
    database = site.settings["DATABASES"]["default"] | {"USER": role}
    return site.worker(DATABASES={"default": database}), role


def test_an_atomic_task_says_why_it_waits_for_a_connection(site):
    worker, role = worker_with_connections(site, 10)
    ended(tasks.work.delay("first"))
    sql(f"ALTER ROLE {role} CONNECTION LIMIT 0")
    result = tasks.atomic.delay("a", "write")
    wait_for(lambda: re.search("PoolWorker.*Waiting for the database.*too many", worker.output))
    sql(f"ALTER ROLE {role} CONNECTION LIMIT 10")
    assert (outcomes(ended(result)), Entry.objects.count()) == (["succeeded"], 1)


def test_a_job_outlasts_its_lease_when_the_server_has_no_connection_left(site):
    _, role = worker_with_connections(site, 2)
    result = tasks.work.delay("a", "wait")
    started("a")
    site.worker("-Q", "other", concurrency=1)  # for its sweeper
    sql(f"ALTER ROLE {role} CONNECTION LIMIT 0")
    renewing = f"SELECT pid FROM pg_stat_activity WHERE usename = '{role}' ORDER BY backend_start"
    sql(f"SELECT pg_terminate_backend(({renewing} LIMIT 1))")
    assert outcomes(ended(tasks.work.delay("b", "fail ok"))) == ["failed", "succeeded"]
    leases_pass(2)
    site.open_gate("a")
    assert (outcomes(ended(result)), runs("a")) == (["succeeded"], 1)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_link_that_stalls_is_replaced_in_time(site):
    site.configure(CELERY_RELIABLE_LEASE=3)
    worker = site.worker_behind_link()
    result = tasks.ordered.delay("a", "wait", key=1)
    started("a")
    site.worker("-Q", "other", concurrency=1)
    worker.link.stall()
    leases_pass(2)
    site.open_gate("a")
    assert (outcomes(ended(result)), runs("a")) == (["succeeded"], 1)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_waiting_for_the_ledger_is_not_the_bodys_time(site, results, pool):
    site.configure(CELERY_RELIABLE_LEASE=15)
    worker = site.worker("-P", pool, "--soft-time-limit", 0.9, concurrency=3)
    claiming = tasks.limited.apply_async(("claiming",), queue=f"{site.queue}-later")
    finishing = [task.delay(task.name, "wait:go") for task in (tasks.limited, tasks.limited_atomic)]
    wait_for(lambda: len(notes("start")) == 2, interval=0.005)
    with elsewhere(lambda: sql("LOCK celery_reliable_job")):
        site.open_gate("go")
        site.app.control.add_consumer(f"{site.queue}-later")
        time.sleep(2.5)  # the length of the outage
    for result in (*finishing, claiming):
        assert outcomes(ended(result)) == ["succeeded"], worker.output


def test_the_workers_own_time_limit_holds_while_the_broker_is_down(site):
    site.worker("--time-limit", 1)
    result = tasks.patient.delay("a", "wait")
    started("a")
    with site.broker.down():
        wait_for(lambda: job(result).state == "pending")
    assert job(result).error.startswith("TimeLimitExceeded")


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_that_is_cut_off_stops_an_ordered_body_before_its_key_passes_on(site, pool):
    cut_off = site.worker_behind_link("-P", pool)
    first = tasks.ordered.delay("first", "wait:never ok", key=1)
    other = tasks.work.delay("other", "wait:never ok")
    following = tasks.ordered.delay("following", key=1)
    started("first"), started("other")
    site.worker()
    with cut_off.link.cut():
        ended(following), ended(other)
        assert notes("end", "first")[0]["at"] < started("first", 2)["at"]
        assert (job(first).attempts, job(first).crashes) == (1, 0)
        assert "its lease could not be renewed" in cut_off.output
        assert len(notes("end", "other")) == 1  # the first run goes on
    wait_for(lambda: len(notes("end", "other")) == 2)
    wait_for(lambda: outcomes(first) == ["handed_back", "succeeded"])
    assert outcomes(other) == ["crashed", "succeeded"]


def test_an_ordered_job_on_its_last_attempt_is_not_charged_for_an_outage(site):
    worker = site.worker_behind_link()
    result = tasks.ordered_once.delay("a", "wait ok", key=1)
    started("a")
    with worker.link.cut():
        wait_for(lambda: notes("end", "a"))
    assert outcomes(ended(result)) == ["handed_back", "succeeded"]


def test_a_claim_that_took_long_has_a_whole_lease(site):
    site.configure(CELERY_RELIABLE_LEASE=5)
    result = tasks.ordered_once.delay("a", "sleep:0.5", key=1)
    with locked_elsewhere(result):
        worker = site.worker(concurrency=1)
        wait_for(lambda: f"{result.id}] received" in worker.output)
        time.sleep(4.3)  # the length of the outage
    assert (outcomes(ended(result)), runs("a")) == (["succeeded"], 1)


def test_a_claim_whose_answer_was_lost_has_a_whole_lease(db):
    result = tasks.work.delay("a")
    request = ClaimRequest(result.id, job(result).revision, "token", "w", 10)
    claims.claim([request])
    Job.objects.update(started_at=Now(-11), wake_at=Now(-1))
    assert claims.claim([request])[0].attempts == 1
    assert (recovery.expired().count(), job(result).lease) == (0, 10)


def test_a_pool_that_cannot_stop_a_body_says_so(site):
    worker = site.worker_behind_link("-P", "threads")
    result = tasks.ordered.delay("a", "wait", key=1)
    started("a")
    with worker.link.cut():
        wait_for(lambda: f"cannot stop the body of job {result.id!r}" in worker.output)
    site.open_gate("a")
    assert outcomes(ended(result)) == ["succeeded"]


@pytest.mark.databases("postgresql", "mariadb")
def test_recovery_ends_a_frozen_atomic_tasks_transaction_and_no_other(site):
    rows = [Entry.objects.create(name=name) for name in ("shared", "bystander's")]
    frozen = site.worker()
    result = tasks.atomic.delay("a", "lock:shared+write+wait lock:shared+write")
    wait_for(lambda: notes("locked"))
    site.freeze(frozen)
    with elsewhere(lambda: Entry.objects.filter(pk=rows[1].pk).delete()):
        site.worker()
        assert outcomes(ended(result)) == ["crashed", "succeeded"]
    site.open_gate("a")
    frozen.resume()
    wait_for(lambda: "this attempt is void" in frozen.output)
    assert sorted(Entry.objects.values_list("name", flat=True)) == ["a", "shared"]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_key_that_an_open_transaction_holds_stops_only_its_own_message(site):
    site.worker(concurrency=1, CELERY_WORKER_PREFETCH_MULTIPLIER=1)
    held = []
    with elsewhere(lambda: held.append(tasks.keyed.delay("first", key=1))):
        send = "app.send_task('shop.keyed', ({0!r},), {{'key': {1}}}, task_id={0!r})"
        foreign(site, f"{send.format('same', 1)}; {send.format('other', 2)}")
        ended("other")
        assert site.app.control.ping(timeout=10, limit=1)
    ended(held[0])
    assert (ended("same").reason, runs("same")) == ("duplicate", 0)


@pytest.mark.databases("postgresql", "mariadb")
def test_a_locked_job_holds_up_no_other_and_shows_nothing_until_it_is_recorded(site, results):
    site.worker(concurrency=3)
    stored, unwatched = tasks.work.delay("a", "wait:go"), tasks.quiet.delay("b", "wait:go")
    started("a"), started("b")
    with locked_elsewhere(stored), locked_elsewhere(unwatched):
        site.open_gate("go")
        wait_for(lambda: len(notes("end")) == 2)
        for _ in range(3):
            ended(tasks.echo.delay())
        assert stored.state == "PENDING"
    assert stored.get(timeout=30) == "a"
    assert outcomes(ended(unwatched)) == ["succeeded"]


@pytest.mark.parametrize("how", ["signal", "command"])
def test_a_warm_shutdown_waits_until_a_finish_is_recorded(site, how):
    impatient = "from celery_reliable.worker import runtime; runtime._SHUTDOWN_PATIENCE = 0.1"
    worker = site.worker(prelude=SET_UP + impatient)
    result = tasks.work.delay("a", "wait")
    started("a")
    with locked_elsewhere(result):
        site.open_gate("a")
        wait_for(lambda: notes("end"))
        worker.popen.terminate() if how == "signal" else site.app.control.shutdown()
        wait_for(lambda: len(worker.family()) <= 1)
        time.sleep(2 * LEASE)  # the length of the outage
    assert worker.popen.wait(30) == 0
    assert Job.objects.get().state == "succeeded"


def test_a_warm_shutdown_does_not_wait_for_a_claim_that_got_no_answer(site):
    worker = site.worker_behind_link()
    site.links.pop().close()
    tasks.work.delay("a")
    wait_for(lambda: "could not be claimed" in worker.output)
    assert (worker.stop(timeout=40), runs("a")) == (0, 0)


def test_a_time_limit_covers_the_handlers_after_the_body(site):
    hanging = """
import time
from celery import signals
signals.task_postrun.connect(lambda args, **_: time.sleep(60 * (args == ["a"])), weak=False)
"""
    site.worker(concurrency=1, prelude=hanging)
    results = [tasks.limited.delay(name) for name in "ab"]
    assert [outcomes(ended(result)) for result in results] == [["succeeded"]] * 2


def test_work_that_is_slower_than_the_deadline_gets_more_time(db, monkeypatch):
    monkeypatch.setattr(connections, "usual_deadline", lambda: 0.2)
    monkeypatch.setattr(connections, "_pool", connections._Pool())

    def slow():
        return execute("SELECT 7 FROM pg_sleep(0.7)").fetchall()

    def with_quick_work_between():
        with suppress(OperationalError):
            return retry_while_down(slow, patience=0)
        return retry_while_down(database_now) and None

    try:
        assert wait_for(with_quick_work_between, 20) == [(7,)]
        assert connections._scope.misses >= 2
    finally:
        connections._scope.misses = 0
        connections.close_private()


def test_behind_a_pooler_a_claim_does_not_outlive_its_wait_for_a_lock(db, servers):
    result, direct = tasks.work.delay("a"), db.settings["DATABASES"]["default"]
    request = ClaimRequest(result.id, job(result).revision, "token", "w", 10)
    with locked_elsewhere(result):
        use_database(direct | {"PORT": servers("pgbouncer").port})
        with pytest.raises(OperationalError, match="lock timeout"), connections.private():
            claims.claim_if_open([request])
        use_database(direct)
    assert job(result).state == "pending"


def test_a_revoke_of_a_locked_job_holds_up_no_other(site):
    locked, other = (tasks.echo.apply_async(countdown=3600) for _ in range(2))
    site.worker(concurrency=1)
    with locked_elsewhere(locked):
        foreign(site, f"app.control.revoke({locked.id!r}); app.control.revoke({other.id!r})")
        ended(other, "cancelled")
    ended(locked, "cancelled")
