"""``async def`` bodies, in the test's own thread."""

import asyncio
import functools
import threading

import pydantic
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from celery import Celery, current_task
from celery.signals import before_task_publish
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.utils import translation

from celery_reliable import (
    AtomicTask,
    GiveUp,
    ReliableTask,
    asend_event,
    current_job,
    reliable_task,
    send_event,
)
from celery_reliable.models import Job
from celery_reliable.testing import crashing, drain, run_immediately
from tests.project.shop.models import Entry
from tests.site import job

from .helpers import as_body, bodies, outcomes, run

pytestmark = pytest.mark.usefixtures("db")


@reliable_task(bind=True, backoff=[1, 1])
async def given(self, key="k"):
    return await bodies[-1](current_job())


@reliable_task(bind=True)
async def double(self, n):
    await asyncio.sleep(0)
    assert list(self.request.args) == [n] and current_task.name == self.name
    return await current_job().step("double", lambda: 2 * n)


@pytest.mark.databases
def test_steps_of_every_kind_run_once_and_on_the_bodys_connection():
    ran = []

    async def fetch():
        ran.append("coroutine")
        return (1, 2)

    def write():
        with transaction.atomic():
            return Entry.objects.create(name="sync").name

    async def body(job):
        values = await asyncio.gather(
            job.step("coroutine", fetch),
            job.step("lambda", lambda: Entry.objects.filter(name="uncommitted").acount()),
            job.step("sync", write),
        )
        if job.attempt == 1:
            raise ValueError
        return values

    with transaction.atomic():
        Entry.objects.create(name="uncommitted")
        row = run(body, given)
    assert (row.result, outcomes(row)) == ([[1, 2], 1, "sync"], ["failed", "succeeded"])
    assert ran == ["coroutine"] and Entry.objects.count() == 2


def test_it_sleeps_waits_and_keeps_a_checkpoint():
    seen = []

    async def body(job):
        seen.append(job.last_checkpoint)
        await job.checkpoint(len(seen))
        await job.sleep("nap", "1h")
        await asend_event("early", 1)
        with pytest.raises(TimeoutError):
            await job.wait_for("never", "1d")
        return [await job.wait_for("early"), await job.wait_for("late")]

    with as_body(body):
        result = given.delay()
        drain(skip_waits=True)
        assert job(result).state == "pending"
        send_event("late", 2)
        drain()
    assert (result.get(1), job(result).attempts, seen) == ([1, 2], 1, [None, 1, 2, 3])


def test_a_loop_resumes_and_progress_is_kept():
    Entry.objects.bulk_create(Entry(name=name) for name in "abcd")
    seen = []

    async def body(job):
        async for entry in job.iterate("entries", Entry.objects.all()):
            seen.append(entry.name)
            if (entry.name, job.attempt) == ("c", 1):
                raise ValueError
        job.progress(7, 8, "nearly")
        return job.should_stop

    row = run(body, given)
    assert ("".join(seen), row.result, tuple(row.progress)) == ("abccd", False, (7, 8, "nearly"))


def test_a_forgotten_await_is_an_error():
    async def body(job):
        job.sleep("nap", "1h")

    row = run(body, given)
    assert (row.state, row.attempts) == ("gave_up", 1) and "await job.sleep" in row.error


async def in_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


async def swallowing(*coroutines):
    await asyncio.gather(*coroutines, return_exceptions=True)


@pytest.mark.parametrize("together", [in_group, asyncio.gather, swallowing])
def test_a_suspension_among_other_coroutines(together):
    async def body(job):
        await together(job.sleep("nap", "1h"), asyncio.sleep(0))

    assert outcomes(run(body, given)) == ["suspended", "succeeded"]


def test_a_task_group_hides_neither_a_crash_nor_a_decision():
    async def give_up():
        raise GiveUp("no")

    async def body(job):
        await in_group(job.step("first", lambda: 1))
        await in_group(give_up(), asyncio.sleep(60))

    with crashing(given, after_step="first"):
        row = run(body, given)
    assert (outcomes(row), row.reason) == (["crashed", "failed"], "requested")


def test_what_it_has_started_ends_with_it():
    left, threads = [], []

    async def body(job):
        threads.append(threading.current_thread())
        left.append(asyncio.create_task(asyncio.sleep(60)))

    assert run(body, given).state == "succeeded" and left[0].cancelled()
    threads[0].join(10)
    assert not threads[0].is_alive()


def test_asyncios_log_of_an_error_that_nothing_awaited_has_no_secret(caplog):
    async def fail():
        raise ValueError(secret)

    async def body(job):
        await asyncio.wait([asyncio.create_task(fail())])

    secret = "hunter2hunter2"
    with as_body(body):
        given.delay({"password": secret})
        drain()
    assert "never retrieved" in caplog.text and secret not in caplog.text


def test_the_request_retry_state_children_and_replacement():
    states = []

    async def body(job):
        assert given.request.id == current_task.request.id == job.id
        if not given.request.retries:
            given.update_state(state="HALF", meta={"n": 1})
            states.append(given.AsyncResult(job.id).state)
            raise given.retry(countdown=5)
        await double.adelay(1)
        double.delay(2)
        raise given.replace(double.s(3))

    with transaction.atomic(), as_body(body):
        result = given.delay()
        drain(skip_waits=True)
    assert (result.get(1), states) == (6, ["HALF"])
    children = Job.objects.filter(parent_id=result.id).exclude(id=result.id)
    assert sorted(child.result for child in children) == [2, 4]


def test_sync_code_may_call_async_code_again():
    async def count():
        return await Entry.objects.acount()

    async def body(job):
        nested = await sync_to_async(lambda: async_to_sync(count)())()
        return [nested, await sync_to_async(double)(4)]

    assert run(body, given).result == [0, 8]


@pytest.mark.timeout(10)
def test_a_call_that_blocks_the_loop_has_the_callers_locals_and_may_run_async_code():
    def receiver(**_):
        seen.append(async_to_sync(asyncio.sleep)(0, translation.get_language()))

    async def caller(job=None):
        await Entry.objects.acount()
        with translation.override("de"):
            double.delay(1)

    seen = []
    with as_body(caller):
        given.delay()
        before_task_publish.connect(receiver)
        try:
            async_to_sync(caller)()
            drain()
        finally:
            before_task_publish.disconnect(receiver)
    assert seen == ["de", "de"]


def test_the_loops_other_threads_close_their_connections():
    opened = []

    def query():
        opened.append(connections["default"])
        return Entry.objects.count()

    async def body(job):
        return [
            await asyncio.to_thread(query),
            await sync_to_async(query, thread_sensitive=False)(),
        ]

    assert run(body, given).result == [0, 0]
    assert [each.connection for each in opened] == [None, None]


def test_a_job_runs_though_its_thread_has_a_loop(monkeypatch):
    """As under Playwright, or in a notebook."""

    async def notebook():
        try:
            result = double.delay(4)
            drain()
            return job(result).result
        finally:
            connections.close_all()

    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    assert asyncio.run(notebook()) == 8


def test_a_direct_call_runs_to_its_end_with_the_callers_language():
    async def body(job):
        await job.sleep("never", "1h")
        return translation.get_language()

    with as_body(body), translation.override("de"), transaction.atomic():
        assert given() == "de"
    assert not Job.objects.exists()


def test_a_direct_call_in_a_loop_is_awaited_and_has_a_job_of_its_own():
    async def body(job):
        values = await asyncio.gather(double(1), double(2))
        assert current_task.name == given.name
        return values

    row = run(body, given)
    assert (row.result, row.steps.count()) == ([2, 4], 0)
    assert asyncio.run(body_without_job()) == 10


async def body_without_job():
    return await double(5)


def test_eager_calls(db):
    attempts = []

    async def body(job):
        attempts.append(await job.step("once", lambda: job.attempt))
        if job.attempt == 1:
            raise given.retry()
        if job.attempt == 2:
            raise ValueError
        return double.delay(4).result

    async def view():
        return double.delay(1).result, (await double.adelay(2)).result

    db.configure(CELERY_TASK_ALWAYS_EAGER=True)
    with as_body(body):
        assert given.delay().get() == 8
    assert attempts == [1, 1, 1]
    assert asyncio.run(view()) == async_to_sync(view)() == (2, 4)


def test_run_immediately():
    with run_immediately():
        assert double.delay(4).get() == 8


class Sum(pydantic.BaseModel):
    n: int


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def test_wrappers_of_run_get_the_value_or_the_error(db):
    db.configure(CELERY_TASK_ANNOTATIONS={"*": {"rate_limit": "100/s"}})

    @db.app.task(
        base=ReliableTask, bind=True, autoretry_for=[KeyError], pydantic=True, shared=False
    )
    async def add_one(self, given: Sum) -> Sum:
        if not self.request.retries:
            raise KeyError
        return Sum(n=given.n + 1)

    @db.app.task(base=ReliableTask, shared=False)
    @logged
    async def decorated(n):
        return n

    results = add_one.delay({"n": 1}), decorated.delay(3)
    drain(skip_waits=True)
    assert [result.get(1) for result in results] == [{"n": 2}, 3]
    with pytest.raises(TypeError, match="missing 1 required"):
        double.delay()


def test_a_class_with_an_async_run(db):
    class Base(ReliableTask):
        async def run(self, n):
            return n + self.request.retries

    class Child(Base):
        name, idempotency_key = "child", "{n}"

        async def run(self, n):
            return 2 * await super().run(n)

    child = db.app.register_task(Child())
    result = child.delay(4)
    drain()
    assert (result.get(1), job(result).idempotency_key, child(1)) == (8, "4", 2)
    with pytest.raises(ImproperlyConfigured, match="AtomicTask cannot be"):
        type("Atomic", (Base, AtomicTask), {})


def test_a_converted_project():
    app = Celery(task_cls="celery_reliable:ReliableTask", set_as_current=False, fixups=[])

    @app.task(shared=False)
    async def converted(n):
        return await current_job().step("same", lambda: n)

    assert converted(1) == converted.apply([1]).get() == 1


def test_what_cannot_be_async_is_refused_at_definition():
    async def body():
        pass

    async def generator():
        yield

    with pytest.raises(ImproperlyConfigured, match="is async, and an AtomicTask cannot be"):
        reliable_task(base=AtomicTask)(body)
    with pytest.raises(ImproperlyConfigured, match="is an async generator"):
        reliable_task(generator)
