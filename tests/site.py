"""A deployment of tests/project for one test: a database, a broker, and its processes."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import django.db
from celery import Celery
from django.conf import settings
from django.test import override_settings

from celery_reliable.db import connections as ledger_connections
from celery_reliable.db.transactions import transaction
from celery_reliable.models import Job, Phase

from .harness.forking import Forked
from .harness.links import Link
from .harness.processes import Process
from .harness.waiting import wait_for
from .project.shop import journal

ROOT = Path(__file__).parent.parent
LEASE = 2
#: A prelude. In a cold shutdown, Celery 5.5 waits for a body whose start it has not heard of yet.
NOTING_ACCEPTS = """
from celery.worker.request import Request
from tests.project.shop.journal import note
def on_accepted(self, *args, accept=Request.on_accepted):
    accept(self, *args)
    note("accepted", self.id)
Request.on_accepted = on_accepted
"""
_numbers = itertools.count()


def use_database(config):
    """Point this process's default connection, and the ledger's own, at another database."""
    handler = django.db.connections
    handler.close_all()
    ledger_connections.close_private()
    ledger_connections._pool.idle.clear()
    handler.settings["default"] = handler.configure_settings({"default": dict(config)})["default"]
    handler["default"] = handler.create_connection("default")


class Site:
    def __init__(self, folder, database, config):
        self.folder, self.database, self.broker = folder, database, None
        self.queue = f"q{os.getpid()}-{next(_numbers)}"
        self.settings = {"DATABASES": {"default": config}, "CELERY_TASK_DEFAULT_QUEUE": self.queue}
        self.processes, self.links = [], []
        self.began = datetime.now(UTC)
        self.overrides = None
        os.environ["SITE"] = str(folder)
        self.configure()

    def configure(self, **overrides):
        """Change settings here, and for the processes that start from now on."""
        self.settings |= overrides
        if self.overrides:
            self.overrides.disable()
        local = {name: value for name, value in self.settings.items() if name != "DATABASES"}
        self.overrides = override_settings(**local)
        self.overrides.enable()
        self.app = Celery("project", fixups=[])
        self.app.config_from_object(settings, namespace="CELERY")
        self.app.set_default()

    def use_broker(self, broker):
        self.broker = broker
        self.configure(CELERY_BROKER_URL=broker.url)

    def environment(self, prelude="", **overrides):
        name = f"settings{next(_numbers)}.json"
        (self.folder / name).write_text(json.dumps(self.settings | overrides))
        own = {"SITE_SETTINGS": name, "SITE_PRELUDE": prelude, "PYTHONPATH": str(ROOT)}
        project = {"DJANGO_SETTINGS_MODULE": "tests.project.settings", "C_FORCE_ROOT": "1"}
        return os.environ | own | project

    def spawn(self, *arguments, **options):
        log = self.folder / f"process{len(self.processes)}.log"
        command = [sys.executable, *arguments]
        # gevent must patch before anything is imported.
        may_fork = arguments[:2] == ("-m", "celery") and "gevent" not in str(arguments)
        start, environment = Forked if may_fork else subprocess.Popen, self.environment(**options)
        self.processes.append(Process(command, log, start, env=environment, cwd=self.folder))
        return self.processes[-1]

    def celery(self, *arguments, ready, wait=True, **options):
        process = self.spawn(
            "-m", "celery", "-A", "tests.project.celery", *arguments, "-l", "info", **options
        )
        process.ready = lambda: wait_for(lambda: ready in process.output or not process.alive, 60)
        if wait:
            process.ready()
            assert process.alive, process.output
        return process

    def worker(self, *arguments, concurrency=2, **options):
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        name = ["-n", f"w{len(self.processes)}@test", "-c", concurrency]
        return self.celery("worker", *name, *quiet, *arguments, ready=" ready.", **options)

    def worker_behind_link(self, *arguments, **options):
        """Its `link` to the database can be stalled or cut."""
        self.links.append(link := Link(self.database.port))
        database = self.settings["DATABASES"]["default"] | {"PORT": link.port}
        worker = self.worker(*arguments, DATABASES={"default": database}, **options)
        worker.link = link
        return worker

    def supervise(self, until, *arguments, **options):
        """Keep one worker up until this is true. Returns how many have died."""
        deaths, worker = 0, self.worker(*arguments, wait=False, **options)

        def restart_or_done():
            nonlocal deaths, worker
            if not worker.alive:
                deaths, worker = deaths + 1, self.worker(*arguments, wait=False, **options)
            return until()

        wait_for(restart_or_done, 120)
        return deaths

    def beat(self, *arguments, **options):
        return self.celery("beat", *arguments, ready="beat: Starting", **options)

    def script(self, code, **options):
        """Run `code` in a process of its own, with the tasks imported."""
        setup = "import django; from tests.project.celery import app; django.setup()\n"
        imports = "from django.db import transaction; from tests.project.shop.tasks import *\n"
        return self.spawn("-c", setup + imports + code, **options)

    def manage(self, *arguments, **options):
        command = [sys.executable, "-m", "django", *arguments]
        return subprocess.run(
            command, env=self.environment(**options), capture_output=True, text=True
        )

    open_gate = staticmethod(journal.open_gate)

    def freeze(self, process):
        """Freeze it outside a write, which on SQLite would be an outage for everyone."""
        with transaction():
            process.freeze()

    def reconnect(self):
        django.db.connection.close()

    def sessions(self):
        """This test's other PostgreSQL sessions. PgBouncer, for one, keeps earlier tests' open."""
        with django.db.connection.cursor() as cursor:
            cursor.execute(
                "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
                "AND backend_type = 'client backend' AND pid <> pg_backend_pid() "
                "AND backend_start > %s",
                [self.began],
            )
            return cursor.fetchone()[0]

    def depth(self):
        return self.broker.depth(self.queue)

    def stacks(self):
        """The innermost calls of each thread of each worker and pool process."""
        (path := self.folder / "stacks").touch()
        for pid in (pid for process in self.processes for pid in process.family()):
            with path.open("a") as file, suppress(ProcessLookupError):
                print("\nProcess", pid, file=file, flush=True)
                os.kill(pid, signal.SIGURG)
            time.sleep(0.1)  # a frozen one never answers
        short = re.sub(r'\n  File ".*?([^/]*)", line (\d+) in ', r" < \1:\2 ", path.read_text())
        return "\n".join(line.rpartition("):")[2][:300] for line in short.splitlines() if line)

    def close(self):
        for process in self.processes:
            process.kill()
        for link in self.links:
            link.close()
        self.overrides.disable()


def job(result):
    return Job.objects.get(pk=getattr(result, "id", result))


def ended(result, state="succeeded", timeout=30):
    """Wait until a job has nothing left to do, and check how it ended."""
    rows = Job.objects.filter(pk=getattr(result, "id", result))

    def settled():
        # By id alone: with stale statistics, a filter on the phase would read the whole history.
        over = any(phase >= Phase.SUCCEEDED for phase in rows.values_list("phase", flat=True))
        return over and not rows.unsettled().exists() and rows.get()

    found = wait_for(settled, timeout, f"job {result} to end")
    assert found.state == state, (found.state, found.reason, found.error)
    return found


def all_ended(timeout=60):
    wait_for(lambda: not Job.objects.unsettled().exists(), timeout, "all jobs to end", 0.1)


def started(name, count=1, timeout=30):
    def enough():
        found = journal.notes("start", name)
        return len(found) >= count and found

    return wait_for(enough, timeout, f"run {count} of {name}")[count - 1]


def runs(name):
    return len(journal.notes("start", name))


def outcomes(result):
    return [attempt.outcome for attempt in job(result).history]


def get(result):
    return result.get(timeout=60, interval=0.05)


def foreign(site, code):
    """Run `code` with an `app` in a service that has neither Django nor this package."""
    settings = {"broker_url": site.broker.url, "task_default_queue": site.queue}
    setup = "import os; del os.environ['DJANGO_SETTINGS_MODULE']\nimport celery\n"
    process = site.spawn("-c", f"{setup}app = celery.Celery(changes={settings})\n{code}")
    assert process.popen.wait(30) == 0, process.output


def fail_once(monkeypatch, owner, name, error):
    original = getattr(owner, name)

    def failing(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        raise error

    monkeypatch.setattr(owner, name, failing)


@contextmanager
def elsewhere(action):
    """Do this in another thread's transaction, which commits when the block is left."""
    done, leave = threading.Event(), threading.Event()

    def hold():
        with django.db.transaction.atomic():
            action()
            done.set()
            leave.wait(60)
        django.db.connection.close()

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        assert done.wait(30)
        yield
    finally:
        leave.set()
        thread.join()


def locked_elsewhere(result):
    return elsewhere(lambda: Job.objects.select_for_update().get(id=result.id))
