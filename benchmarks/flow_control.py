"""Limits, debounces and pauses."""

import json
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


def _alone_and_loaded(options, measure):
    """The loaded case takes minutes to fill, so it runs once."""
    rates = alternate(options.runs, {"alone": measure})
    return rates | {
        f"{LARGE:,} more waiting, and as many other keys": measure(waiting=LARGE, keys=LARGE)
    }


def limits_not_reached(options):
    tasks = {
        "plain": "job",
        "Concurrency, one key with 1,000 places": "roomy",
        "Rate, one key": "roomy_rate",
    }
    cases = {name: partial(_drain, task, 8000, True) for name, task in tasks.items()}
    rates = alternate(options.runs, cases)
    rates[f"Concurrency, {LARGE:,} keys"] = _drain("limited_apart", 8000, True, waiting=LARGE)
    table("Empty jobs, 2 ms commits", rates, "jobs/s", "plain")


def saturated(options):
    for title, slow in DISKS:
        measure = partial(_drain, "saturated", 3000, slow)
        rates = (
            alternate(options.runs, {"alone": measure})
            if slow
            else _alone_and_loaded(options, measure)
        )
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
    rates = _alone_and_loaded(options, measure)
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
    for title, count, bulk in (("delay()", 300, False), ("delay_many()", 1000, True)):
        cases = {name: partial(measure, task, count, bulk) for name, task in tasks.items()}
        table(f"{title}, 2 ms commits", alternate(options.runs, cases), "calls/s", "plain")


def resume(options):
    """No worker reads their queue, so the broker shows the order in which they were sent."""
    with Rig(OURS, slow=True) as rig:
        rig.step("call_operation", "pause", "job")
        rig.step("fill", "job", LARGE, 0, {"queue": "unread"})
        worker, memory = rig.worker(), []

        def seconds_until_held(count):
            def are_held():
                memory.append(megabytes(worker.popen.pid))
                return rig.sql("SELECT count(*) FROM celery_reliable_job WHERE phase = 6") == (
                    count,
                )

            began = time.monotonic()
            wait_for(are_held, 900, interval=1)
            return time.monotonic() - began

        figures = {"seconds to hold them": seconds_until_held(LARGE), "worker's MB": memory[-1]}
        rig.broker.flush("unread")
        rig.step("call_operation", "resume", "job")
        figures["seconds to send them again"] = seconds_until_held(0)
        wait_for(lambda: rig.broker.depth("unread") >= LARGE)
        sent = reversed(rig.broker.client().lrange("unread", 0, -1))
        order = [int(json.loads(each)["headers"]["argsrepr"].strip("(,)")) for each in sent]
    figures["worker's MB, at most"] = max(memory)
    figures["jobs out of order"] = sum(number != place for place, number in enumerate(order))
    table(f"{LARGE:,} jobs are paused on the broker, and resumed", figures, "")
