"""Prometheus metrics. They are read from the database, so any one process reports them all."""

from collections.abc import Iterator, Mapping

from django.http import HttpRequest, HttpResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .db.clock import database_now
from .db.connections import shared
from .db.retries import retry_while_down
from .models import BreakerState, Process, Tally
from .reports import overview, schedules

__all__ = ["LedgerCollector", "metrics_view"]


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
    ages = {row["queue"]: row["seconds"] for row in overview.overdue(now)}
    yield _gauge(
        "oldest_overdue_seconds", "Age of the oldest overdue job.", max(ages.values(), default=0)
    )
    yield _gauge("queue_overdue_seconds", "Age of each queue's oldest overdue job.", ages, "queue")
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
    for kind in (Process.SWEEPER, Process.BEAT):
        yield _gauge(
            f"{kind}s_alive", f"Each {kind} that was seen lately.", overview.presence(kind)["alive"]
        )


def metrics_view(request: HttpRequest) -> HttpResponse:
    """Has no access control of its own: mount it where only your scraper can reach it."""
    with shared():
        body = generate_latest(LedgerCollector())
    return HttpResponse(body, content_type=CONTENT_TYPE_LATEST)
