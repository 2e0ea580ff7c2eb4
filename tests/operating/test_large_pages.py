"""No page reads the whole history. Counted in the server."""

import pytest

from celery_reliable.metrics import metrics_view
from celery_reliable.reports.waits import WAITS
from tests.operating.commands import run
from tests.operating.pages import ERRORS, JOBS, OVERVIEW, QUEUES, TASKS, WORKERS, job_page
from tests.operating.rows import add_jobs, ago, ended_as
from tests.workers.test_large_table import DOUBLINGS, HISTORY, analyse, rows_read, sql

COPIED = "task, queue, message, stored_rules, state, phase"
TIMES = ("enqueued_at", "finished_at", "wake_at")


@pytest.mark.databases("postgresql", "mariadb")
def test_a_long_history_is_never_read(db, staff, monkeypatch):
    monkeypatch.setattr("celery_reliable.admin.jobs.COUNT_CAP", 200)
    monkeypatch.setattr("celery_reliable.reports.overview.COUNT_CAP", 200)
    db.reconnect()
    add_jobs("0", **ended_as("succeeded", ago(days=8)))
    for step in range(DOUBLINGS):
        earlier = ", ".join(f"{time} - INTERVAL '{2**step}' SECOND" for time in TIMES)
        sql(f"""
            INSERT INTO celery_reliable_job (id, {COPIED}, {", ".join(TIMES)})
            SELECT CONCAT(id, '-{step}'), {COPIED}, {earlier} FROM celery_reliable_job
        """)
    add_jobs("lately", **ended_as("gave_up") | {"enqueued_at": ago(days=30)})
    analyse()
    client, before = staff(), rows_read(db)
    for address in (OVERVIEW, JOBS, job_page("lately"), f"{JOBS}?state=gave_up&ended=1h"):
        assert client.get(address).status_code == 200
    for query in ("ended=1h", "ended=over-7d", "enqueued=1h", "task=shop.echo", "state=succeeded"):
        assert client.get(f"{JOBS}?{query}").status_code == 200
    for address in (QUEUES, WORKERS, ERRORS, f"{TASKS}?window=day"):
        assert client.get(address).status_code == 200
    for query in (*(f"state={it}" for it in WAITS), "q=late", "q=ECHO", "q=no such", "error=Oops"):
        assert client.get(f"{JOBS}?{query}").status_code == 200
    assert [row["id"] for row in run("jobs", "list", "--since", "2h", "--json")] == ["lately"]
    metrics_view(None)
    assert rows_read(db) - before < HISTORY / 2
