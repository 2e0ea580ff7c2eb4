"""Prometheus metrics. They are read from the database, so any one process reports them all."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from itertools import product

from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .db.clock import database_now
from .db.connections import shared
from .db.retries import retry_while_down
from .models import BreakerState, Pause, Process, Tally
from .reports import figures, inbox, overview, pauses, queues, schedules, waiting, waits, workers
from .reports.overdue import overdue

__all__ = ["LedgerCollector", "metrics_view"]

#: Tasks, or queues, that a metric names. The rest are one more.
MOST_LABELS = 100
#: Each with its text, its own label, and the column for each value of that.
_FIGURES = (
    ("ended_jobs", "Jobs that ended.", "state", {"succeeded": "succeeded", "gave_up": "gave_up"}),
    ("jobs_per_minute", "The pace at which jobs ended.", "", {"": "per_minute"}),
    ("failed_attempts", "Attempts that failed or crashed.", "", {"": "failed_attempts"}),
    ("failure_ratio", "Failed attempts, among those and successes.", "", {"": "failure_rate"}),
    *(
        (f"{part}_seconds", text, "quantile", {"0.5": f"{part}_median", "0.95": f"{part}_p95"})
        for part, text in (("wait", "From due to start."), ("run", "From start to success."))
    ),
)


class LedgerCollector(Collector):
    def describe(self) -> list[Metric]:
        return []  # or registering it would query the database

    def collect(self) -> list[Metric]:
        # On a kept connection, because Django never tidies the threads of a metrics server.
        return retry_while_down(_collected, patience=0)


def _collected() -> list[Metric]:
    return list(_metrics())


def _gauge(name: str, text: str, values: Mapping[str, float] | float, label: str = "") -> Metric:
    if not isinstance(values, Mapping):
        return GaugeMetricFamily(f"celery_reliable_{name}", text, values)
    family = GaugeMetricFamily(f"celery_reliable_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _metrics() -> Iterator[Metric]:
    now = database_now()
    # These three are what alerts watch. The others grow with the history, so counting them stops.
    counts, capped = overview.counts(overview.COUNT_CAP, exact=("pending", "running", "gave_up"))
    yield _gauge("jobs", "Jobs by state. A lower bound where jobs_capped is 1.", counts, "state")
    flags = {state: int(state in capped) for state in counts}
    yield _gauge("jobs_capped", "1 if counting this state's jobs stopped early.", flags, "state")
    text = "Pending jobs that sleep or await an event."
    yield _gauge("suspended_jobs", text, waits.suspended(None), "wait")
    backlog = inbox.backlog(now, None)
    yield _gauge("inbox_rows", "Rows of the SQL inbox that are not jobs yet.", backlog["rows"])
    yield _gauge("oldest_inbox_seconds", "Age of the SQL inbox's oldest row.", backlog["seconds"])
    ages = {row["queue"]: row["seconds"] for row in overdue(now)}
    yield _gauge(
        "oldest_overdue_seconds", "Age of the oldest overdue job.", max(ages.values(), default=0)
    )
    text = "Age of each queue's oldest overdue job."
    yield _gauge("queue_overdue_seconds", text, _largest(ages, max), "queue")
    delays = overview.start_delays(now)
    quantiles = {str(q): delays[int(q * len(delays))] for q in (0.5, 0.9, 0.99) if delays}
    yield _gauge(
        "start_delay_seconds", "From due to start, of recent successes.", quantiles, "quantile"
    )
    tallies = dict(Tally.objects.values_list("name", "count"))
    for name, text in (("give_ups", "Jobs that gave up."), ("recoveries", "Crashed attempts.")):
        yield CounterMetricFamily(f"celery_reliable_{name}", text, tallies.get(name, 0))
    lateness = max((row["seconds"] for row in schedules.late_schedules(now, 0)), default=0)
    yield _gauge("schedule_lateness_seconds", "How late the latest unfired schedule is.", lateness)
    opened = BreakerState.objects.filter(open_until__isnull=False).count()
    yield _gauge("open_breakers", "Breakers that are open.", opened)
    yield from _queues()
    yield from _figures()
    yield from _pauses(now)
    yield from _waiting()
    for kind in (Process.SWEEPER, Process.BEAT):
        yield _gauge(
            f"{kind}s_alive", f"Each {kind} that was seen lately.", overview.presence(kind)["alive"]
        )


def _largest(values: Mapping[str, float], join: Callable[..., float] = sum) -> dict[str, float]:
    ranked = sorted(values.items(), key=lambda pair: (-pair[1], pair[0]))
    rest = [value for _, value in ranked[MOST_LABELS:]]
    return dict(ranked[:MOST_LABELS]) | ({figures.OTHERS: join(rest)} if rest else {})


def _queues() -> Iterator[Metric]:
    consumers = {queue: len(names) for queue, names in workers.consumers().items()}
    counts = {"waiting_jobs": queues.waiting()[0], "running_jobs": queues.running()}
    every = dict.fromkeys((*consumers, *counts["waiting_jobs"], *counts["running_jobs"]), 0)
    for name, text in (
        ("waiting_jobs", "Due jobs that no worker has taken. Counting stops at 100,000."),
        ("running_jobs", "Jobs that workers have claimed."),
    ):
        yield _gauge(f"queue_{name}", text, _largest(every | counts[name]), "queue")
    # Those with the most waiting, so that one which lacks a worker is not among the others.
    named = sorted(every, key=lambda queue: (-counts["waiting_jobs"].get(queue, 0), queue))
    numbers = {queue: consumers.get(queue, 0) for queue in named[:MOST_LABELS]}
    yield _gauge("queue_workers", "Living workers that consume it.", numbers, "queue")


def _figures() -> Iterator[Metric]:
    readings = {window: figures.read(window) for window in figures.WINDOWS}
    for kind in ("task", "queue"):
        rows = [
            (window, row)
            for window, reading in readings.items()
            for row in figures.rows(reading, kind, MOST_LABELS)
        ]
        for name, text, label, columns in _FIGURES:
            labels = [kind, "window", *([label] if label else [])]
            family = GaugeMetricFamily(f"celery_reliable_{kind}_{name}", text, labels=labels)
            for (window, row), (value, column) in product(rows, columns.items()):
                if row[column] is not None:
                    family.add_metric([row[kind], window, value][: len(labels)], row[column])
            yield family


def _pauses(now: datetime) -> Iterator[Metric]:
    counts = Pause.objects.aggregate(tasks=Count("task"), queues=Count("queue"), keys=Count("key"))
    by_kind = {name.removesuffix("s"): count for name, count in counts.items()}
    yield _gauge("pauses", "Tasks, queues and keys that are paused.", by_kind, "kind")
    oldest = Pause.objects.order_by("paused_at").values_list("paused_at", flat=True).first()
    age = max((now - (oldest or now)).total_seconds(), 0)
    yield _gauge("oldest_pause_seconds", "Age of the oldest pause.", age)


def _waiting() -> Iterator[Metric]:
    """Never by key: keys are data, and there is no end to them."""
    backlogs, paused = waiting.backlogs(1), pauses.count_held(Pause.objects.values("id"))
    jobs = {"pause": paused} | {gate: each.jobs for gate, each in backlogs.items()}
    text = "Jobs that wait at each kind of gate. A lower bound where waiting_jobs_capped is 1."
    yield _gauge("waiting_jobs", text, jobs, "gate")
    flags = {gate: int(each.is_capped) for gate, each in backlogs.items()}
    flags["pause"] = int(paused >= pauses.MOST_HELD)
    yield _gauge("waiting_jobs_capped", "1 if counting stopped early.", flags, "gate")
    keys = {gate: each.keys for gate, each in backlogs.items()}
    yield _gauge("waiting_keys", "Keys at which jobs wait.", keys, "gate")
    most = {gate: each.longest[0].jobs if each.longest else 0 for gate, each in backlogs.items()}
    yield _gauge("busiest_key_jobs", "The most jobs that wait at one key.", most, "gate")


def metrics_view(request: HttpRequest) -> HttpResponse:
    """Has no access control of its own: mount it where only your scraper can reach it."""
    with shared():
        body = generate_latest(LedgerCollector())
    return HttpResponse(body, content_type=CONTENT_TYPE_LATEST)
