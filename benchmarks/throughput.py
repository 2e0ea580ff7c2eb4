"""Jobs beside the peers."""

import json
from collections import defaultdict
from functools import partial
from itertools import cycle, pairwise
from statistics import median

from .report import alternate, chart, table
from .rig import OURS, PEERS, Rig

STOCK = "Celery"
FLOOR = "Celery with two bare commits"


def _drain(system, count, seconds=0, **stack):
    with Rig(system, **stack) as rig:
        return rig.drain(count, seconds)


def _step(system, *step):
    with Rig(system) as rig:
        if step[0] in ("ping", "backoff_lateness"):
            rig.idle_worker()
        return rig.step(*step)


def _pair(runs, measure, *arguments, **options):
    return alternate(
        runs, {system: partial(measure, system, *arguments, **options) for system in (STOCK, OURS)}
    )


def drain(options):
    sizes = {STOCK: 10_000, OURS: 10_000} | dict.fromkeys(("django-celery-results", *PEERS), 2000)
    rates = alternate(
        options.runs, {system: partial(_drain, system, size) for system, size in sizes.items()}
    )
    table("Drain rate, empty jobs", rates, "jobs/s", STOCK)
    if options.chart:
        options.chart.write_text(chart("Empty jobs drained per second", rates, OURS))


def drain_10ms(options):
    def floor():
        with Rig(FLOOR) as rig:
            rig.sql("CREATE TABLE bare (id int PRIMARY KEY, n int)")
            rig.sql("INSERT INTO bare SELECT id, 0 FROM generate_series(0, 2000) id")
            return rig.drain(2000, 0.01)

    cases = {system: partial(_drain, system, 2000, 0.01) for system in (STOCK, OURS)}
    rates = alternate(options.runs, cases | {FLOOR: floor})
    table("Drain rate, 10 ms jobs", rates, "jobs/s", STOCK)

    steps = ("body", "to the finish", "finish", "to the next claim", "claim", "to the body")
    spent = defaultdict(list)
    with Rig(OURS, profile=True) as rig:
        rig.drain(2000, 0.01)
        for file in rig.folder.glob("marks-*"):
            for step, (begin, end) in zip(cycle(steps), pairwise(json.loads(file.read_text()))):
                spent[step].append((end - begin) * 1000)
    table("One 10 ms job in a pool child", {k: median(v) for k, v in spent.items()}, "ms")


def enqueue(options):
    table(
        "delay(), one at a time",
        _pair(options.runs, _step, "enqueue_rate", 4000, False),
        "calls/s",
        STOCK,
    )
    rates = _pair(options.runs, _step, "enqueue_rate", 10_000, True)
    table("10,000 calls: delay_many() beside a loop of delay()", rates, "calls/s", STOCK)


def latency(options):
    table(
        "Commit to start on an idle worker, median", _pair(options.runs, _step, "ping", 100), "ms"
    )
    late = alternate(options.runs, {OURS: partial(_step, OURS, "backoff_lateness")})
    table("Lateness of the latest of three attempts after 0.5 s, 1 s and 2 s", late, "ms")


def ordering(options):
    def one_key(waiting):
        with Rig(OURS) as rig:
            rig.step("fill", "ordered", 1000 + waiting)
            rig.sql("VACUUM ANALYZE")  # or autovacuum would be clearing up after the fill
            rig.worker()
            return rig.rate(1000)

    cases = {
        "1,000 jobs": partial(one_key, 0),
        "100,000 more behind them": partial(one_key, 100_000),
    }
    table("One ordering key", alternate(options.runs, cases), "jobs/s", "1,000 jobs")


def gates(options):
    def rate(name):
        with Rig(OURS) as rig:
            rig.step("fill", name, 4000)
            rig.worker()
            return rig.rate(4000)

    names = {"plain": "job", "breaker": "guarded"}
    names |= {"ordering key": "ordered_apart", "idempotency key": "keyed"}
    rates = alternate(options.runs, {title: partial(rate, name) for title, name in names.items()})
    table("Drain rate, each job with a key of its own", rates, "jobs/s", "plain")


def canvases(options):
    figures = {}
    for shape, count in (("chord", 5000), ("chain", 100), ("chain", 1000)):
        with Rig(OURS) as rig:
            rig.idle_worker()
            title = f"{shape} of {count:,}"
            figures[f"{title}, seconds"] = rig.step("canvas_seconds", shape, count)
            (size,) = rig.sql("SELECT sum(length(message)) FROM celery_reliable_job")
            figures[f"{title}, MB of stored messages"] = size / 1e6
    table("Canvases of empty jobs", figures, "")


def other_stacks(options):
    redis = {STOCK: partial(_drain, STOCK, 5000)}
    redis |= {kind: partial(_drain, OURS, 5000, database=kind) for kind in ("mariadb", "sqlite")}
    table("Drain rate on Redis, by database", alternate(options.runs, redis), "jobs/s", STOCK)
    rates = _pair(options.runs, _drain, 5000, broker="rabbitmq")
    table("Drain rate on PostgreSQL and RabbitMQ", rates, "jobs/s", STOCK)
