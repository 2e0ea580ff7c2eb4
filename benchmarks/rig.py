"""A fresh database, an empty broker, and one system's processes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.harness.processes import Process
from tests.harness.servers import KINDS
from tests.harness.waiting import wait_for

from .body import MARK_EVERY

OURS = "celery_reliable"
PEERS = {
    "Oban": "oban",
    "PgQueuer": "pgqueuer",
    "Procrastinate": "procrastinate",
    "DBOS": "dbos",
    "relier": "relier",
}
_servers = {}


def server(kind):
    if kind not in _servers:
        _servers[kind] = KINDS[kind]()
    return _servers[kind]


def close_servers():
    for running in _servers.values():
        running.close()


class Rig:
    def __init__(self, system, database="postgresql", broker="redis", slow=False, **config):
        """With `slow`, each commit takes 2 ms, as on a real disk. Commits still share a flush."""
        self.system, self.database, self.broker = system, server(database), server(broker)
        self.config = {"system": system, "slots": 4, "pool": "prefork", "processes": 1, **config}
        self.config["database"] = self.database.new_database()
        for setting in ("commit_delay = 2000", "commit_siblings = 0") if slow else ():
            self.sql(f"ALTER DATABASE {self.config['database']['NAME']} SET {setting}")
        self.processes = []

    def __enter__(self):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.marks_file = self.folder / "marks"
        self.marks_file.touch()
        self.config |= {"broker": self.broker.url, "marks": str(self.marks_file)}
        self.broker.flush("celery")
        if self.system == "relier":  # it refuses a Redis that does not persist
            self.broker.client().config_set("appendonly", "yes")
        if self.system not in PEERS:
            self.run("django", "migrate", "-v0")
        return self

    def __exit__(self, kind, error, traceback):
        for process in self.processes:
            if error:
                print(process.output[-3000:], file=sys.stderr)
            process.kill()
        if self.system == "relier":
            self.broker.client().config_set("appendonly", "no")
        if "postgresql" in self.config["database"]["ENGINE"]:
            with self.database.connect() as connection:
                connection.execute(f"DROP DATABASE {self.config['database']['NAME']} WITH (FORCE)")
        self.scratch.cleanup()

    @property
    def environment(self):
        own = {"BENCH": json.dumps(self.config), "DJANGO_SETTINGS_MODULE": "benchmarks.settings"}
        return os.environ | own | {"C_FORCE_ROOT": "1"}

    def run(self, *arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.run(
            command, env=self.environment, check=True, stdout=subprocess.PIPE
        ).stdout

    def step(self, name, *arguments):
        """Call a function of `steps` in a process that has this system's settings."""
        return json.loads(self.run("benchmarks.steps", name, json.dumps(arguments)))

    def start(self, *arguments):
        log = self.folder / f"{len(self.processes)}.log"
        self.processes.append(
            Process([sys.executable, "-m", *arguments], log, env=self.environment)
        )
        return self.processes[-1]

    def worker(self, *arguments):
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        own = ["-n", f"w{len(self.processes)}@bench", "-c", self.config["slots"]]
        own += ["-P", self.config["pool"]]
        return self.start("celery", "-A", "benchmarks.tasks", "worker", *own, *quiet, *arguments)

    def idle_worker(self):
        worker = self.worker()
        self.step("ping", 1)
        self.marks_file.write_text("")
        return worker

    def beat(self):
        return self.start("celery", "-A", "benchmarks.tasks", "beat")

    def stop(self):
        for process in self.processes:
            process.kill()

    def sql(self, statement):
        with self.database.connect(self.config["database"]["NAME"]) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone() if cursor.description else None

    def marks(self):
        return sorted(map(float, self.marks_file.read_text().split()))

    def rate(self, count, timeout=300):
        """Jobs a second, once `count` have run, leaving out the first tenth as warm-up."""
        wanted = count // MARK_EVERY
        wait_for(lambda: self.marks_file.read_text().count("\n") >= wanted, timeout, interval=0.5)
        marks = self.marks()[wanted // 10 : wanted]
        return (len(marks) - 1) * MARK_EVERY / (marks[-1] - marks[0])

    def drain(self, count, seconds=0, task="job"):
        self.marks_file.write_text("")
        if self.system in PEERS:
            module = f"benchmarks.peers.{PEERS[self.system]}"
            self.run(module, "fill", count)
            for _ in range(self.config["processes"]):
                self.start(module, "work")
        else:
            self.step("fill", task, count, seconds)
            self.worker()
        try:
            return self.rate(count)
        finally:
            self.stop()


def megabytes(*pids):
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6
