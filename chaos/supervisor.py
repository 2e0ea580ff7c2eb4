"""Starting and ending a run's processes, and noticing those that end otherwise."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.harness.links import Link
from tests.harness.processes import Process

from .exits import Exit
from .journal import Follower

ROOT = Path(__file__).parent.parent
ROLES = {"worker": 3, "beat": 3, "producer": 2}


class Supervisor:
    #: While the processes are to run version 0.1.0, the folder that has it.
    release = None

    def __init__(self, folder, database, options):
        self.folder, self.options = folder, options
        self.numbers = itertools.count()
        self.processes, self.exits = {}, []
        self.poisonings, self.poisoned = Follower("poison"), set()
        #: The ids of the processes that these faults have met.
        self.lost_a_child, self.met_full_broker = set(), set()
        #: By log, where its present process's part begins.
        self.log_starts = {}
        #: Between the last worker and the database.
        self.link = Link(database.port)

    def start_all(self):
        for role, count in ROLES.items():
            for slot in range(count):
                self.start(role, slot)

    def start(self, role, slot):
        name, options = f"{role}{slot}", self.options
        celery = ["-m", "celery", "-A", "chaos.celery"]
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        mix = [options.seed, options.rate / ROLES["producer"], options.cheap]
        arguments = {
            "worker": [
                *celery,
                "worker",
                "-P",
                options.pool,
                "-c",
                3,
                "-n",
                f"{name}@chaos",
                *quiet,
            ],
            "beat": [*celery, "beat"],
            "producer": ["-m", "chaos.producer", f"p{next(self.numbers)}", *mix],
        }[role]
        # Slot 0 of every role is one host, whose clock is ten minutes fast.
        host = {"CHAOS_WRONG_CLOCK": "" if slot else "1", "CHAOS_POOL": options.pool}
        if options.without and not self.release:
            host["CHAOS_WITHOUT"] = options.without
        if (role, slot) == ("worker", ROLES["worker"] - 1):
            database = json.loads(os.environ["CHAOS_DATABASE"]) | {"PORT": self.link.port}
            host["CHAOS_DATABASE"] = json.dumps(database)
        log = self.folder / f"{name}.log"
        self.log_starts[log] = log.stat().st_size if log.exists() else 0
        self.processes[role, slot] = Process([sys.executable, *arguments], log, **self._place(host))

    def run(self, module, *arguments):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        subprocess.run(command, check=True, timeout=300, **self._place({}))

    def _place(self, host):
        """``python -m`` looks in the working directory first, so that decides the version."""
        own = {"C_FORCE_ROOT": "1", "PYTHONPATH": ROOT, "CHAOS_RELEASE": self.release or ""}
        return {"env": os.environ | own | host, "cwd": self.release or ROOT}

    def end(self, role, slot, grace=0):
        """With SIGKILL, after SIGTERM and `grace` seconds if that is given."""
        process = self.processes.pop((role, slot))
        if told_to_stop := bool(grace and process.alive):
            process.popen.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.popen.wait(grace)
        if not process.alive:
            self._record_exit(process, told_to_stop)
        process.kill()

    def _record_exit(self, process, told_to_stop):
        self.poisoned.update(map(int, self.poisonings.new_subjects()))
        with open(process.log, "rb") as log:
            log.seek(max(process.log.stat().st_size - 30_000, self.log_starts[process.log]))
            end = log.read().decode(errors="replace")
        faults = (self.lost_a_child, self.met_full_broker)
        known = (process.pid in self.poisoned, told_to_stop, *(process.pid in f for f in faults))
        self.exits.append(Exit(process.log.stem, process.popen.returncode, end, *known))
        if not self.exits[-1].cause:  # a long run should not keep this until its end
            print(self.exits[-1], flush=True)

    def restart(self, role, slot, grace=0):
        self.end(role, slot, grace)
        self.start(role, slot)

    def restart_the_dead(self):
        for key in [key for key, process in self.processes.items() if not process.alive]:
            self.restart(*key)

    def stop(self, *roles):
        for key in [key for key in self.processes if key[0] in roles]:
            self.end(*key)
