"""The admin acts on exactly the jobs that were confirmed, in the condition they were in."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Barrier

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.core.management import CommandError, call_command
from django.db import connection, connections
from django.test import Client
from django.test.utils import CaptureQueriesContext

from celery_reliable import operations, testing
from celery_reliable.broker import sending
from celery_reliable.models import Intervention, Job
from tests.harness.waiting import wait_for
from tests.operating.commands import run
from tests.operating.pages import ask, confirm, job_page, text
from tests.operating.rows import add_jobs, ago, ended_as, numbered
from tests.project.shop import tasks
from tests.site import job, runs


@pytest.fixture(autouse=True)
def no_broker(db):
    with testing.no_broker():
        yield


@pytest.mark.databases
def test_jobs_that_come_to_match_are_left_alone(staff):
    add_jobs("a", "b", **ended_as("gave_up"))
    add_jobs("later", enqueued_at=ago(days=9))
    client = staff()
    question = ask(client, "remove", "state=gave_up")
    assert "Delete 2 jobs?" in text(question)
    Job.objects.filter(id="later").update(**ended_as("gave_up"))
    assert "2 jobs deleted" in text(confirm(client, question))
    assert Job.objects.get().id == "later"


@pytest.mark.databases
def test_jobs_are_retried_in_the_order_of_their_calls(staff, monkeypatch):
    results = [tasks.ordered_once.delay("first", "fail", key=1)]
    results += tasks.ordered_once.delay_many([(f"n{n}", "fail", 1) for n in range(9)])
    client, published = staff(), []
    for retry in (
        lambda: confirm(client, ask(client, "retry", "state=gave_up")),
        lambda: run("jobs", "retry", "--all"),
    ):
        testing.drain()
        with monkeypatch.context() as patch:
            patch.setattr(sending, "after_change", lambda _, *jobs: published.extend(jobs))
            retry()
    assert [job.id for job in published] == [result.id for result in results] * 2


@pytest.mark.databases
def test_many_jobs_are_cancelled_and_retried_in_a_few_statements(monkeypatch):
    monkeypatch.setattr(operations, "_PAGE", 40)
    tasks.keyed.delay_many((f"keyed{n}", "ok", n) for n in range(20))
    ordered = tasks.ordered.delay_many((f"ordered{n}", "ok", 1) for n in range(20))
    for action, state in ((operations.cancel, "cancelled"), (operations.retry, "pending")):
        with CaptureQueriesContext(connection) as queries:
            summary = operations.for_each(action, Job.objects.all(), by="ops")
        assert (summary.done, Job.objects.filter(state=state).count()) == (40, 40)
        assert len([each for each in queries if "celery_reliable_inbox" not in each["sql"]]) < 30
    assert Intervention.objects.filter(made_by="ops").count() == 80
    assert tasks.keyed.delay("again", key=7).duplicate
    ran = [row.id for row in testing.drain() if row.task == tasks.ordered.name]
    assert ran == [result.id for result in ordered]


def test_a_refusal_stops_no_other_job_and_a_large_change_is_left_to_the_sweeper(monkeypatch):
    monkeypatch.setattr(operations, "_PAGE", 8)
    ids = [each.id for each in tasks.keyed.delay_many((f"n{n}", "ok", n) for n in range(12))]
    operations.for_each(operations.cancel, Job.objects.exclude(id=ids[2]))
    usurper = tasks.keyed.delay("usurper", key=9).id
    summary = operations.for_each(operations.retry, Job.objects.exclude(id=usurper))
    assert (summary.done, list(summary.reasons)) == (10, [ids[2], ids[9]])
    assert usurper in summary.reasons[ids[9]]
    testing.drain()
    assert Job.objects.exclude(state="succeeded").get().id == ids[9]


@contextmanager
def cancelling_three_behind(db, lock, row, dry_run=False):
    """Gives the session whose lock the cancel is waiting for. All three are done afterwards."""
    waiters = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"

    def cancel_all():
        try:
            return operations.for_each(operations.cancel, Job.objects.all(), dry_run=dry_run).done
        finally:
            connections.close_all()

    with (
        ThreadPoolExecutor() as pool,
        db.database.connect(connection.settings_dict["NAME"]) as other,
    ):
        with other.transaction():
            other.execute(lock, [row])
            done = pool.submit(cancel_all)
            wait_for(lambda: other.execute(waiters).fetchone())
            yield other
        assert done.result() == 3


def test_waiting_for_one_locked_job_locks_no_other(db):
    oldest, locked, newest = (each.id for each in tasks.echo.delay_many([()] * 3))
    lock = "SELECT state FROM celery_reliable_job WHERE id = %s FOR UPDATE NOWAIT"
    with cancelling_three_behind(db, lock, locked) as other:
        states = [other.execute(lock, [each]).fetchone()[0] for each in (oldest, newest)]
    assert states == ["pending", "cancelled"]


@pytest.mark.parametrize("dry_run", [False, True])
def test_waiting_for_one_locked_key_locks_no_other_job(db, dry_run):
    calls = tasks.keyed.delay_many((f"n{n}", "ok", n) for n in range(3))
    oldest, locked, _ = (job(each).number for each in calls)
    free = "SELECT 1 FROM celery_reliable_job WHERE number = %s FOR UPDATE SKIP LOCKED"
    lock = "SELECT 1 FROM celery_reliable_key WHERE job = %s FOR UPDATE"
    with cancelling_three_behind(db, lock, locked, dry_run) as other:
        wait_for(lambda: other.execute(free, [oldest]).fetchone(), 5)


def test_an_action_may_be_any_callable():
    @dataclass
    class Noting:  # which cannot be hashed
        ids: list

        def __call__(self, job_id):
            self.ids.append(job_id)

    add_jobs("a", "b")
    summary = operations.for_each(action := Noting([]), Job.objects.all())
    assert (summary.done, action.ids) == (2, ["b", "a"])


def test_a_dry_run_counts_one_retry_for_one_key(capsys):
    for _ in range(3):
        tasks.keyed.delay("a", "give_up", key=1)
        testing.drain()
    for arguments, said in ((["--dry-run"], "1 job would be retried"), ([], "1 job retried")):
        with pytest.raises(CommandError, match="2 refused"):
            call_command("reliable_jobs", "retry", "--all", *arguments)
        assert said in capsys.readouterr().out


def test_jobs_that_stop_matching_are_acted_on(staff, monkeypatch):
    add_jobs(*numbered("j", 3), **ended_as("succeeded"))
    monkeypatch.setattr(admin.site.get_model_admin(Job), "list_per_page", 2)
    client = staff()
    question = ask(client, "remove", "queue=q&p=2")
    Job.objects.update(queue="other")  # as a window of time moves on
    assert "3 jobs deleted" in text(confirm(client, question))


@pytest.mark.databases
def test_the_question_counts_only_jobs_that_can_be_retried(staff):
    for key in ("twice", "twice", "taken"):
        tasks.keyed.delay(key, "give_up", key=key)
        testing.drain()
    holder = tasks.keyed.delay("holder", key="taken")
    add_jobs("bad", **ended_as("gave_up"), reason="bad_call")
    add_jobs("id~0", **ended_as("gave_up"), former_id="id")
    add_jobs("fine", **ended_as("gave_up"))
    client = staff()
    for job_id, offered in {"bad": False, "id~0": False, "fine": True}.items():
        assert (b'value="retry_jobs"' in client.get(job_page(job_id)).content) == offered
    question = ask(client, "retry")
    assert "Retry 2 jobs?" in text(question)
    assert "5 other jobs cannot be retried" in text(question)
    assert f"belongs to job {holder.id}" in text(question)
    answer = text(confirm(client, question))
    assert ("2 jobs retried" in answer, "not retried" in answer) == (True, False)
    assert "Yes, " not in text(ask(client, "retry", ids=["bad"]))


def test_a_replaced_job_is_counted_once_when_deleted_with_its_replacement(staff):
    add_jobs("id~0", **ended_as("succeeded"), former_id="id", reason="replaced")
    add_jobs("id", **ended_as("succeeded"), revision=1)
    client = staff()
    assert "2 jobs deleted" in text(confirm(client, ask(client, "remove")))


@pytest.mark.databases
@pytest.mark.parametrize(("action", "script"), [("retry", "give_up"), ("run", "retry:3600")])
def test_a_second_click_does_nothing_after_the_job_ran_again(staff, action, script):
    result = tasks.work.delay("a", script)
    testing.drain()
    client = staff()
    question = ask(client, action, ids=[result.id])
    confirm(client, question)
    testing.drain()
    answer = text(confirm(client, question))
    testing.drain()
    assert (runs("a"), LogEntry.objects.count()) == (2, 1)
    assert "changed after you were asked" in answer


def test_cancel_follows_a_job_through_its_attempts_but_not_through_a_retry(staff):
    result = tasks.work.delay("polling", "retry:3600")
    client = staff()
    question = ask(client, "cancel")
    testing.drain()
    assert "1 job cancelled" in text(confirm(client, question))
    for _ in range(2):
        operations.retry(result.id)
        confirm(client, question)
        assert job(result).state == "pending"
        question = ask(client, "cancel")
        confirm(client, question)


@pytest.mark.databases
def test_of_two_submits_at_once_one_acts(staff):
    add_jobs(*numbered("j", 10), due_at=ago(hours=-1), wake_at=ago(hours=-1))
    client, together = staff(), Barrier(2)
    question = ask(client, "run")

    def submit(_):
        tab = Client()
        tab.cookies.update(client.cookies)
        together.wait(10)
        try:
            confirm(tab, question)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(submit, range(2)))
    assert sorted(LogEntry.objects.values_list("object_id", flat=True)) == numbered("j", 10)


def test_more_jobs_than_a_form_may_have_fields_fit_in_a_request(db, staff):
    add_jobs(*(secrets.token_hex(18) for _ in range(1100)), **ended_as("succeeded"))
    client = staff()
    question = ask(client, "remove")
    assert "Delete 1,100 jobs?" in text(question)
    assert question.content.count(b"<input") < 20
    assert len(question.content) < 100_000
    db.configure(DATA_UPLOAD_MAX_MEMORY_SIZE=10_000)
    assert "Narrow the filter" in text(ask(client, "remove"))


def test_an_action_that_would_outlast_its_request_asks_to_go_on(staff, monkeypatch):
    monkeypatch.setattr("celery_reliable.admin.actions.SECONDS_PER_REQUEST", 0, raising=False)
    add_jobs("a", "b", "c", **ended_as("gave_up"))
    client = staff()
    page = ask(client, "remove", "state=gave_up")
    add_jobs("later", **ended_as("gave_up"))
    for left in ("2 jobs", "1 job"):
        page = confirm(client, page)
        assert f"Delete the remaining {left}?" in text(page)
    assert "1 job deleted" in text(confirm(client, page))
    assert Job.objects.get().id == "later"


def test_a_confirmation_serves_only_its_own_user(staff):
    add_jobs("a", **ended_as("succeeded"))
    question = ask(staff(), "remove")
    assert "not valid" in text(confirm(staff(), question))
    assert Job.objects.exists()
