"""Jobs beside the peers."""

from functools import partial

from .report import alternate, chart, table
from .rig import OURS, PEERS, Rig

STOCK = "Celery"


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
    table("Drain rate, 10 ms jobs", _pair(options.runs, _drain, 2000, 0.01), "jobs/s", STOCK)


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


def other_stacks(options):
    redis = {STOCK: partial(_drain, STOCK, 5000)}
    redis |= {kind: partial(_drain, OURS, 5000, database=kind) for kind in ("mariadb", "sqlite")}
    table("Drain rate on Redis, by database", alternate(options.runs, redis), "jobs/s", STOCK)
    rates = _pair(options.runs, _drain, 5000, broker="rabbitmq")
    table("Drain rate on PostgreSQL and RabbitMQ", rates, "jobs/s", STOCK)
