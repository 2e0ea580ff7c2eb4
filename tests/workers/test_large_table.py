"""No query walks the history, whatever the planner's statistics say. Counted in the server."""

from datetime import timedelta

import pytest
from celery import chain
from django.conf import settings
from django.db import connection

from celery_reliable import operations, send_event
from celery_reliable.ledger import looks
from celery_reliable.models import FormerId, Job, Schedule, Step
from tests.harness.waiting import wait_for
from tests.project.shop import flow, resumable, tasks
from tests.site import ended, started
from tests.workers.resuming import suspended

DOUBLINGS = 14
HISTORY = 2**DOUBLINGS
#: Each table's columns, and what a copy has in them. Its numbers go down, out of the way.
COPIED = {
    "celery_reliable_job": {
        "id": "CONCAT('0', id, '-{n}')",
        "number": "number - {n}",
        "": "task, queue, message, stored_rules, state, phase, kinds, schedule_id, enqueued_at, "
        "due_at, wake_at, started_at, finished_at, worker, token",
    },
    "celery_reliable_attempt": {
        "job": "job - {n}",
        "": "task, number, worker, outcome, error, traceback",
    },
    "celery_reliable_key": {"job": "job - {n}", "": "kind, text, digest, gate"},
    "celery_reliable_step": {"job": "job - {n}", "": "digest, kind, name, token"},
    "celery_reliable_formerid": {"job": "job - {n}", "task_id": "CONCAT(task_id, '-{n}')"},
}


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def analyse():
    for table in COPIED:
        sql(f"ANALYZE {'TABLE ' * (connection.vendor == 'mysql')}{table}")


def rows_read(site):
    if connection.vendor == "mysql":
        # Entries that are passed over inside an index count only as `icp_attempts`.
        names = "Handler_(read.*(next|prev)|icp_attempts)"
        counts = sql(f"SHOW GLOBAL STATUS WHERE Variable_name RLIKE '{names}'")
        return sum(int(count) for _, count in counts)
    site.reconnect()  # a session reports its counts as it ends
    wait_for(lambda: not site.sessions())
    return sql(f"""
        SELECT sum(seq_tup_read + (
            SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid))
        FROM pg_stat_user_tables t WHERE relname IN {tuple(COPIED)}
    """)[0][0]


@pytest.mark.parametrize(
    ("database_kind", "statistics"),
    [
        ("postgresql", "fresh"),
        ("postgresql", "emptied"),
        pytest.param("postgresql", "stale", marks=pytest.mark.repeat),
        pytest.param("mariadb", "fresh", marks=pytest.mark.repeat),
        pytest.param("mariadb", "stale", marks=pytest.mark.repeat),
    ],
)
def test_a_long_history_is_never_read(site, statistics):
    site.configure(CELERY_IMPORTS=[*settings.CELERY_IMPORTS, flow.__name__, resumable.__name__])
    for table in COPIED:  # what earlier tests have deleted is still in the indexes, and would count
        sql(f"TRUNCATE {table}")
    site.reconnect()  # so that this session, too, is one that `rows_read` waits for
    schedule = Schedule.objects.create(
        name="s", task="shop.echo", every=0.5, overlap="skip", enabled=False
    )
    worker = site.worker()
    ended(tasks.guarded_line.apply_async(("old", "fail ok", "k", "h"), task_id="0"))
    wait_for(lambda: not looks.marked().exists())
    worker.kill()
    # Recovery rightly reads what ended in the seconds around a crash, so make this older.
    earlier = site.began - timedelta(hours=1)
    Job.objects.update(schedule=schedule, number=-1, wake_at=earlier, finished_at=earlier)
    Step.objects.create(job_id=-1, digest="d", kind="step", name="s", token="t")
    FormerId.objects.create(job_id=-1, task_id="former")
    for table in list(COPIED)[1:]:
        sql(f"UPDATE {table} SET job = -1")
    analyse()
    for step in range(DOUBLINGS):
        for table, columns in COPIED.items():
            names = ", ".join(name or value for name, value in columns.items())
            copies = ", ".join(columns.values()).format(n=2**step)
            sql(f"INSERT INTO {table} ({names}) SELECT {copies} FROM {table}")
    if statistics == "fresh":
        analyse()
    elif statistics == "emptied":  # as after a purge: one row in all those pages, so scans are free
        sizes = "reltuples = 1, relpages = pg_relation_size(oid) / 8192"
        sql(f"UPDATE pg_class SET {sizes} WHERE relname IN {tuple(COPIED)}")
    before = rows_read(site)

    processes = [site.worker(), site.beat()]
    operations.set_enabled(Schedule.objects.all(), True)
    operations.pause(key="other")
    hung = tasks.work.delay("hung", "wait ok")
    started("hung")
    processes[0].kill()
    lost = tasks.work.delay("lost")
    site.broker.flush(site.queue)
    processes.append(site.worker())
    failing = tasks.keyed.delay("hook-dies", "fail", "key")
    waiting = resumable.waiting_in_line.delay("w", "paid", key=1, line=1)
    suspended(waiting)
    send_event("paid")
    for result in [
        *(waiting, resumable.waiting.delay("s", seconds=0.1), resumable.stepping.delay("steps")),
        tasks.paging.delay(1, 1),
        *(hung, lost, tasks.keyed.delay("a", key=1), tasks.keyed.delay("a", key=1)),
        *(tasks.guarded_line.delay(f"n{n}", "fail fail ok", "k", "h") for n in range(2)),
        tasks.ordered.delay("alone", "snooze die ok", 1),
        *(flow.export.delay(f"e{n}", "ok" if n else "fail ok", 1, "v") for n in range(12)),
        *(flow.debounced_single.delay("d", key=1, host=host) for host in "ab"),
        chain(tasks.add.s(1, 1), tasks.atomic_add.s(1))(),
    ]:
        ended(result)
    ended(failing, "gave_up")
    operations.retry(failing.id)
    ended(tasks.work.apply_async(("late",), countdown=60, expires=0.1), "cancelled")
    wait_for(lambda: Schedule.objects.get().last_fired_at)
    for process in processes:
        process.kill()
    assert rows_read(site) - before < HISTORY / 2
