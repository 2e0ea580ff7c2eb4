"""An app's own ``task_cls``: ours builds on it, or is it."""

import contextvars
import io
import json
from unittest import mock

import pytest
from celery import Celery, Task, chain, shared_task
from django.conf import settings
from django.core import checks
from django.core.management import call_command
from django.db import transaction

from celery_reliable import (
    AtomicTask,
    IdempotencyConflict,
    ReliableTask,
    operations,
    reliable_task,
    testing,
)
from celery_reliable.models import Job
from tests.project.shop import tasks
from tests.project.shop.journal import note, notes
from tests.site import job

tenant = contextvars.ContextVar("tenant", default=None)


class TenantTask(Task):
    """As Celery's and Flask's manuals write such a class."""

    max_retries = 1

    def apply_async(self, *args, headers=None, **options):
        headers = {"tenant": tenant.get(), **(headers or {})}
        return super().apply_async(*args, headers=headers, **options)

    def __call__(self, *args, **kwargs):
        token = tenant.set(self.request.get("tenant"))
        try:
            return self.run(*args, **kwargs)
        finally:
            tenant.reset(token)


class ReliableTenantTask(TenantTask, ReliableTask):
    pass


class OursFirst(ReliableTask, TenantTask):
    pass


class ByHandlers(TenantTask):
    __call__ = Task.__call__

    def before_start(self, *_):
        tenant.set(self.request.get("tenant"))

    def after_return(self, *_):
        tenant.set(None)


class Retrying(Task):
    autoretry_for = (Exception,)
    max_retries = 1

    def __call__(self, *args, **kwargs):
        try:
            return super().__call__(*args, **kwargs)
        except ConnectionError as error:
            raise self.retry(exc=error, countdown=0) from None


class OnCommitTask(Task):
    def apply_async(self, *args, **options):
        send = super().apply_async
        transaction.on_commit(lambda: send(*args, **options))


def tell(task, job):
    note("hook", job.reason, tenant=tenant.get())


@reliable_task(name="projects.order", backoff=[0], idempotency_key="{number}", on_give_up=tell)
def order(number):
    note("start", str(number), tenant=tenant.get())
    if number < 0:
        raise ValueError(number)


@shared_task(name="projects.legacy", bind=True)
def legacy(self, retry=False):
    if retry:
        raise self.retry(countdown=0)
    raise ValueError("boom")


@pytest.fixture
def app_with(db):
    db.configure(CELERY_RELIABLE_KEY_SCOPE=f"{__name__}.current_tenant")

    def make(task_cls):
        app = Celery("project", fixups=[], task_cls=task_cls)
        app.config_from_object(settings, namespace="CELERY")
        return app

    return make


def current_tenant():
    return tenant.get()


def in_tenant(name, call, *args, **options):
    context = contextvars.copy_context()
    context.run(tenant.set, name)
    return context.run(call, *args, **options)


def tenants(event):
    return [note["tenant"] for note in notes(event)]


@pytest.mark.parametrize("task_cls", [TenantTask, ReliableTenantTask, OursFirst, ByHandlers])
def test_the_apps_class_is_kept_for_bodies_and_hooks(app_with, task_cls):
    app_with(task_cls)
    assert isinstance(order, task_cls) and isinstance(tasks.atomic, task_cls)
    assert isinstance(tasks.atomic, AtomicTask)
    failing = in_tenant("a", order.delay, -1)
    testing.drain()
    in_tenant("b", order.delay, 1)
    with testing.crashing(order, times=2):
        testing.drain()
    assert (tenants("start"), tenants("hook")) == (["a", "a", "b", "b"], ["a", "b"])
    assert (job(failing).reason, tenant.get()) == ("exhausted", None)


def test_the_hook_of_a_next_step_that_cannot_be_sent_is_in_its_tenant(app_with):
    app_with(TenantTask)
    (tasks.echo.si() | order.si(7).set(headers={"tenant": "a"}, priority=300))()
    testing.drain()
    assert tenants("hook") == ["a"]


def test_a_tasks_own_retry_options_come_before_the_apps(app_with):
    app_with(Retrying)
    results = [tasks.picky.delay(script, script) for script in ("fail", "other", "retry")]
    testing.drain(skip_waits=True)
    assert [job(result).attempts for result in results] == [3, 1, 3]


def test_a_hooks_error_is_not_taken_for_the_bodys(app_with):
    hook = mock.Mock(side_effect=[ConnectionError, ConnectionError, None])
    options = {"backoff": [1], "retry_on": (), "on_give_up": lambda task, job: hook()}
    app_with(Retrying).task(base=ReliableTask, shared=False, **options)(divide).delay()
    (row,) = testing.drain(skip_waits=True)
    assert (row.attempts, row.hook, hook.call_count) == (1, "done", 3)


def test_keys_of_different_scopes_never_meet(app_with):
    app_with(TenantTask)
    results = [in_tenant(name, order.delay, 7) for name in ("a", "b", None, "a", 1, "1")]
    assert [result.duplicate for result in results] == [False, False, False, True, False, True]
    operations.cancel(results[1].id), operations.retry(results[1].id)
    assert in_tenant("b", order.delay, 7).id == results[1].id
    with pytest.raises(TypeError, match="KEY_SCOPE must return text"):
        in_tenant(object(), order.delay, 7)


def test_a_next_steps_key_has_the_scope_of_the_step_before(app_with):
    app_with(TenantTask)
    for name in "ab":
        in_tenant(name, chain(tasks.echo.si(), order.si(7)).delay)
    testing.drain()
    assert len(notes("start")) == 2


@reliable_task(name="projects.parent")
def parent():
    order.delay(7)


def test_a_bodys_call_has_its_jobs_scope_if_the_worker_enters_no_tenant(db, app_with):
    app_with(Task)
    results = [in_tenant(name, parent.delay) for name in "aba"]
    testing.drain()
    assert len(notes("start")) == 2
    call_command("reliable_jobs", "show", results[1].id, "--json", stdout=(shown := io.StringIO()))
    assert json.loads(shown.getvalue())["tenant"] == "b"


def test_an_id_is_not_merged_across_tenants(app_with):
    app_with(TenantTask)
    in_tenant("a", tasks.echo.apply_async, task_id="order-7")
    with pytest.raises(IdempotencyConflict, match="another tenant"):
        in_tenant("b", tasks.echo.apply_async, task_id="order-7")


def test_ordering_keys_are_shared_by_all_scopes(app_with):
    app_with(TenantTask)
    for name, countdown in (("a", 3600), ("b", None)):
        in_tenant(name, tasks.ordered.apply_async, (name,), {"key": 1}, countdown=countdown)
    testing.drain(skip_waits=True)
    assert [run["name"] for run in notes("start")] == ["a", "b"]


def test_an_app_class_that_puts_calls_off(app_with):
    app_with(OnCommitTask)
    with transaction.atomic():
        order.delay(1), order.delay_many([(2,), (3,)])
        assert not Job.objects.exists()
    assert Job.objects.count() == 3
    tasks.counting_down.delay(2)  # it retries in a transaction that rolls back
    testing.drain(skip_waits=True)
    assert list(Job.objects.values_list("state", flat=True)) == ["succeeded"] * 4


def test_a_base_that_would_put_calls_off_unseen_is_an_error(db):
    task = db.app.task(base=type("Base", (ReliableTask, OnCommitTask), {}), shared=False)(divide)
    with pytest.raises(RuntimeError, match="before ReliableTask"), transaction.atomic():
        task.delay()


def divide():
    return 1 / 0


@pytest.mark.parametrize("task_cls", ["celery_reliable:ReliableTask", ReliableTenantTask])
def test_a_converted_task_keeps_celerys_meaning_of_errors(app_with, task_cls):
    app = app_with(task_cls)
    asking = app.task(name="asking", backoff=[1, 1], shared=False)(divide)
    results = [legacy.delay(), legacy.delay(retry=True), asking.delay(), tasks.echo.delay(1)]
    with mock.patch.object(app.tasks["shop.echo"], "run", side_effect=ValueError):
        testing.drain(skip_waits=True)
    limited = task_cls is ReliableTenantTask  # by its max_retries
    assert [job(result).attempts for result in results] == (
        [1, 2, 2, 6] if limited else [1, 4, 3, 6]
    )
    crashed = tasks.plain.delay("a")
    with testing.crashing(tasks.plain):
        testing.drain()
    assert (job(crashed).state, job(crashed).attempts) == ("succeeded", 2)


@pytest.mark.parametrize("task_cls", ["celery_reliable:ReliableTask", ReliableTenantTask])
def test_celerys_own_tasks_stay_plain(app_with, task_cls):
    app = app_with(task_cls)
    built_in = [
        task for name, task in app.tasks.items() if type(task).__module__.startswith("celery.")
    ]
    assert len(built_in) >= 9
    assert not any(isinstance(task, ReliableTask) for task in built_in)
    assert all(isinstance(t, TenantTask) == (task_cls is ReliableTenantTask) for t in built_in)
    assert app.tasks["celery.accumulate"].apply((1, 2), {"index": 1}).get() == 2


@pytest.mark.parametrize("task_cls", ["celery_reliable:ReliableTask", TenantTask])
def test_a_check_lists_the_tasks_that_stay_plain(app_with, task_cls):
    app = app_with(task_cls)
    app.task(name="own base", base=OnCommitTask, shared=False)(divide)
    found = [message.msg for message in checks.run_checks() if message.id == "celery_reliable.W002"]
    assert [text.rpartition(": ")[2] for text in found] == ["own base"] * isinstance(task_cls, str)


def test_a_base_that_follows_the_checks_hint_keeps_celerys_meaning_of_errors(app_with):
    app = app_with("celery_reliable:ReliableTask")
    app.task(base=type("Base", (TenantTask, app.Task), {}), shared=False)(divide).delay()
    assert [(row.state, row.attempts) for row in testing.drain()] == [("gave_up", 1)]


CONVERTED = 'app = Celery("project", task_cls="celery_reliable:ReliableTask")\n' + (
    'app.config_from_object("django.conf:settings", namespace="CELERY")'
)


def test_the_check_does_not_disturb_other_commands(db):
    code = (
        "import logging; log = logging.getLogger('shop')\n"
        "from django.core.management import call_command; call_command('check')\n"
        "assert not log.disabled"
    )
    process = db.script(code, prelude=CONVERTED, LOGGING={"version": 1})
    assert process.popen.wait(30) == 0, process.output
    done = db.manage("check", prelude=CONVERTED, CELERY_IMPORTS=["only_workers_have_this"])
    assert (done.returncode, "only_workers_have_this" in done.stderr) == (0, True), done.stderr
