"""Large tables, large bursts, and a long life."""

import time
from functools import partial

from tests.harness.waiting import wait_for

from .report import alternate, table
from .rig import OURS, Rig, megabytes

JOBS = "celery_reliable_job"


def copy_jobs(rig, count, state, phase, time, task="'task' || n % 20", queue="'celery'"):
    """Add rows with the message and rules of a real job. `time` is SQL in terms of `n`."""
    ended = "NULL::timestamptz" if state == "pending" else time
    rig.sql(f"""
        INSERT INTO {JOBS} (id, task, queue, message, stored_rules, state, phase, attempts,
                            enqueued_at, due_at, wake_at, started_at, finished_at)
        SELECT to_hex((extract(epoch FROM least({time}, now())) * 1000)::bigint)
                   || md5(random()::text)::char(25),
               {task}, {queue}, message, stored_rules, '{state}', {phase},
               {int(state != "pending")},
               least({time}, now()), {time}, {time}, {ended}, {ended}
        FROM (SELECT message, stored_rules FROM {JOBS} WHERE task = 'job' LIMIT 1) job,
             generate_series({count}, 1, -1) n
    """)


def grow(rig, finished, waiting):
    rig.step("fill", "job", 1, 0, {"countdown": 10**7})
    copy_jobs(rig, finished, "succeeded", 7, f"now() - n * interval '13 days' / {finished or 1}")
    copy_jobs(rig, waiting, "pending", 1, "now() + interval '1 day' + n * interval '1 second'")
    rig.sql("VACUUM ANALYZE")
    rig.sql("CHECKPOINT")


def large_table(options):
    def purge(rig):
        copy_jobs(
            rig, 20_000, "succeeded", 7, "now() - interval '20 days' - n * interval '1 second'"
        )
        return rig.step("purge_rate")

    def sweep(rig):
        rate = rig.step("sweep_rate", 20_000)
        rig.sql(f"DELETE FROM {JOBS} WHERE queue = 'swept'")
        rig.broker.flush()
        return rate

    def scanned(rig):
        return rig.sql(f"SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = '{JOBS}'")[0]

    with Rig(OURS) as empty, Rig(OURS) as large:
        grow(empty, 0, 0), grow(large, 5_000_000, 1_000_000)
        before = scanned(large)
        for title, measure in (
            ("Drain", lambda rig: rig.drain(10_000)),
            ("Sweep", sweep),
            ("Purge", purge),
        ):
            cases = {"empty": partial(measure, empty), "six million jobs": partial(measure, large)}
            table(f"{title} rate by table size", alternate(options.runs, cases), "jobs/s", "empty")
        table("Six million jobs", {"rows read by scan": scanned(large) - before}, "")


def bursts(options):
    """A worker runs one long job, while its sweeper publishes 100,000 to another queue."""
    count = 100_000
    with Rig(OURS) as rig:
        rig.step("fill", "job", count, 0, {"countdown": 10**6, "queue": "other"})
        worker = rig.idle_worker()
        rig.step("fill", "job", 1, 10**4)
        left = "SELECT extract(epoch FROM until - now())::float FROM celery_reliable_lease"
        wait_for(lambda: rig.sql(left))
        for title, trigger in (
            (
                "due",
                lambda: rig.sql(
                    f"UPDATE {JOBS} SET wake_at = now(), due_at = now() WHERE phase = 1"
                ),
            ),
            ("lost", rig.broker.flush),
        ):
            trigger()
            began, memory, lease = time.monotonic(), [megabytes(worker.pid)], []
            while rig.broker.depth("other") < count:
                memory.append(megabytes(worker.pid))
                lease.append(rig.sql(left)[0])
                time.sleep(0.1)
            figures = {
                "seconds until all are on the broker": time.monotonic() - began,
                "MB before": memory[0],
                "MB at most": max(memory),
                "least of the 15 s lease that was left, in seconds": min(lease),
            }
            table(f"100,000 jobs {title} at once", figures, "")


def soak(options):
    with Rig(OURS) as rig:
        worker, figures = rig.idle_worker(), {}
        position = "SELECT pg_current_wal_lsn() - '0/0'"
        (logged,) = rig.sql(position)
        for done in range(50_000, 500_001, 50_000):
            rig.step("fill", "job", 50_000)
            rig.rate(done, 600)
            (connections,) = rig.sql(
                "SELECT count(*) - 1 FROM pg_stat_activity "
                "WHERE datname = current_database() AND backend_type = 'client backend'"
            )
            figures[f"after {done:,} jobs, with {connections} connections"] = megabytes(
                *worker.family()
            )
        table("One worker's five processes", figures, "MB")
        sizes = {
            "written ahead": float(rig.sql(position)[0] - logged),
            "of table and indexes": rig.sql(f"SELECT pg_total_relation_size('{JOBS}')")[0],
        }
        table("For each job", {name: size / 500_000 for name, size in sizes.items()}, "bytes")
