"""Limits, debounces and pauses."""

import time
from bisect import bisect_left
from functools import partial

from tests.harness.waiting import wait_for

from .report import alternate, table
from .rig import OURS, Rig, megabytes

DISKS = (("2 ms commits", True), ("this machine's commits", False))
LARGE = 100_000


def _start(rig, task, count, waiting=0, keys=0):
    """With so many more jobs `waiting` behind the measured ones, and so many other `keys`."""
    rig.step("fill", "limited_apart", keys, 0, {"queue": "unread"})
    rig.step("fill", task, count + waiting)
    rig.sql("VACUUM ANALYZE")  # or autovacuum would be clearing up after the fill
    rig.worker()


def _drain(task, count, slow, **load):
    with Rig(OURS, slow=slow) as rig:
        _start(rig, task, count, **load)
        return rig.rate(count)


def _with_loads(measure):
    return {
        "alone": measure,
        f"{LARGE:,} more jobs waiting": partial(measure, waiting=LARGE),
        f"{LARGE:,} other keys": partial(measure, keys=LARGE),
    }


def limits_not_reached(options):
    tasks = {
        "plain": "job",
        "Concurrency, a key for each job": "limited_apart",
        "Concurrency, one key with 1,000 places": "roomy",
        "Rate, a key for each job": "rated_apart",
        "Rate, one key": "roomy_rate",
    }
    cases = {name: partial(_drain, task, 8000, True) for name, task in tasks.items()}
    cases[f"Concurrency, {LARGE:,} keys"] = partial(
        _drain, "limited_apart", 8000, True, waiting=LARGE
    )
    table("Empty jobs, 2 ms commits", alternate(options.runs, cases), "jobs/s", "plain")


def saturated(options):
    for title, slow in DISKS:
        measure = partial(_drain, "saturated", 3000, slow)
        rates = alternate(options.runs, _with_loads(measure) if slow else {"alone": measure})
        table(f"One Concurrency(key, 4), {title}", rates, "jobs/s", "alone")


def rate(options):
    def measure(**load):
        with Rig(OURS, slow=True) as rig:
            _start(rig, "rated", 2200, **load)
            wait_for(lambda: len(rig.marks()) >= 2200, 120, interval=1)
            times = rig.marks()[:2200]
        fullest.append(max(bisect_left(times, at + 1) - n for n, at in enumerate(times)))
        return 2000 / (times[-1] - times[199])  # an idle key's first 200 start at once

    fullest = []
    rates = alternate(options.runs, _with_loads(measure))
    table('One Rate(key, "200/s"), 2 ms commits', rates, "jobs/s", "alone")
    table("In the bodies", {"most starts in any second": max(fullest)}, "")


def limited_calls(options):
    def measure(task, count, bulk):
        with Rig(OURS, slow=True) as rig:
            return rig.step("enqueue_rate", count, bulk, task)

    tasks = {
        "plain": "job",
        "a place is free": "limited_apart",
        "the limit is full": "saturated",
        "debounced, and merged": "debounced",
    }
    for title, count, bulk in (("delay()", 600, False), ("delay_many()", 3000, True)):
        cases = {name: partial(measure, task, count, bulk) for name, task in tasks.items()}
        table(f"{title}, 2 ms commits", alternate(options.runs, cases), "calls/s", "plain")


def resume(options):
    """One slot, so that the order of the starts is that of the messages."""
    with Rig(OURS, slow=True, slots=1) as rig:
        rig.step("call_operation", "pause", "numbered")
        rig.step("fill", "numbered", LARGE)
        worker, began = rig.worker(), time.monotonic()
        held = "SELECT count(*) FROM celery_reliable_job WHERE phase = 6"
        wait_for(
            lambda: rig.sql(held) == (LARGE,) and not rig.broker.depth("celery"), 900, interval=1
        )
        figures = {"seconds to hold them, and drop their messages": time.monotonic() - began}
        memory = [megabytes(worker.popen.pid)]
        rig.step("call_operation", "resume", "numbered")
        began = time.monotonic()

        def until(condition):
            wait_for(
                lambda: memory.append(megabytes(worker.popen.pid)) or condition(), 900, interval=1
            )
            return time.monotonic() - began

        figures["seconds to send them again"] = until(lambda: rig.sql(held) == (0,))
        until(lambda: rig.marks_file.read_text().count("\n") >= LARGE)
        order = list(map(int, rig.marks_file.read_text().split()))
    figures["furthest that one started from its place"] = max(
        abs(n - i) for i, n in enumerate(order)
    )
    figures |= {"worker's MB, paused": memory[0], "worker's MB, at most": max(memory)}
    table(f"{LARGE:,} jobs are paused on the broker, and resumed", figures, "")
