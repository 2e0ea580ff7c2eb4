import argparse
import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import django

from tests.harness.servers import KINDS, NotInstalled
from tests.harness.waiting import wait_for

SAFEGUARDS = (
    *("token", "sweeper", "retries"),
    *("concurrency", "rate", "stopping", "newest-arguments", "debounce-lock", "pause"),
    *("steps", "place", "waking"),
)


def parse():
    parser = argparse.ArgumentParser(
        "python -m chaos", description="Break everything, then check the promises."
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=50_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=200, help="at least this many")
    parser.add_argument("--rate", type=float, default=130, help="calls a second")
    parser.add_argument("--minutes", type=float, default=30, help="fail if the faults take longer")
    parser.add_argument("--settle", type=float, default=120, help="seconds without progress")
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--broker", choices=["redis", "rabbitmq"], default="redis")
    parser.add_argument("--without", choices=SAFEGUARDS, help="take a safeguard out")
    parser.add_argument("--only", help="one kind of fault, such as freeze_past_lease")
    return parser.parse_args()


def wait_while_falling(count, patience):
    """Until it is zero, or has reached no new low for `patience` seconds."""
    lowest = deadline = math.inf
    while now := count():
        if now < lowest:
            lowest, deadline = now, time.monotonic() + patience
        elif time.monotonic() > deadline:
            return
        time.sleep(0.5)  # counting takes the workers' CPU


def run(options, folder, database, broker, stack):
    from django.core.management import call_command

    from celery_reliable.db.clock import database_now
    from celery_reliable.models import Attempt, Inbox, Job, Outcome, Process, Schedule

    from . import events
    from .checker import check
    from .cluster import ROLES, Cluster
    from .models import Item
    from .resuming import ITEMS

    call_command("migrate", run_syncdb=True, verbosity=0)
    Item.objects.bulk_create(Item(pk=pk) for pk in ITEMS)
    first = database_now().replace(microsecond=0) + timedelta(seconds=2)
    names = [f"schedule{n}" for n in range(3)]
    for name in names:
        timing = {"every": 1, "starts_at": first, "misfire": "all"}
        Schedule.objects.create(name=name, task="chaos.tasks.scheduled", args=[name], **timing)
    cluster = Cluster(folder, database, broker, random.Random(options.seed), options)
    stack.callback(cluster.link.close)
    stack.callback(cluster.stop, *ROLES)
    stack.callback(cluster.thaw_all)
    cluster.start_all()
    wait_for(lambda: Process.objects.filter(kind="beat").count() == ROLES["beat"], 90)

    began, count = time.monotonic(), 0
    for fault in cluster.faults():
        if options.only not in (None, fault[0].__name__):
            continue
        jobs = Job.objects.count()
        if count >= options.faults and jobs >= options.jobs:
            break
        if time.monotonic() - began > options.minutes * 60:
            sys.exit(f"Out of time after {jobs} jobs and {count} faults")
        cluster.inflict(*fault)
        count += 1
        time.sleep(cluster.rng.uniform(0.3, 1.5))
        cluster.restart_the_dead()
        if count % 10 == 0:
            backlog = Job.objects.unsettled().count()
            print(
                f"{time.monotonic() - began:5.0f} s  {count} faults, {jobs} jobs, {backlog} open",
                flush=True,
            )

    cluster.thaw_all()
    cluster.resume()
    cluster.stop("producer")
    last = database_now().replace(microsecond=0) + timedelta(seconds=8)
    Schedule.objects.update(ends_at=last)

    def left():
        cluster.restart_the_dead()
        events.send_the_rest()
        firing = Schedule.objects.filter(next_fire_at__isnull=False).count()
        return firing + Inbox.objects.count() + Job.objects.unsettled().count()

    calm = time.monotonic()
    wait_while_falling(left, options.settle)  # the checker names what is stuck
    print(f"{time.monotonic() - calm:5.0f} s  of calm")
    cluster.stop(*ROLES)

    seconds = range(int(first.timestamp()), int(last.timestamp()) + 1)
    report, pressure = check([f"{name}@{second}" for name in names for second in seconds])
    # Not by `Job.crashes`, which leaves out a crash that follows new progress.
    crashed = Attempt.objects.filter(outcome=Outcome.CRASHED).values("job").distinct().count()
    ahead = Job.objects.filter(ahead=True).count()
    print(f"\nSeed {options.seed}: {Job.objects.count()} jobs, {count} faults")
    print(f"{crashed} recovered from a crash, {ahead} claimed ahead")
    print("Calls:", ", ".join(f"{number} {what}" for what, number in pressure.items()))
    print(", ".join(f"{fault}: {times}" for fault, times in sorted(cluster.done.items())))
    for promise, violations in report.items():
        print(
            "BROKEN" if violations else "kept  ", promise, f"({len(violations)})" * bool(violations)
        )
        for violation in violations[:5]:
            print("        ", violation)
    return not any(report.values())


def main():
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped"))
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    with ExitStack() as stack:
        servers = []
        for kind in (options.database, options.broker):
            try:
                servers.append(KINDS[kind]())
            except NotInstalled as missing:
                sys.exit(str(missing))
            stack.callback(servers[-1].close)
        database, broker = servers
        os.environ.update(
            CHAOS_FOLDER=str(folder),
            CHAOS_DATABASE=json.dumps(database.new_database()),
            CHAOS_BROKER=broker.url,
            DJANGO_SETTINGS_MODULE="chaos.settings",
        )
        django.setup()
        kept = run(options, folder, database, broker, stack)
    if not kept:
        sys.exit(f"The processes' logs are in {folder}")
    shutil.rmtree(folder)


main()
