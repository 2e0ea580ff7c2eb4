"""Django's tasks API, with Django's own package and with the backport."""

import asyncio
from dataclasses import replace
from datetime import datetime, timedelta
from importlib import import_module
from itertools import product

import pytest
from asgiref.sync import async_to_sync
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from celery_reliable import ReliableTask, operations
from celery_reliable.django_tasks import ReliableBackend, choices
from celery_reliable.django_tasks.routing import level_of
from celery_reliable.execution.slot import SoleSlot
from celery_reliable.execution.verdicts import judge
from celery_reliable.models import Job
from celery_reliable.testing import crashing, drain, run_immediately
from tests.harness.waiting import wait_for
from tests.project.shop import django_api
from tests.project.shop.django_api import OURS, PACKAGES, Declined, backends
from tests.project.shop.journal import notes
from tests.project.shop.tasks import work
from tests.site import all_ended, job


@pytest.fixture(params=PACKAGES)
def package(request):
    return request.param


@pytest.fixture
def api(db, package):
    db.configure(TASKS=backends(package))
    return import_module(package)


@pytest.fixture
def tasks(api, package):
    return django_api.TASKS[package]


def signals_of(result):
    return [(n["event"], n["status"]) for n in notes(name=result.id)]


def after_drain(result):
    drain(skip_waits=True)
    result.refresh()
    return result


def errors_of(result):
    return [error.exception_class for error in result.errors]


ENQUEUED, STARTED = ("task_enqueued", "READY"), ("task_started", "RUNNING")
SUCCEEDS = [ENQUEUED, STARTED, ("task_finished", "SUCCESSFUL")]
FAILS = [ENQUEUED, STARTED, ("task_finished", "FAILED")]


@pytest.mark.databases
def test_a_task_from_its_call_to_its_result(api, tasks):
    result = tasks.echo.enqueue("a", (1, b"b"), n={"k": None})
    assert isinstance(result, api.TaskResult) and isinstance(
        api.task_backends["default"], ReliableBackend
    )
    for seen in (result, tasks.echo.get_result(result.id)):
        assert (seen.status, seen.attempts, seen.started_at) == ("READY", 0, None)
        assert (seen.args, seen.kwargs) == (["a", [1, "b"]], {"n": {"k": None}})
        assert (seen.task, seen.backend) == (tasks.echo, "default")
    assert job(result).task == tasks.echo.module_path

    after_drain(result)
    assert result.status is api.TaskResultStatus.SUCCESSFUL
    assert result.return_value == [["a", [1, "b"]], {"n": {"k": None}}]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert (result.worker_ids, result.errors, signals_of(result)) == (["drain"], [], SUCCEEDS)
    assert {n["sender"] for n in notes(name=result.id)} == {"ReliableBackend"}


@pytest.mark.databases
def test_a_first_attempt_has_its_result_from_one_query(api, tasks):
    def started(task_result, **_):
        last = queries.captured_queries[-1]["sql"]
        heard.extend([last, replace(task_result), task_result.task.get_result(task_result.id)])

    heard, result = [], tasks.echo.enqueue("a")
    api.signals.task_started.connect(started)
    with CaptureQueriesContext(connection) as queries:
        drain()
    api.signals.task_started.disconnect(started)
    last, given, read = heard
    assert (given, given.id, given.attempts) == (read, result.id, 1)
    assert "enqueued_at" in last and "celery_reliable_attempt" in last


@pytest.mark.parametrize("listener", [None, "receiver", "on_success"])
def test_a_slot_waits_for_the_commit_only_if_the_project_hears_of_it(
    db, api, tasks, monkeypatch, listener
):
    def noting_wait(slot, success, *, wait):
        waits.append(wait)
        return succeed(slot, success, wait=wait)

    waits, succeed, signal = [], SoleSlot.succeed, api.signals.task_finished
    monkeypatch.setattr(SoleSlot, "succeed", noting_wait)
    if listener != "receiver":  # the API's own, which only logs, is the first
        monkeypatch.setattr(signal, "receivers", signal.receivers[:1])
    if listener == "on_success":
        monkeypatch.setattr(ReliableTask, "on_success", lambda *_: None)
    assert (after_drain(tasks.echo.enqueue("a")).status, waits) == ("SUCCESSFUL", [bool(listener)])


def test_a_call_joins_the_transaction_also_from_async_code(tasks):
    async def view():
        result = await tasks.echo.aenqueue()
        await result.arefresh()
        return await tasks.echo.aget_result(result.id), tasks.echo.enqueue()

    with transaction.atomic():
        results = [tasks.echo.enqueue(), *async_to_sync(view)()]
        assert Job.objects.count() == len(results)
        transaction.set_rollback(True)
    assert not Job.objects.exists()


def test_using(db, tasks):
    later = timezone.now() + timedelta(hours=1)
    chosen = tasks.echo.using(priority=-5, queue_name="mail", run_after=later)
    result = chosen.enqueue()
    assert (job(result).queue, job(result).due_at, drain()) == ("mail", later, [])
    assert tasks.echo.get_result(result.id).task == chosen
    assert job(tasks.mails.using(queue_name="default").enqueue()).queue == db.queue
    db.configure(TASKS={"default": {"BACKEND": OURS}})
    assert after_drain(result).status == "SUCCESSFUL", "though its queue is no longer in QUEUES"


def test_without_time_zones(db, tasks):
    db.configure(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    result = tasks.echo.using(run_after=datetime.now() + timedelta(hours=1)).enqueue()
    wait = job(result).due_at - job(result).enqueued_at
    assert timedelta(minutes=50) < wait < timedelta(minutes=70)
    assert abs(tasks.echo.get_result(result.id).enqueued_at - result.enqueued_at) < wait / 2


def test_an_error_is_not_retried(tasks):
    result = after_drain(tasks.fails.enqueue(1))
    assert (result.status, result.attempts, errors_of(result)) == ("FAILED", 1, [Declined])
    assert "in fails" in result.errors[0].traceback and signals_of(result) == FAILS
    assert notes("task_finished")[0]["errors"] == 1
    operations.retry(result.id)
    assert after_drain(result).return_value[0] == 2


def test_the_backend_of_the_call_gives_the_backoff(tasks):
    retried = tasks.fails.using(backend="retrying")
    result, spent = retried.enqueue(2), retried.enqueue(9)
    assert after_drain(result).return_value == [3, result.id, "RUNNING"]
    assert (errors_of(result), result.attempts) == ([Declined, KeyError], 3)
    assert result.started_at < result.last_attempted_at
    assert signals_of(result) == [ENQUEUED, STARTED, STARTED, *SUCCEEDS[1:]]
    assert errors_of(after_drain(spent)) == [Declined, KeyError, Declined]
    assert tasks.fails.get_result(spent.id).backend == "retrying"


def test_every_kind_of_error_follows_the_backend_of_the_call(db, tasks):
    for declared, backend in product((tasks.echo, tasks.raises), ("default", "retrying")):
        row = job(declared.using(backend=backend).enqueue("KeyError"))
        # As a worker's main process does, which has no request.
        late = judge(db.app.tasks[row.task], row.rules, 1, TimeLimitExceeded(1))
        assert (late.wait is not None) == (backend == "retrying")
    assert errors_of(after_drain(tasks.returns_itself.enqueue())) == [RecursionError]


def test_crashes_are_recovered_until_it_gives_up(db, tasks):
    celery_task = db.app.tasks[tasks.echo.module_path]
    with crashing(celery_task):
        result = after_drain(tasks.echo.enqueue())
    assert (result.status, errors_of(result)) == ("SUCCESSFUL", [WorkerLostError])
    with crashing(celery_task, times=99):
        result = after_drain(tasks.echo.enqueue())
    assert (result.status, errors_of(result)) == ("FAILED", [WorkerLostError] * 6)
    assert signals_of(result) == [ENQUEUED, *[STARTED] * 6, FAILS[-1]]


def test_what_is_not_json_and_wrong_arguments(tasks):
    with pytest.raises(TypeError, match="Unsupported type"):
        tasks.echo.enqueue(timezone.now())
    assert not Job.objects.exists()
    for result in (tasks.returns_a_set.using(backend="retrying").enqueue(), tasks.mails.enqueue(1)):
        assert errors_of(after_drain(result)) == [TypeError]


def test_a_cancelled_job_has_failed(tasks):
    result = tasks.echo.enqueue()
    operations.cancel(result.id)
    assert (after_drain(result).status, errors_of(result)) == ("FAILED", [TaskRevokedError])


def test_a_coroutine_with_steps_and_a_sleep_makes_one_attempt(tasks):
    result = after_drain(tasks.naps.enqueue("a"))
    assert (result.return_value, result.attempts, result.errors) == (1, 1, [])


def test_results_that_do_not_exist(api, tasks):
    for missing in ("none", "", "a\0b", "x" * 999, None, work.delay("a").id):
        with pytest.raises(api.exceptions.TaskResultDoesNotExist):
            api.default_task_backend.get_result(missing)
    with pytest.raises(api.exceptions.TaskResultMismatch):
        tasks.mails.get_result(tasks.echo.enqueue().id)


@pytest.mark.parametrize("results", [None, "cache+memory://"])
def test_celerys_settings_for_results_make_no_difference(db, tasks, results):
    db.configure(CELERY_TASK_IGNORE_RESULT=True, CELERY_RESULT_BACKEND=results)
    assert after_drain(tasks.echo.enqueue(1)).return_value == [[1], {}]


def test_secret_arguments_are_erased_after_success(tasks):
    result = tasks.logs_in.enqueue("ann", "hunter2hunter2")
    assert list(job(result).arguments) == ["user", "password"]
    assert after_drain(result).return_value == "ann"
    assert (tasks.logs_in.get_result(result.id).args, signals_of(result)) == ([], SUCCEEDS)


def test_the_apis_own_log_of_a_failure_has_no_secret(api, tasks, caplog):
    def broken(**_):
        raise ValueError

    api.signals.task_finished.connect(broken)
    try:
        result = after_drain(tasks.logs_in.enqueue("", "hunter2hunter2"))
    finally:
        api.signals.task_finished.disconnect(broken)
    assert {api.__name__, "django.dispatch"} <= {record.name for record in caplog.records}
    assert "is nobody's" in caplog.text and "hunter2" not in caplog.text + str(result.errors)


def test_a_receivers_error_is_not_the_tasks(api, tasks):
    def broken(**_):
        raise ValueError

    api.signals.task_started.connect(broken)
    try:
        assert after_drain(tasks.echo.enqueue()).status == "SUCCESSFUL"
    finally:
        api.signals.task_started.disconnect(broken)


def test_the_inbox_runs_a_declared_task_as_declared_and_no_other_path(tasks):
    with connection.cursor() as cursor:
        for name in (tasks.mails.module_path, f"{django_api.__name__}.undeclared"):
            cursor.execute("INSERT INTO celery_reliable_inbox (task) VALUES (%s)", [name])
    drain()
    sent = Job.objects.get(task=tasks.mails.module_path)
    assert (sent.queue, sent.priority) == ("mail", 0)
    assert tasks.mails.get_result(sent.id).status == "SUCCESSFUL" and not notes("start")


def test_run_immediately(tasks):
    with run_immediately():
        result = tasks.naps.enqueue("a"), tasks.echo.enqueue()
    assert (result[0].return_value, signals_of(result[1])) == (1, SUCCEEDS)


def test_eager_mode(db, tasks):
    async def view():
        return tasks.naps.enqueue("a")

    db.configure(CELERY_TASK_ALWAYS_EAGER=True)
    failed, retried = tasks.fails.enqueue(1), tasks.fails.using(backend="retrying").enqueue(1)
    assert (errors_of(failed), signals_of(failed)) == ([Declined], FAILS)
    assert (retried.return_value[0], errors_of(retried)) == (2, [Declined])
    result = asyncio.run(view())
    assert (result.return_value, signals_of(result), Job.objects.count()) == (1, SUCCEEDS, 0)


def test_errors_in_eager_mode(db, tasks):
    db.configure(CELERY_TASK_ALWAYS_EAGER=True)
    assert tasks.fails.using(backend="retrying").enqueue(9).attempts == 3
    assert errors_of(tasks.raises.using(backend="default").enqueue("KeyError")) == [KeyError]
    assert errors_of(tasks.returns_a_set.enqueue()) == [TypeError]
    assert errors_of(tasks.exits.enqueue()) == [SystemExit]
    with pytest.raises(KeyboardInterrupt):
        tasks.raises.enqueue("KeyboardInterrupt")


def test_a_call_has_only_its_own_choices(tasks):
    later = tasks.echo.using(run_after=timezone.now())
    assert choices.load(later, choices.dump(tasks.echo), ["default"]) == tasks.echo
    junk = {"run_after": "soon", "priority": "high", "queue_name": 1, "backend": []}
    assert choices.load(tasks.echo, junk, ["default"]) == tasks.echo


anonymous = [lambda: None]


def test_invalid_tasks_are_refused_with_the_apis_own_error(api, tasks):
    invalid = getattr(api.exceptions, "InvalidTask", None) or api.exceptions.InvalidTaskError
    for wrong in ({"queue_name": "none"}, {"priority": 101}, {"run_after": datetime.now()}):
        with pytest.raises(invalid):
            tasks.echo.using(**wrong)
    with pytest.raises(invalid, match="a lambda has none"):
        api.task(anonymous[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"BACKOFF": [1]}, "has no option 'BACKOFF'. The only one is 'backoff'"),
        ({"backoff": "1m"}, "expected a list of waits"),
        (["backoff"], "must be a dict"),
    ],
)
def test_wrong_options(db, api, tasks, options, message):
    assert api.default_task_backend.check() == []
    db.configure(TASKS={"default": {"BACKEND": OURS, "OPTIONS": options}})
    (error,) = import_module(f"{api.__name__}.checks").check_tasks()
    assert error.id == "celery_reliable.E006" and message in error.msg
    with pytest.raises(ImproperlyConfigured, match=message):
        tasks.echo.enqueue()


@pytest.mark.parametrize("levels", [[0, 3, 6, 9], range(10, -1, -1), range(255, -1, -1), [0]])
def test_priorities_keep_their_order(levels):
    places = [levels.index(level_of(priority, levels)) for priority in range(100, -101, -1)]
    assert places == sorted(places) and (places[0], places[-1]) == (0, len(levels) - 1)
    assert len(set(places[99:102])) == min(len(levels), 3)


@pytest.mark.parametrize(
    ("package", "broker_kind"), [(PACKAGES[0], "redis"), (PACKAGES[-1], "rabbitmq")]
)
def test_with_a_worker(site, tasks):
    site.configure(CELERY_IMPORTS=[django_api.__name__], CELERY_TASK_QUEUE_MAX_PRIORITY=10)
    for priority in (-1, 0, 100, 1):
        tasks.echo.using(priority=priority).enqueue(str(priority))
    limits = {tasks.hangs.module_path: {"time_limit": 0.2}}
    site.configure(CELERY_TASK_ANNOTATIONS=limits)
    site.worker("--prefetch-multiplier", "1", concurrency=1)
    all_ended()
    assert [each["name"] for each in notes("start")] == ["100", "1", "0", "-1"]

    results = [
        tasks.dies.enqueue("once"),
        tasks.naps.enqueue("a"),
        tasks.elsewhere.using(backend="default").enqueue(),
        tasks.fails.enqueue(1),
        tasks.exits.enqueue(),
        tasks.hangs.enqueue(),
    ]
    all_ended()
    killed, napped, moved, failed, exited, late = (r.task.get_result(r.id) for r in results)
    assert (killed.status, errors_of(killed)) == ("SUCCESSFUL", [WorkerLostError])
    assert (napped.return_value, moved.return_value, moved.worker_ids) == (1, "ran", ["w0@test"])
    assert (errors_of(failed), signals_of(failed), exited.attempts) == ([Declined], FAILS, 1)
    assert errors_of(exited) == [SystemExit]
    assert exited.errors[0].traceback.endswith("SystemExit: 3\n")
    assert (errors_of(late), signals_of(late)) == ([TimeLimitExceeded], FAILS)
    wait_for(lambda: signals_of(moved) == SUCCEEDS)

    # A job whose row and message name a function that is no task.
    name = f"{django_api.__name__}.undeclared"
    unknown = site.app.task(name=name, base=ReliableTask, shared=False)(
        django_api.undeclared
    ).delay()
    wait_for(lambda: "knows its task" in job(unknown).error)
    assert not notes("start", "undeclared")
