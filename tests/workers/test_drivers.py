"""What projects put in DATABASES, and what differs between drivers."""

import threading

import pytest
from django.db import OperationalError, connection, transaction

from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import all_ended, ended, runs, started

SETTINGS = """
from django.conf import settings
from tests.project.shop.journal import is_open, note
database = settings.DATABASES["default"]
"""
# MariaDB has MySQL's wait_timeout too, so it can stand in for the server.
AS_MYSQL = """
from django.db.backends.mysql.base import DatabaseWrapper
DatabaseWrapper.mysql_is_mariadb = False
"""
WITH_HOOKS = """
import time
from django.db import connection, transaction
from celery_reliable import AtomicTask, reliable_task

def timeouts(when):
    with connection.cursor() as cursor:
        cursor.execute("SELECT @@wait_timeout, @@idle_transaction_timeout")
        note("timeouts", when, values=cursor.fetchone())

@reliable_task(name="hooked", base=AtomicTask)
def hooked(pause):
    timeouts("body")
    transaction.on_commit(lambda: time.sleep(pause))
    transaction.on_commit(lambda: timeouts("hook"))
"""


def database(site, **changes):
    return {"DATABASES": {"default": site.settings["DATABASES"]["default"] | changes}}


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("server", ["mysql", "mariadb"])
def test_the_idle_limit_ends_with_the_transaction(site, server):
    own = {"init_command": "SET wait_timeout = 600, idle_transaction_timeout = 700"}
    counting = (
        "from django.db.backends.signals import connection_created as created\n"
        "created.connect(lambda connection, **_: note('connect', connection.alias), weak=False)"
    )
    prelude = SETTINGS + AS_MYSQL * (server == "mysql") + WITH_HOOKS + counting
    site.configure(CELERY_RELIABLE_LEASE=60)
    worker = site.worker(concurrency=1, prelude=prelude, **database(site, OPTIONS=own))
    ended(tasks.work.delay("a", "fail ok"))  # a failure is recorded in a transaction of our own
    site.app.send_task("hooked", [5.5 if server == "mysql" else 0])
    wait_for(lambda: notes("timeouts", "hook") or "but this followed" in worker.output)
    assert [note["values"] for note in notes("timeouts")] == [[600, 700]] * 2
    ended(tasks.echo.delay())
    assert len([note for note in notes("connect") if note["name"] != "default"]) <= 5


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_the_ledger_reads_committed_whatever_the_servers_default(site, driver):
    query("CREATE TABLE levels (level text)")
    query(
        "CREATE FUNCTION note_level() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "INSERT INTO levels VALUES (current_setting('transaction_isolation')); RETURN NULL; END $$;"
        "CREATE TRIGGER note_level AFTER UPDATE ON celery_reliable_job "
        "FOR EACH ROW EXECUTE FUNCTION note_level()"
    )
    strict = {"options": "-c default_transaction_isolation=serializable"}
    prelude = "import sys; sys.modules['psycopg'] = None" * (driver == "psycopg2")
    try:
        site.worker(concurrency=1, prelude=prelude, **database(site, OPTIONS=strict))
        ended(tasks.work.delay("a", "fail ok"))
        assert query("SELECT DISTINCT level FROM levels") == [("read committed",)]
    finally:
        query("DROP FUNCTION note_level CASCADE; DROP TABLE levels")


@pytest.mark.parametrize("threshold", [0, 1])
def test_a_project_that_prepares_its_statements(site, threshold):
    options = {"prepare_threshold": threshold, "server_side_binding": True}
    overrides = database(site, OPTIONS=options)
    worker = site.worker(concurrency=1, **overrides)
    calls = "for n in range(8): atomic.delay(f'n{n}', 'write+fail write')\n"
    calls += "ordered.delay_many([('a', 'ok', 1), ('b', 'ok', 1)]); keyed.delay('c', 'fail', 1)"
    producer = site.script(calls, **overrides)
    assert producer.popen.wait(30) == 0, producer.output
    all_ended(20)
    assert (Entry.objects.count(), len(notes("start")), len(notes("hook"))) == (8, 21, 1)
    assert "psycopg" not in worker.output and "Error(" not in worker.output.replace(
        "ValueError(", ""
    )


def test_a_session_that_the_server_ends_costs_no_attempt(site):
    site.worker(concurrency=1)
    result = tasks.work.delay("a", "wait")
    started("a")
    query(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    site.open_gate("a")
    assert (ended(result).attempts, runs("a")) == (1, 1)


@pytest.mark.databases("mariadb")
def test_an_option_that_cannot_be_copied(site):
    # The tests' server has no certificate, so the driver is told to leave the context unused.
    context = "import ssl\ndatabase['OPTIONS'] = {'ssl': ssl.create_default_context(), "
    site.worker(concurrency=1, prelude=SETTINGS + context + "'ssl_disabled': True}")
    assert ended(tasks.work.delay("a", "sleep:2.5"), timeout=15).attempts == 1  # past a lease


def test_connections_that_cannot_be_made_for_a_while_stop_nothing(site):
    failing = """
from django.db.backends.postgresql.base import DatabaseWrapper
build = DatabaseWrapper.__init__
def build_or_fail(self, config, alias):
    if alias != "default" and not is_open("fixed"):
        note("refused", alias)
        raise RuntimeError("no credentials yet")
    build(self, config, alias)
DatabaseWrapper.__init__ = build_or_fail
"""
    site.worker("-P", "threads", prelude=SETTINGS + failing)
    wait_for(lambda: len(notes("refused")) > 8, 15)  # more than there are connections to lose
    site.open_gate("fixed")
    assert ended(tasks.work.delay("a", "sleep:3"), timeout=15).attempts == 1  # past a lease


@pytest.mark.databases("mariadb")
def test_a_rotated_password_is_used_for_the_next_connection(site):
    rotating = """
from celery.signals import task_received
task_received.connect(lambda **_: database.update(PASSWORD="second"), weak=False)
"""
    query("CREATE OR REPLACE USER rotated@'127.0.0.1' IDENTIFIED BY 'first'")
    query("GRANT ALL ON *.* TO rotated@'127.0.0.1'")
    login = database(site, USER="rotated", PASSWORD="first")
    site.worker(concurrency=1, prelude=SETTINGS + rotating, **login)
    wait_for(
        lambda: (
            len(query("SELECT 1 FROM information_schema.processlist WHERE user = 'rotated'")) >= 3
        )
    )
    ended(tasks.echo.delay())
    query("ALTER USER rotated@'127.0.0.1' IDENTIFIED BY 'second'")
    query("KILL USER rotated")
    ended(tasks.echo.delay(), timeout=15)


def test_django_tenants_backend(site):
    settings = database(site, ENGINE="django_tenants.postgresql_backend")
    settings["INSTALLED_APPS"] = ["django.contrib.contenttypes", "celery_reliable"]
    settings["INSTALLED_APPS"].append("tests.project.shop")
    site.worker(concurrency=1, **settings)
    producer = site.script("atomic.delay('a', 'write+fail write')", **settings)
    assert producer.popen.wait(30) == 0, producer.output
    all_ended()
    assert Entry.objects.count() == 1


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_key_taken_after_the_callers_snapshot_raises_in_the_caller(db, level):
    def take_key():
        tasks.keyed.delay("first", key=1)
        connection.close()

    with pytest.raises(OperationalError, match="could not serialize"), transaction.atomic():
        query(f"SET TRANSACTION ISOLATION LEVEL {level}")
        assert not Job.objects.exists()  # which takes the snapshot
        other = threading.Thread(target=take_key)
        other.start(), other.join()
        tasks.keyed.delay("second", key=1)
    with transaction.atomic():
        query(f"SET TRANSACTION ISOLATION LEVEL {level}")
        assert tasks.keyed.delay("second", key=1).duplicate
    assert Job.objects.count() == 1
