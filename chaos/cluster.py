"""The faults that are done to a run's processes and servers."""

import itertools
import os
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress

from django.db import connection

from celery_reliable import operations
from celery_reliable.models import Job
from tests.harness.waiting import wait_for

from . import errands, feature_tasks
from .celery import app
from .flow_control import LEASE, PAUSE_DELAY, PLACES
from .journal import has_started, note
from .models import Order
from .supervisor import ROLES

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
    def __init__(self, supervisor, database, broker, rng, options):
        self.supervisor, self.processes = supervisor, supervisor.processes
        self.database, self.broker, self.link = database, broker, supervisor.link
        self.rng, self.options = rng, options
        self.numbers = itertools.count()
        self.thaws = {}
        self.resume_at = None
        self.done = Counter()
        self.interruptions = itertools.cycle(("freeze", "kill", "deploy"))

    def thaw_all(self):
        for process, timer in self.thaws.items():
            timer.cancel()
            thaw(process)

    def faults(self):
        """Each round does every kind of fault, in a seeded order."""
        deck = [
            *[(self.kill_child,)] * 3 * (self.options.pool == "prefork"),
            *[(self.kill, role) for role in ROLES],
            *[(self.freeze, role) for role in ROLES],
            *[(self.flush_broker,), (self.double_messages,)] * 2,
            *[(self.freeze_past_lease,), (self.restart_broker,), (self.crash_database,)],
        ]
        if not self.supervisor.release:
            deck += [(self.exhaust_connections,), (self.stall_link,), (self.cut_link,)]
            deck += [(self.fill_broker,), (self.poison,), (self.pause,), (self.interrupt_steps,)]
        deck = [fault for fault in deck if self.options.only in (None, fault[0].__name__)]
        if not deck:
            raise SystemExit(f"This pool or version has no fault {self.options.only}")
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
        self.supervisor.restart(role, self.pick(role))

    def kill_child(self):
        first, luck = self.pick("worker"), self.rng.random()

        def family():
            self.supervisor.restart_the_dead()  # poison may have killed them all
            slots = (self.processes["worker", (first + n) % 3] for n in range(3))
            return next((pids for worker in slots if len(pids := worker.family()) > 1), None)

        parent, *pids = wait_for(family)
        self.supervisor.lost_a_child.add(parent)
        with suppress(ProcessLookupError):
            os.kill(pids[int(luck * len(pids))], signal.SIGKILL)

    def freeze(self, role):
        if role == "worker" and not self.supervisor.release:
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

    def errand(self, function, *arguments):
        """In the version that the cluster runs."""
        if self.supervisor.release:
            self.supervisor.run("chaos.errands", function.__name__, *arguments)
        else:
            function(*arguments)

    def order(self, task, kind, *arguments):
        return errands.order(task, kind, f"{kind}-{next(self.numbers)}", *arguments)

    def order_slow(self, count=1):
        names = [f"slow-{next(self.numbers)}" for _ in range(count)]
        self.errand(errands.order_slow, *names)
        return [Order.objects.filter(name=name).last().job_id for name in names]

    def fill_limit(self):
        """With bodies that outlast a lease, so a worker that loses one's place has to stop it."""
        call = (feature_tasks.limited, "limited", f"tenant-long{next(self.numbers)}")
        job_ids = [self.order(*call, LEASE + 2, False) for _ in range(PLACES)]
        self.order(*call, 0.1, False)  # which has to wait for one of those
        with suppress(AssertionError):  # another fault got in the way
            wait_for(lambda: all(map(has_started, job_ids)), 2)

    def poison(self):
        """A job that kills each worker that runs it."""
        self.order(feature_tasks.poison, "failing")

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
        self.supervisor.met_full_broker.update(each.pid for each in self.processes.values())
        with self.broker.full():
            time.sleep(self.rng.uniform(0.5, 1.5 * LEASE))

    def freeze_past_lease(self):
        """Freeze a worker in the middle of a job, and wake it while another reruns that job."""
        (job_id,) = self.order_slow()
        row = Job.objects.filter(id=job_id)
        with suppress(AssertionError):  # another fault got in the way
            # Only the columns that both versions have.
            running = row.filter(state="running").values_list("worker", "attempts", named=True)
            (job,) = wait_for(lambda: list(running.all()), 10)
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
        job_id = self.order(feature_tasks.stepped, "stepped", "nowhere", 0.3)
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
            self.supervisor.restart("worker", slot, grace=LEASE * (how == "deploy"))

    def flush_broker(self):
        self.broker.flush(*app.conf.task_queues)

    def restart_broker(self):
        with self.broker.down():
            time.sleep(self.rng.uniform(0, LEASE))

    def double_messages(self):
        self.errand(errands.double_messages)

    def crash_database(self):
        with self.database.down():
            time.sleep(self.rng.uniform(0, 1.5 * LEASE))
        connection.close()
