"""A running job's progress, and its result where there is no result backend."""

import pytest
from celery import exceptions, group

from celery_reliable import GiveUp, operations
from tests.harness.waiting import wait_for
from tests.project.shop import resumable, tasks
from tests.project.shop.journal import notes
from tests.site import ended, get, job, outcomes, started

from .resuming import SET_UP, on, reached, start, written

NOTING_WRITES = """
from celery_reliable.resuming.stores import LedgerStore
from tests.project.shop.journal import note
def noting(write):
    return lambda self, *given: (note("write", str(self.fence.number)), write(self, *given))[1]
LedgerStore.report = noting(LedgerStore.report)
LedgerStore.report_with_body = noting(LedgerStore.report_with_body)
"""
REPEATABLE_READ = {"postgresql": 3, "mariadb": "repeatable read"}
TOTAL = 50_000


@on("postgresql prefork", "mariadb gevent", "sqlite threads")
def test_readers_see_progress_that_takes_few_writes(site, database_kind, pool):
    database = dict(site.settings["DATABASES"]["default"])
    if level := REPEATABLE_READ.get(database_kind):
        database["OPTIONS"] = {"isolation_level": level}
    start(site, pool, prelude=SET_UP + NOTING_WRITES, DATABASES={"default": database})

    def follow(task, name, is_seen):
        result = task.delay(name, TOTAL)
        started(name)
        if is_seen:  # the body never pauses
            wait_for(lambda: (seen := job(result).progress) and seen.note == "counting")
        site.open_gate(name)
        reached(name, "silent")
        if is_seen:
            wait_for(lambda: job(result).progress == (1000, TOTAL, "silent"))
            assert result.info == {"done": 1000, "total": TOTAL, "note": "silent"}
        else:
            assert job(result).progress is None
        assert written() == ["plain"]
        site.open_gate(f"{name}-end")
        row = ended(result)
        assert (row.progress, outcomes(row)) == ((TOTAL, TOTAL, "last"), ["succeeded"])
        seconds = notes("end", name)[0]["at"] - started(name)["at"]
        assert 0 < len(notes("write", str(row.number))) <= 3 + 6 * seconds

    follow(resumable.reporting, "plain", True)
    # SQLite has one writer, which is the task's transaction.
    follow(resumable.reporting_atomically, "atomic", database_kind != "sqlite")
    assert written() == ["atomic", "plain"]


@on("postgresql prefork", "sqlite solo")
def test_with_no_result_backend_a_result_reads_the_ledger(site, pool):
    result = tasks.work.delay("a", "wait+progress+wait:end")
    assert (result.state, result.info) == ("PENDING", None)
    worker = start(site, pool, CELERY_RELIABLE_MAX_MESSAGE_BYTES=280_000)
    started("a")
    assert (result.state, result.ready()) == ("STARTED", False)
    site.open_gate("a")
    wait_for(lambda: (result.state, result.info) == ("PROGRESS", {"done": 1}))
    with pytest.raises(exceptions.TimeoutError):
        result.get(timeout=0.05)
    site.open_gate("end")
    assert (get(result), result.state, result.info) == ("a", "SUCCESS", "a")
    assert site.app.AsyncResult(result.id).get(timeout=30) == job(result).result == "a"

    with pytest.raises(ValueError, match="boom"):
        get(failed := tasks.work.delay("failed", "fail"))
    assert (failed.state, job(failed).attempts) == ("FAILURE", 3)
    assert "in perform" in failed.traceback
    with pytest.raises(GiveUp, match="no such card"):
        get(tasks.work.delay("declined", "give_up"))
    later = tasks.patient.delay("later", "fail")
    wait_for(lambda: later.state == "RETRY")
    operations.cancel(later.id)
    with pytest.raises(exceptions.TaskRevokedError):
        get(later)

    for task in (tasks.unserialisable, resumable.oversized):
        assert (get(unkept := task.delay()), outcomes(unkept)) == (None, ["succeeded"])
        assert f"A value of {task.name} is not kept" in worker.output

    assert get((tasks.add.s(1, 2, "fail ok") | tasks.add.s(3) | tasks.atomic_add.s(4))()) == 10
    assert get(group(tasks.add.s(10, n) for n in (5, 6, 7))()) == [15, 16, 17]
    with pytest.raises(GiveUp, match="no such card"):
        get((tasks.add.s(1, 8, "give_up") | tasks.add.s(9))())
