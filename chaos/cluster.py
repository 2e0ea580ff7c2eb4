"""The processes of a run, and the faults that are done to them."""

import itertools
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from django.db import connection, transaction

from celery_reliable import operations
from celery_reliable.broker import sending
from celery_reliable.broker.message import MARK
from celery_reliable.broker.publisher import publisher
from celery_reliable.ledger.dispatch import Outgoing
from celery_reliable.models import Job
from tests.harness.links import Link
from tests.harness.processes import Process
from tests.harness.waiting import wait_for

from . import tasks
from .celery import app
from .flow_control import LEASE, PAUSE_DELAY, PLACES
from .journal import has_started, note
from .models import Order

ROLES = {"worker": 3, "beat": 3, "producer": 2}
PAUSED = {"task": "chaos.tasks.brief", "queue": "debounced", "key": "tenant-0"}


def freeze(process):
    """The journal has the time for which it was surely frozen."""
    process.freeze()
    for pid in process.family():
        note("freeze", pid)


def thaw(process):
    for pid in process.family():
        note("thaw", pid)
    process.resume()


class Cluster:
    def __init__(self, folder, database, broker, rng, options):
        self.folder, self.database, self.broker = folder, database, broker
        self.rng, self.options = rng, options
        self.numbers = itertools.count()
        self.processes = {}
        self.thaws = {}
        self.resume_at = None
        self.done = Counter()
        self.interruptions = itertools.cycle(("freeze", "kill", "deploy"))
        #: Between the last worker and the database.
        self.link = Link(database.port)

    def start_all(self):
        for role, count in ROLES.items():
            for slot in range(count):
                self.start(role, slot)

    def start(self, role, slot):
        name = f"{role}{slot}"
        celery = ["-m", "celery", "-A", "chaos.celery"]
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        rate = self.options.rate / ROLES["producer"]
        arguments = {
            "worker": [*celery, "worker", "-c", "3", "-n", f"{name}@chaos", *quiet],
            "beat": [*celery, "beat"],
            "producer": ["-m", "chaos.producer", f"p{next(self.numbers)}", self.options.seed, rate],
        }[role]
        # Slot 0 of every role is one host, whose clock is ten minutes fast.
        host = {
            "CHAOS_WRONG_CLOCK": "" if slot else "1",
            "CHAOS_WITHOUT": self.options.without or "",
        }
        if (role, slot) == ("worker", ROLES["worker"] - 1):
            database = json.loads(os.environ["CHAOS_DATABASE"]) | {"PORT": self.link.port}
            host["CHAOS_DATABASE"] = json.dumps(database)
        self.processes[role, slot] = Process(
            [sys.executable, *arguments],
            self.folder / f"{name}.log",
            env=os.environ | host | {"C_FORCE_ROOT": "1"},
            cwd=Path(__file__).parent.parent,
        )

    def restart_the_dead(self):
        """As a supervisor would."""
        for (role, slot), process in list(self.processes.items()):
            if not process.alive:
                self.done[f"({role} found dead)"] += 1
                self.start(role, slot)

    def stop(self, *roles):
        for key in [key for key in self.processes if key[0] in roles]:
            self.processes.pop(key).kill()

    def thaw_all(self):
        for process, timer in self.thaws.items():
            timer.cancel()
            thaw(process)

    def faults(self):
        """Each round does every kind of fault, in a seeded order."""
        deck = [
            *[(self.kill_child,)] * 3,
            *[(self.kill, role) for role in ROLES],
            *[(self.freeze, role) for role in ROLES],
            *[(self.flush_broker,), (self.double_messages,)] * 2,
            *[(self.freeze_past_lease,), (self.restart_broker,), (self.crash_database,)],
            *[(self.exhaust_connections,), (self.stall_link,), (self.cut_link,)],
            *[(self.fill_broker,), (self.poison,), (self.pause,), (self.interrupt_steps,)],
        ]
        while True:
            self.rng.shuffle(deck)
            yield from deck

    def inflict(self, fault, *arguments):
        fault(*arguments)
        self.done[" ".join([fault.__name__.replace("_", " "), *arguments])] += 1
        if self.resume_at and self.resume_at < time.monotonic():
            self.resume()

    def pick(self, role):
        return self.rng.randrange(ROLES[role])

    def kill(self, role):
        slot = self.pick(role)
        self.processes[role, slot].kill()
        self.start(role, slot)

    def kill_child(self):
        first, luck = self.pick("worker"), self.rng.random()

        def children():
            slots = (self.processes["worker", (first + n) % 3] for n in range(3))
            return next(filter(None, (worker.family()[1:] for worker in slots)), None)

        pids = wait_for(children)
        with suppress(ProcessLookupError):
            os.kill(pids[int(luck * len(pids))], signal.SIGKILL)

    def freeze(self, role):
        if role == "worker":
            self.fill_limit()
        process, seconds = self.processes[role, self.pick(role)], self.rng.uniform(0.5, 2.5 * LEASE)
        freeze(process)
        self.thaws[process] = threading.Timer(seconds, thaw, [process])
        self.thaws[process].start()

    def pause(self):
        """As an operator would. Other faults go on meanwhile."""
        for kind, name in PAUSED.items():
            operations.pause(**{kind: name}, reason="chaos")
            note("pause", name)
        self.resume_at = self.resume_at or time.monotonic() + PAUSE_DELAY + self.rng.uniform(1, 3)

    def resume(self):
        if self.resume_at:
            time.sleep(max(self.resume_at - time.monotonic(), 0))
            self.resume_at = None
            for kind, name in PAUSED.items():
                note("resume", name)
                operations.resume(**{kind: name})

    def order(self, task, kind, *arguments):
        name = f"{kind}-{next(self.numbers)}"
        with transaction.atomic():
            job_id = task.delay(name, *arguments).id
            return Order.objects.create(name=name, kind=kind, job_id=job_id).job_id

    def fill_limit(self):
        """With bodies that outlast a lease, so a worker that loses one's place has to stop it."""
        call = (tasks.limited, "limited", f"tenant-long{next(self.numbers)}")
        job_ids = [self.order(*call, LEASE + 2, False) for _ in range(PLACES)]
        self.order(*call, 0.1, False)  # which has to wait for one of those
        with suppress(AssertionError):  # another fault got in the way
            wait_for(lambda: all(map(has_started, job_ids)), 2)

    def poison(self):
        """A job that kills each worker that runs it."""
        self.order(tasks.poison, "failing")

    def exhaust_connections(self):
        """Take all that the server has left, and those of a worker which is killed meanwhile."""

        def take_all():
            with suppress(Exception):  # each driver has its own
                while True:
                    taken.enter_context(closing(self.database.connect()))

        with ExitStack() as taken:
            take_all(), self.kill("worker"), take_all()
            time.sleep(self.rng.uniform(0, 2 * LEASE))

    def stall_link(self):
        self.link.stall()
        time.sleep(self.rng.uniform(0.5, 1.5 * LEASE))
        self.link.drop_stalled()

    def cut_link(self):
        self.fill_limit()
        with self.link.cut():
            time.sleep(self.rng.uniform(0.5, 2 * LEASE))

    def fill_broker(self):
        with self.broker.full():
            time.sleep(self.rng.uniform(0.5, 1.5 * LEASE))

    def freeze_past_lease(self):
        """Freeze a worker in the middle of a job, and wake it while another reruns that job."""
        job_id = self.order(tasks.slow, "slow")
        row = Job.objects.filter(id=job_id)
        with suppress(AssertionError):  # another fault got in the way
            job = wait_for(row.filter(state="running").first, 10)
            wait_for(lambda: has_started(job_id), 2)
            process = self.processes["worker", int(job.worker[len("worker")])]
            freeze(process)
            try:
                wait_for(row.filter(attempts__gt=job.attempts).exists, 5 * LEASE)
            finally:
                thaw(process)
            wait_for(row.filter(state="succeeded").exists, 5)

    def interrupt_steps(self):
        """Freeze, kill or stop the worker of a job that is in a step, a transaction or a loop."""
        how, seconds = next(self.interruptions), self.rng.uniform(0, 2.5)
        job_id = self.order(tasks.stepped, "stepped", "nowhere", 0.3)
        row = Job.objects.filter(id=job_id)
        with suppress(AssertionError):  # another fault got in the way
            wait_for(lambda: has_started(job_id), 3)
            time.sleep(seconds)
            job = wait_for(row.filter(state="running").first, 0.1)
            slot = int(job.worker[len("worker")])
            process = self.processes["worker", slot]
            if how == "freeze":
                freeze(process)
                try:
                    wait_for(row.exclude(token=job.token).exists, 3 * LEASE)
                finally:
                    thaw(process)
                return
            try:
                if how == "deploy":
                    process.popen.terminate()
                    wait_for(lambda: not process.alive, LEASE)
            finally:
                process.kill()
                self.start("worker", slot)

    def flush_broker(self):
        self.broker.flush(*app.conf.task_queues)

    def restart_broker(self):
        with self.broker.down():
            time.sleep(self.rng.uniform(0, LEASE))

    def double_messages(self):
        recent = Job.objects.order_by("-enqueued_at")[:200]
        copies = [
            Outgoing(j.id, j.task, j.queue, j.priority, j.message, j.revision, j.kinds, j.number)
            for j in recent
        ]
        wait_for(lambda: publisher(app).usable)
        messages = [sending.load(app, copy) for copy in copies]
        for copy, message in zip(copies, messages, strict=True):
            message.headers[MARK] = sending.mark(copy)
        publisher(app).publish(messages)

    def crash_database(self):
        with self.database.down():
            time.sleep(self.rng.uniform(0, 1.5 * LEASE))
        connection.close()
