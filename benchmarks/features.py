"""Each feature through each interface, beside a plain job and beside stock Celery."""

import statistics
from functools import partial
from typing import NamedTuple

from .report import alternate, table
from .rig import OURS, Rig
from .throughput import STOCK

_KB, _MB = 1000, 10**6


class Case(NamedTuple):
    task: str
    count: int = 4000
    #: Bytes in a further argument.
    size: int = 0
    #: Of each call.
    options: dict | None = None
    #: For the `Rig`.
    stack: dict | None = None
    #: Stock Celery has it too, and is timed beside it.
    in_celery: bool = False


def _plain_on(**stack):
    return Case("job", stack=stack, in_celery="database" not in stack)


CASES = {
    "plain": Case("job", 8000, in_celery=True),
    "idempotency_key": Case("keyed"),
    "ordering_key": Case("ordered_apart"),
    "breaker": Case("guarded"),
    "Concurrency": Case("limited_apart"),
    "Rate": Case("rated_apart"),
    "debounce": Case("debounced_apart", 2000),
    "tags": Case("tagged"),
    "secret_args": Case("secret", 2000, 10),
    "lease": Case("leased"),
    "time limits": Case("timed"),
    "backoff=[]": Case("unrepeated"),
    "on_success": Case("watched"),
    "countdown": Case("job", options={"countdown": 0.001}),
    "expires, priority": Case("job", options={"expires": 3600, "priority": 3}),
    "link": Case("job", 1500, options={"link": True}, in_celery=True),
    "fails, is retried": Case("failing", 2000),
    "self.retry()": Case("retrying", 2000, in_celery=True),
    "gives up": Case("giving_up", 1000),
    "gives up, with a hook": Case("hooked", 1000),
    "async def": Case("awaiting"),
    "one step": Case("one_step", 2000),
    "goes on after a sleep": Case("sleeping", 1000),
    "sends and awaits an event": Case("signalled", 1000),
    "progress": Case("reporting", 2000),
    "returns 1 KB": Case("returning"),
    "result in Redis": _plain_on(results=True),
    "1 KB of arguments": Case("carrying", 4000, _KB, in_celery=True),
    "30 KB of arguments": Case("carrying", 1000, 30 * _KB, in_celery=True),
    "1 MB of arguments": Case("carrying", 100, _MB, in_celery=True),
    "threads": _plain_on(pool="threads"),
    "gevent, 50 slots": _plain_on(pool="gevent", slots=50),
    "solo": _plain_on(pool="solo"),
    "MariaDB": _plain_on(database="mariadb"),
    "SQLite": _plain_on(database="sqlite"),
    "RabbitMQ": _plain_on(broker="rabbitmq"),
}


def _measure(system, case, slow):
    """Calls a second, singly and at once, and then the jobs or attempts of a worker."""
    with Rig(system, slow=slow, **case.stack or {}) as rig:
        calls = rig.step("fill_timed", case.task, case.count, case.size, case.options)
        rig.worker()
        return *calls, rig.rate(case.count)


def features(options):
    print(f"\n{'A second':42}{'delay()':>10}{'delay_many':>12}{'jobs':>10}")
    for name in options.cases or CASES:
        case, runs = CASES[name], {name: (OURS, False)}
        if "database" not in (case.stack or {}):
            runs["  2 ms commits"] = (OURS, True)
        if case.in_celery:
            runs[f"  {STOCK}"] = (STOCK, False)
        samples = [
            [_measure(system, case, slow) for system, slow in runs.values()]
            for _ in range(options.runs)
        ]
        for label, its in zip(runs, zip(*samples, strict=True), strict=True):
            single, many, jobs = map(statistics.median, zip(*its, strict=True))
            print(f"  {label:40}{single:>10,.0f}{many:>12,.0f}{jobs:>10,.0f}", flush=True)


def _step(*step, **stack):
    with Rig(OURS, **stack) as rig:
        return rig.step(*step)


def other_interfaces(options):
    cases = {
        "adelay()": partial(_step, "async_rate", 2000),
        "drain(), 300 jobs": partial(_step, "drain_rate", "job", 300),
        "drain(), 3,000 jobs": partial(_step, "drain_rate", "job", 3000),
        "drain(), 300 jobs on SQLite": partial(_step, "drain_rate", "job", 300, database="sqlite"),
    }
    table("Other interfaces", alternate(options.runs, cases), "jobs/s")


def bulk(options):
    """Single runs."""
    for task, count, slow in (
        ("job", 10_000, False),
        ("job", 100_000, False),
        ("job", 100_000, True),
        ("keyed", 2000, False),
    ):
        found = _step("bulk_rates", task, count, slow=slow)
        figures = dict(zip(("cancelled a second", "retried a second", "MB"), found, strict=True))
        table(f"reliable_jobs, {count:,} of {task!r}{', 2 ms commits' * slow}", figures, "")


def _canvas(system, shape, count, **stack):
    with Rig(system, **stack) as rig:
        rig.idle_worker()
        rig.step("canvas_seconds", shape, 20)
        return count / rig.step("canvas_seconds", shape, count)


def canvases(options):
    usual = [(shape, count, options.runs) for shape, count in (("chain", 100), ("chord", 1000))]
    for shape, count, runs in (*usual, *((shape, 10 * count, 1) for shape, count, _ in usual)):
        run = partial(_canvas, shape=shape, count=count)
        cases = {
            STOCK: partial(run, STOCK, results=True),
            "with no result backend": partial(run, OURS),
            "the same, 2 ms commits": partial(run, OURS, slow=True),
            "with Celery's, in Redis": partial(run, OURS, results=True),
        }
        table(f"A {shape} of {count:,}", alternate(runs, cases), "steps/s", STOCK)
