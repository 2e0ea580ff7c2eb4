"""A run from start to end: faults, calm, and the verdict."""

import math
import random
import sys
import time
from collections import Counter
from datetime import UTC, datetime

from django.db.models import Count, Max

from celery_reliable.db.clock import Now, database_now
from celery_reliable.ledger.dispatch import LONGEST_WAIT
from celery_reliable.models import Attempt, Inbox, Job, Outcome, Phase, Process, Schedule
from tests.harness.waiting import wait_for

from . import errands, events, operating
from .checker import check
from .cluster import Cluster
from .supervisor import ROLES, Supervisor
from .upgrade import unpack_release, upgrade


def is_resend_put_off():
    """A job whose message the faults have lost again and again waits for up to ten minutes."""
    soon = Job.objects.filter(wake_at__gt=Now(), wake_at__lte=Now(LONGEST_WAIT))
    return soon.filter(phase=Phase.WAITING, sends__gt=0).exists()


def wait_while_falling(count, patience):
    """Until it is zero, or has reached no new low for `patience` seconds."""
    lowest, deadline, has_had_more = math.inf, math.inf, False
    while True:
        began = time.monotonic()
        if not (now := count()):
            return
        if now < lowest:
            lowest, deadline, has_had_more = now, time.monotonic() + patience, False
        elif began > deadline:
            if has_had_more or not is_resend_put_off():
                return
            deadline, has_had_more = deadline + LONGEST_WAIT, True
        # Counting takes the workers' CPU, and more of it in a large table.
        time.sleep(min(max(10 * (time.monotonic() - began), 0.5), 10))


class Run:
    def __init__(self, options, folder, database, broker, stack):
        self.options, self.supervisor = options, Supervisor(folder, database, options)
        rng = random.Random(options.seed)
        self.cluster = Cluster(self.supervisor, database, broker, rng, options)
        stack.callback(self.supervisor.link.close)
        stack.callback(self.supervisor.stop, *ROLES)
        stack.callback(self.cluster.thaw_all)
        self.ended_before_upgrade = set()
        if options.upgrade:
            self.supervisor.release = unpack_release(folder / "release")
        self.faults, self.jobs, self.counted_until = 0, 0, datetime.fromtimestamp(0, UTC)

    def keeps_its_promises(self):
        self.cluster.errand(errands.install)
        first = int(database_now().timestamp()) + 2
        self.cluster.errand(errands.add_schedules, first)
        self.supervisor.start_all()
        wait_for(lambda: Process.objects.filter(kind="beat").count() == ROLES["beat"], 90)

        self.began = time.monotonic()
        if self.options.upgrade:
            self.inflict_faults()
            self.ended_before_upgrade = upgrade(self.cluster)
        self.inflict_faults()
        seconds = range(first, self.calm_down() + 1)
        return self.report([f"{name}@{at}" for name in errands.SCHEDULES for at in seconds])

    def count_jobs(self):
        """Only new ones are read. Missing one that commits late only makes the run longer."""
        new = Job.objects.filter(enqueued_at__gt=self.counted_until)
        found = new.aggregate(count=Count("id"), last=Max("enqueued_at"))
        self.jobs += found["count"]
        self.counted_until = found["last"] or self.counted_until

    def inflict_faults(self):
        options, cluster = self.options, self.cluster
        part = 0.5 if options.upgrade else 1
        faults, jobs = self.faults + options.faults * part, self.jobs + options.jobs * part
        for fault in cluster.faults():
            self.count_jobs()
            if self.faults >= faults and self.jobs >= jobs:
                return
            if time.monotonic() - self.began > options.minutes * 60:
                sys.exit(f"Out of time after {self.jobs} jobs and {self.faults} faults")
            cluster.inflict(*fault)
            self.faults += 1
            pause_until = time.monotonic() + cluster.rng.uniform(0.3, 1.5)
            if not self.supervisor.release:
                operating.retry_in_bulk()
                operating.cancel_some(pause_until)
            time.sleep(max(pause_until - time.monotonic(), 0))
            self.supervisor.restart_the_dead()
            if self.faults % 10 == 0:
                backlog = Job.objects.filter(phase__lt=Phase.SUCCEEDED).count()
                counts = f"{self.faults} faults, {self.jobs} jobs, {backlog} open"
                print(f"{time.monotonic() - self.began:5.0f} s  {counts}", flush=True)

    def calm_down(self):
        """Returns the second of the schedules' last occurrence."""
        self.cluster.thaw_all()
        self.cluster.resume()
        self.supervisor.stop("producer")
        last = int(database_now().timestamp()) + 8
        Schedule.objects.update(ends_at=datetime.fromtimestamp(last, UTC))

        def left():
            self.supervisor.restart_the_dead()
            events.send_the_rest()
            firing = Schedule.objects.filter(next_fire_at__isnull=False).count()
            unsettled = firing + Inbox.objects.count() + Job.objects.unsettled().count()
            return unsettled + operating.retry_in_bulk()

        calm = time.monotonic()
        wait_while_falling(left, self.options.settle)  # the checker names what is stuck
        print(f"{time.monotonic() - calm:5.0f} s  of calm", flush=True)
        self.supervisor.stop(*ROLES)
        return last

    def report(self, occurrences):
        report, pressure = check(occurrences, self.ended_before_upgrade)
        exits = self.supervisor.exits
        report["No process exited by itself"] = [each for each in exits if not each.cause]
        # Not by `Job.crashes`, which leaves out a crash that follows new progress.
        crashed = Attempt.objects.filter(outcome=Outcome.CRASHED).values("job").distinct().count()
        ahead = Job.objects.filter(ahead=True).count()
        causes = Counter(each.cause or "by themselves" for each in exits)
        print(f"\nSeed {self.options.seed}: {Job.objects.count()} jobs, {self.faults} faults")
        print(f"{crashed} recovered from a crash, {ahead} claimed ahead")
        print("Calls:", ", ".join(f"{number} {what}" for what, number in pressure.items()))
        print(", ".join(f"{fault}: {times}" for fault, times in sorted(self.cluster.done.items())))
        print("Exits:", ", ".join(f"{times} {cause}" for cause, times in causes.items()) or "none")
        for promise, violations in report.items():
            print(f"BROKEN {promise} ({len(violations)})" if violations else f"kept   {promise}")
            for violation in violations[:5]:
                print("        ", violation)
        return not any(report.values())
