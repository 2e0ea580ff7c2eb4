"""A reliable next step commits with the end of the job before it."""

import pytest
from celery import chain, chord, group
from django.db import DataError
from django_celery_results.backends import DatabaseBackend

from celery_reliable import reliable_task, testing
from celery_reliable.enqueue.enqueuing import Batch
from celery_reliable.ledger import recovery, retention, time_travel
from celery_reliable.models import FollowUp, Job
from celery_reliable.policy.text import Failure
from celery_reliable.reports.details import details
from celery_reliable.tasks.accumulate import accumulate
from tests.project.shop import habits, tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.project.shop.tasks import add, atomic_add, echo, errback, plain_add, replacing, work
from tests.site import fail_once, job, runs

from .helpers import drain, names, send_each_follow_up_twice


@reliable_task(name="successors.step", ignore_result=True)
def step():
    pass


@pytest.mark.parametrize("backend_url", ["django-db", None])
def test_a_chain_goes_on_after_a_crash_in_collecting_a_replacing_group(db, backend_url):
    db.configure(CELERY_RESULT_BACKEND=backend_url)
    chain(replacing.s(1, "group"), add.s(2), habits.reliable_node.s(name="last"))()
    with testing.crashing(accumulate):
        drain()
    assert Job.objects.get(task=accumulate.name).crashes == 1
    assert ([n["args"] for n in notes("ran")], runs("add60")) == ([[103]], 1)


@pytest.mark.parametrize("how", ["chain", "link"])
def test_a_step_whose_key_cannot_be_rendered_gives_up(how):
    booking = habits.booking.s().set(link_error=[errback.s(), work.si("errback")], task_id="B")
    before = echo.s({"no": "id"}).set(task_id="A")
    (before | booking if how == "chain" else before.set(link=booking)).delay()
    drain()
    assert (job("A").state, job("B").state, job("B").reason) == ("succeeded", "gave_up", "bad_call")
    assert (names("hook"), names("errback"), names("start")) == (["bad_call"], ["B"], ["errback"])


@pytest.mark.parametrize("shape", ["chain", "links", "mixed links", "chord"])
def test_a_successor_commits_once_with_no_retention_and_the_backend_down(monkeypatch, shape):
    def down(*_, **__):
        raise ConnectionError("the backend is down")

    first, writer = add.s(0, 1), atomic_add.s(2, "write")
    {
        "chain": lambda: (first | writer)(),
        "links": lambda: first.apply_async(link=[writer, add.s(3)]),
        "mixed links": lambda: first.apply_async(link=[writer, plain_add.s(3)]),
        "chord": lambda: chord([first], writer)(),
    }[shape]()
    with monkeypatch.context() as patch:
        patch.setattr(DatabaseBackend, "_store_result", down)
        for _ in range(3):
            testing.drain()
            # The successor may have its own result to store, so it is removed as if it had.
            FollowUp.objects.filter(job__task=atomic_add.name).delete()
            list(retention.purge_jobs(retention.ages(0, 0)))
            assert list(Job.objects.values_list("task", flat=True)).count(atomic_add.name) == 0
            FollowUp.objects.update(wake_at=Job.objects.earliest("number").enqueued_at)
    drain()
    assert (Entry.objects.count(), runs("add1"), Job.objects.unsettled().count()) == (1, 1, 0)


@pytest.mark.databases
def test_a_step_and_its_successor_commit_together(monkeypatch):
    result = chain(atomic_add.s(0, 1, "write"), add.s(2))()
    fail_once(monkeypatch, Batch, "store", testing.Crash())
    drain()
    assert (runs("atomic_add1"), Entry.objects.count(), runs("add2")) == (2, 1, 1)
    assert result.result == 3


def test_a_job_knows_its_parent_and_its_root():
    def named(name):
        return echo.s().set(task_id=name)

    last = named("last").set(link=named("link"))
    (named("root") | named("second") | group(named("left"), named("right")) | last).delay(1)
    drain()
    family = {each.id: (each.parent_id, each.root_id) for each in Job.objects.all()}
    # The last member to end, or in Celery 5.5 the step that started the chord.
    assert family.pop("last") in (("left", "root"), ("right", "root"), ("second", "root"))
    assert family == {
        "root": (None, None),
        "second": ("root", "root"),
        "left": ("second", "root"),
        "right": ("second", "root"),
        "link": ("last", "root"),
    }


@pytest.mark.parametrize("kind", ["task", "chain", "group"])
def test_the_line_of_parents_leads_through_a_replacement_to_the_job_that_it_replaced(kind):
    (replacing.s(1, kind).set(task_id="first") | echo.s().set(task_id="last")).delay()
    drain()
    replaced, *later = Job.objects.order_by("number")
    assert (replaced.former_id, replaced.parent, replaced.root) == ("first", None, replaced)
    assert all(each.parent.number < each.number and each.root == replaced for each in later)
    assert (later[0].parent, later[-1].id, later[-1].parent.id) == (replaced, "last", "first")
    shown = details(later[0], later[0].enqueued_at)
    assert (shown["parent_id"], shown["root_id"]) == (replaced.id, replaced.id)


def test_what_a_chain_stores_grows_with_its_length():
    """Only the step that is next has the rest. Each that has succeeded is as small as any other."""

    def sizes(length):
        Job.objects.all().delete()
        chain(step.si().set(countdown=60 * (n == 10)) for n in range(length))()
        testing.drain()
        return [len(each.message) for each in Job.objects.order_by("number")]

    (*short, short_rest), (*long, long_rest) = sizes(30), sizes(300)
    assert len(long) == 10
    assert max(long) < 1.1 * max(short) < 2000
    assert long_rest / 290 < 1.1 * short_rest / 20


def test_a_replacement_that_gives_up_as_it_is_stored_frees_the_key():
    tasks.posting.delay(1, habits.booking.si({"no": "id"}))
    drain()
    assert not tasks.posting.delay(1).duplicate


@pytest.mark.parametrize("task", [tasks.add, tasks.atomic_add])
def test_an_error_in_storing_the_next_step_does_not_run_the_body_again(task, monkeypatch):
    first = (task.s(0, 1) | tasks.add.s(2))().parent
    fail_once(monkeypatch, Batch, "store", DataError("no room"))
    drain()
    assert (job(first).attempts, runs("add2")) == (1, 1)


def test_a_worker_that_cannot_read_a_message_does_not_drop_its_next_step(db, monkeypatch):
    db.configure(CELERY_ACCEPT_CONTENT=["json", "pickle"])
    send_each_follow_up_twice(monkeypatch)
    with testing.no_broker():
        first = (tasks.add.s(0, 1).set(serializer="pickle") | tasks.add.s(2))().parent
        testing.drain()
    db.configure(CELERY_ACCEPT_CONTENT=["json"])
    time_travel.let_pass(10)
    testing.drain()
    assert "ContentDisallowed" in job(first).owed.error
    db.configure(CELERY_ACCEPT_CONTENT=["json", "pickle"])
    drain()
    assert runs("add2") == 1


def test_a_crash_does_not_overwrite_a_result_that_was_too_large_to_keep(db):
    db.configure(CELERY_RELIABLE_MAX_MESSAGE_BYTES=4000)
    with testing.no_broker():
        result = habits.padded.apply_async((5000,), ignore_result=False)
    (row,) = drain()
    recovery.record_crash(row.id, row.token, Failure("died"))
    drain()
    assert len(result.result["padding"]) == 5000
