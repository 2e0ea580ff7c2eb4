"""The console's pages over two million jobs, and what open pages cost a worker."""

import json
import time
from functools import partial

from tests.harness.waiting import wait_for

from .report import alternate, table
from .rig import OURS, Rig
from .scale import JOBS, copy_jobs, grow

LIVE = ["overview/", "queues/", "workers/", "tasks/", "tasks/?window=day"]
STATES = "pending waiting scheduled retrying held paused sleeping awaiting_event running"
STATES += " succeeded gave_up cancelled sent"
QUERIES = [
    *(f"state={state}" for state in STATES.split()),
    *("task=task3", "task=rare", "queue=celery", "queue=rare", "p=200"),
    *("enqueued=1d", "enqueued=over-7d", "ended=1h", "ended=1d", "ended=over-7d"),
    *("state=gave_up&ended=1d", "state=gave_up&task=task3", "state=pending&task=rare"),
    *("state=succeeded&queue=celery", "state=waiting&queue=backlog", "state=waiting&queue=celery"),
    *("state=succeeded&queue=backlog", "state=succeeded&enqueued=over-7d", "task=task3&ended=1h"),
    *("state=running&worker=w", "state=gave_up&task=task3&error=Error3", "error=Error3"),
    *("q=no-such-key", "q=task3", "q=rare", "q=refused", "q=Error3", "q=ask", "q=r", "tag=none"),
]


def _add_history(rig):
    """A million of them ended in the last day."""
    grow(rig, 670_000, 180_000)
    copy_jobs(rig, 10**6, "succeeded", 7, "now() - n * interval '1 day' / 1000000")
    copy_jobs(rig, 20_000, "gave_up", 8, "now() - n * interval '1 minute'")
    rig.sql(f"UPDATE {JOBS} SET reason = 'exhausted' WHERE phase = 8")
    copy_jobs(rig, 5, "succeeded", 7, "now() - interval '13 days'", "'rare'", "'rare'")
    copy_jobs(rig, 20_000, "pending", 1, "now() + interval '9 hours' + n * interval '1 second'")
    rig.sql(f"""
        UPDATE {JOBS} SET started_at = now(), attempts = 1
        WHERE phase = 1 AND wake_at < now() + interval '20 hours'
    """)
    rig.sql(f"""
        INSERT INTO celery_reliable_attempt (job, task, number, worker, finished_at, outcome,
                                             error, error_class, place, traceback)
        SELECT number, task, n, 'w', coalesce(finished_at, now() - random() * interval '1 hour'),
               'failed', 'Error' || number % 7 || ': the vendor refused order ' || number,
               'Error' || number % 7, 'shop/tasks.py:' || number % 3 || ' in charge',
               repeat('x', 1500)
        FROM {JOBS}, generate_series(1, 6) n
        WHERE phase = 8 OR (phase = 1 AND attempts = 1 AND n = 1)
    """)
    rig.sql("VACUUM ANALYZE")
    table("A sweeper's first figures", {"of a million jobs": rig.step("sum_up")}, "s")


def _drain(rig, pages):
    if pages:
        browser = rig.start("benchmarks.steps", "keep_open", json.dumps([pages]))
        wait_for(lambda: browser.output.count("open") >= len(pages))
    return rig.drain(30_000)


def admin(options):
    with Rig(OURS, admin=True, results=True) as rig:
        _add_history(rig)
        member = rig.step("add_chord", 10_000)
        copy_jobs(rig, 100_000, "pending", 2, "now() - n * interval '10 ms'", queue="'backlog'")
        rig.step("add_schedules", 1000, int(time.time()) + 86400)
        rig.sql("VACUUM ANALYZE")
        (failed,) = rig.sql(f"SELECT id FROM {JOBS} WHERE phase = 8 LIMIT 1")
        pages = [*LIVE, "errors/", "errors/?since=1h", "schedule/", "job/"]
        pages += [f"job/{job}/change/" for job in (failed, member)]
        pages += [f"job/?{query}" for query in (*QUERIES, f"q={failed}", f"q={failed[:8]}")]
        table("Admin pages with two million jobs", rig.step("admin_pages", pages), "ms")

        rig.sql(f"DELETE FROM {JOBS} WHERE phase = 2")
        rig.sql("DELETE FROM celery_reliable_schedule")
        rig.broker.flush()
        rig.sql("VACUUM ANALYZE")
        rig.sql("CHECKPOINT")
        cases = {"no page": partial(_drain, rig, []), "five pages": partial(_drain, rig, LIVE)}
        table("Drain rate beside open pages", alternate(options.runs, cases), "jobs/s", "no page")
