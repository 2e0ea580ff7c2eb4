"""Steps, loops, progress, sleeps and events."""

import time
from functools import partial

from tests.harness.waiting import wait_for

from .flow_control import DISKS, LARGE
from .report import alternate, table
from .rig import OURS, Rig

_STEPS, _SUSPENDED = 2000, 4000


def _noted(rig, task, argument, count=1):
    """What the body of one job has measured."""
    rig.step("fill", task, 1, argument)
    rig.worker()
    wait_for(lambda: len(rig.marks()) >= count, 300, interval=0.5)
    return rig.marks()


def _step_rate(system, slow):
    with Rig(system, slow=slow) as rig:
        if system == OURS:
            return _noted(rig, "stepping", _STEPS)[0]
        rig.run("benchmarks.peers.dbos", "steps", _STEPS)
        return rig.marks()[0]


def steps(options):
    for title, slow in DISKS:
        cases = {system: partial(_step_rate, system, slow) for system in ("DBOS", OURS)}
        table(f"Steps of one job, {title}", alternate(options.runs, cases), "steps/s", "DBOS")
    with Rig(OURS) as rig:
        table("Resuming", {"past 1,000 steps": _noted(rig, "replaying", 1000)[0]}, "ms")


def _overhead(how):
    with Rig(OURS, slow=True) as rig:
        rig.step("fill", "job", 5000, 0, {"queue": "unread"})
        return _noted(rig, "looping", how)[0]


def loops(options):
    cases = {how: partial(_overhead, how) for how in ("queryset", "sequence", "progress")}
    table("Added to a 1 ms item, 2 ms commits", alternate(options.runs, cases), "%")
    with Rig(OURS) as rig:
        rows = "SELECT 0, n, md5(n::text), '' FROM generate_series(1, 1000000) n"
        rig.sql(f"INSERT INTO celery_reliable_tag (job, text, digest, scope) {rows}")
        rig.sql("ANALYZE")
        began, sizes = time.monotonic(), _noted(rig, "long_loop", 0, 10)
        table("A million rows", {"with the worker's start": time.monotonic() - began}, "s")
        table("Its process, at each 100,000", {"least": sizes[0], "most": sizes[-1]}, "MB")


def _calls(django_tasks, *, drained=False):
    with Rig(OURS, django_tasks=django_tasks) as rig:
        enqueued = rig.step("enqueue_rate", 5000, False)
        if not drained:
            return enqueued
        rig.worker()
        return rig.rate(5000)


def django_tasks(options):
    ways = {"delay()": None, "Django's enqueue()": "plain"}
    cases = {name: partial(_calls, way) for name, way in ways.items()}
    table("Enqueued one at a time", alternate(options.runs, cases), "jobs/s", "delay()")
    ways["with a receiver of task_finished"] = "watched"
    cases = {name: partial(_calls, way, drained=True) for name, way in ways.items()}
    table("Drained", alternate(options.runs, cases), "jobs/s", "delay()")


def _multiply(rig, times):
    """Add copies of every job, which wait for other events. So they are never sent."""
    shift = "n * 1000000"  # past the numbers that are given out meanwhile
    child = f"'id', r.id + {shift}, 'job', r.job + {shift}"
    for name, changes in (
        ("job", f"'number', r.number + {shift}, 'id', r.id || n"),
        ("step", child),
        ("key", f"{child}, 'gate', md5(n || ' ' || r.id)"),
    ):
        rows = f"celery_reliable_{name}"
        (columns,) = rig.sql(f"""SELECT array_agg(column_name::text) FROM information_schema.columns
            WHERE table_name = '{rows}' AND is_generated = 'NEVER'""")
        rig.sql(f"""INSERT INTO {rows} ({", ".join(columns)}) SELECT copy.{", copy.".join(columns)}
            FROM {rows} r, generate_series(1, {times - 1}) n,
                 jsonb_populate_record(r, jsonb_build_object({changes})) copy""")
    rig.sql("VACUUM ANALYZE")


def suspended(options):
    """Half of them sleep, and half wait for one event."""
    busy = """SELECT 1 FROM celery_reliable_job WHERE phase IN (2, 3)
        OR phase = 1 AND wake_at <= now()
        UNION ALL SELECT 1 FROM celery_reliable_key WHERE look_at IS NOT NULL LIMIT 1"""
    with Rig(OURS) as rig:
        passes = {"no jobs": rig.step("idle_pass")}
        rig.step("fill", "suspended", _SUSPENDED)
        began = time.monotonic()
        rig.worker()
        wait_for(lambda: not rig.sql(busy), 300, interval=0.5)
        rates = {"suspended": _SUSPENDED / (time.monotonic() - began)}
        _multiply(rig, LARGE // _SUSPENDED)
        passes[f"{LARGE:,} sleep or wait"] = rig.step("idle_pass")
        print(f"  {rig.broker.depth('celery')} messages are on the broker")
        rig.step("send_event", "go")
        rates["woken by one event, and finished"] = rig.rate(_SUSPENDED // 2)
    table("An idle sweeper's pass", passes, "ms")
    table("Jobs, this machine's commits", rates, "jobs/s")
