"""Jobs beside the peers."""

from functools import partial

from tests.harness.waiting import wait_for

from .report import alternate, chart, table
from .rig import OURS, Rig

STOCK, RESULTS = "Celery", "django-celery-results"


def _drain(system, count, seconds=0, task="job", **stack):
    with Rig(system, **stack) as rig:
        return rig.drain(count, seconds, task)


def _step(system, *step):
    with Rig(system) as rig:
        rig.idle_worker()
        return rig.step(*step)


def _pair(runs, measure, *arguments, **options):
    return alternate(
        runs, {system: partial(measure, system, *arguments, **options) for system in (STOCK, OURS)}
    )


def _beside_the_fastest(options, title, size, **stack):
    """The peers run in one event loop, so they also get their slots in two processes."""
    cases = {system: partial(_drain, system, 10_000, **stack) for system in (STOCK, OURS)}
    for peer in ("Oban", "PgQueuer"):
        cases[peer] = partial(_drain, peer, size, **stack)
        cases[f"{peer}, in two processes"] = partial(_drain, peer, size, processes=2, **stack)
    rates = alternate(options.runs, cases)
    table(title, rates, "jobs/s", STOCK)
    best = max(rate for name, rate in rates.items() if name not in (STOCK, OURS))
    print(f"  {OURS} makes {rates[OURS] / best:.2f} of the best durable peer's rate\n")
    return rates


def drain(options):
    rates = _beside_the_fastest(options, "Empty jobs, 2 ms commits, 4 slots", 2000, slow=True)
    if options.chart:
        title = "Empty jobs a second, with 4 slots and 2 ms commits"
        options.chart.write_text(chart(title, rates, OURS))


def drain_16(options):
    _beside_the_fastest(options, "Empty jobs, 2 ms commits, 16 slots", 4000, slow=True, slots=16)


def drain_10ms(options):
    rates = _pair(options.runs, _drain, 2000, 0.01, slow=True)
    table("10 ms jobs, 2 ms commits, 4 slots", rates, "jobs/s", STOCK)


def drain_fast_disk(options):
    _beside_the_fastest(options, "Empty jobs, this machine's commits, 4 slots", 4000)


def other_peers(options):
    cases = {name: partial(_drain, name, 1000, slow=True) for name in ("relier", RESULTS)}
    for name in ("Procrastinate", "DBOS"):
        cases[name] = partial(_drain, name, 1000, slow=True, processes=2)
    table("Empty jobs, 2 ms commits, 4 slots", alternate(options.runs, cases), "jobs/s")


def connections(options):
    """Sampled while jobs succeed, fail, give up and lead to others."""
    with Rig(OURS, slots=16) as rig:
        rig.step("fill_mixed", 300)
        rig.worker()
        others = "datname = current_database() AND backend_type = 'client backend'"
        counts = []

        def all_ended():
            counts.append(rig.sql(f"SELECT count(*) - 1 FROM pg_stat_activity WHERE {others}")[0])
            return rig.sql("SELECT count(*) FROM celery_reliable_job WHERE phase < 7") == (0,)

        wait_for(all_ended, 120)
    table("A worker with 16 slots", {"most connections": max(counts)}, "")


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


def atomic(options):
    def rate(system, count, **config):
        with Rig(system, **config) as rig:
            rig.sql("CREATE TABLE entry (number int)")
            return rig.drain(count, task="writing")

    for title, slow in (("2 ms commits", True), ("this machine's commits", False)):
        kept = {
            "plain job": partial(_drain, OURS, 5000, slow=slow),
            "AtomicTask": partial(rate, OURS, 3000, slow=slow, conn_max_age=600),
        }
        rates = alternate(options.runs, kept)
        table(f"One insert, CONN_MAX_AGE set, {title}", rates, "jobs/s", "plain job")
        rates = _pair(options.runs, rate, 800, slow=slow)
        table(f"One insert, default settings, {title}", rates, "jobs/s", STOCK)
