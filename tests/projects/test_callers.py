"""The places that projects call ``delay()`` from."""

import asyncio
import sys
import threading

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import connection, transaction

from celery_reliable import ReliableTask, testing
from celery_reliable.calls import event_loops
from celery_reliable.calls.secrets import parameters_of
from celery_reliable.models import Job, Schedule
from tests.project.shop import tasks
from tests.site import job


async def view():
    results = [tasks.echo.delay(), *tasks.echo.delay_many([(1,)]), tasks.keyed.delay("a", key=1)]
    results[0].revoke()
    return results


@pytest.mark.databases
@pytest.mark.parametrize(
    "run", [lambda: asyncio.run(view()), async_to_sync(view)], ids=["loop", "wsgi"]
)
def test_in_an_event_loop_it_joins_the_transaction_of_whoever_started_the_loop(db, run):
    with transaction.atomic():
        assert [job(result).state for result in run()] == ["cancelled", "pending", "pending"]
        transaction.set_rollback(True)
    assert not Job.objects.exists()


def test_an_asgi_view_calls_on_its_requests_thread(db):
    threads = []
    db.configure(CELERY_RELIABLE_KEY_SCOPE=lambda: threads.append(threading.current_thread()))

    async def request():
        async with ThreadSensitiveContext():
            threads.append(await sync_to_async(threading.current_thread)())
            tasks.echo.delay()
            await sync_to_async(lambda: connection.close())()

    asyncio.run(request())
    assert (len(threads) > 1, len(set(threads)), Job.objects.count()) == (True, 1, 1)


def test_a_request_thread_that_waits_for_the_loop_does_not_hang_it(db, monkeypatch):
    monkeypatch.setattr(event_loops, "_PATIENCE", 0.1)

    async def request():
        busy, done = threading.Event(), threading.Event()
        async with ThreadSensitiveContext():
            waiting = asyncio.create_task(sync_to_async(lambda: busy.set() or done.wait())())
            await asyncio.to_thread(busy.wait)
            try:
                tasks.echo.delay()
            finally:
                done.set()
                await waiting

    with pytest.raises(RuntimeError, match="adelay"):
        asyncio.run(request())
    assert not Job.objects.exists()


def test_a_loops_thread_keeps_no_connection(db):
    connection.close()
    asyncio.run(view())
    assert connection.connection is None


MIGRATION = """
from django.db import migrations
from tests.project.shop import tasks
class Migration(migrations.Migration):
    dependencies = [%s]
    operations = [migrations.RunPython(lambda *_: tasks.keyed.delay("a", key=1), atomic=False)]
"""


@pytest.mark.databases
def test_before_the_tables_exist_the_error_names_the_remedy(db):
    package = db.folder / "shop_migrations"
    package.mkdir(), (package / "__init__.py").touch()

    def migrate(dependency):
        (package / "0001_first.py").write_text(MIGRATION % dependency)
        settings = {"MIGRATION_MODULES": {"shop": package.name}, "DATABASES": {"default": empty}}
        code = "from django.core.management import call_command; call_command('migrate', 'shop')"
        process = db.script(code, **settings)
        return process.popen.wait(60), process.output.splitlines()[-1]

    empty = db.database.new_database()
    status, error = migrate("")
    assert (status, "manage.py migrate celery_reliable" in error) == (1, True), error
    assert migrate(error.partition("add ")[2].partition(" to its dependencies")[0])[0] == 0


ANNOTATED = """
def key(order: Order) -> Key: return order
def hook(task: Task, job: Job) -> None: ...
def ship(order: Order) -> Receipt: ...
"""


def test_annotations_that_only_a_type_checker_can_resolve(db):
    # From Python 3.14 they are evaluated late with no such import, unless someone asks for them.
    late = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    exec(late + ANNOTATED, names := {"__name__": "annotated"})
    options = {"idempotency_key": names["key"], "on_give_up": names["hook"], "shared": False}
    ship = db.app.task(base=ReliableTask, **options)(names["ship"])
    row = Schedule(name="s", task=ship.name, args=[7], every="1h")
    row.full_clean(), row.save()
    assert len(testing.fire_schedules(row.next_fire_at)) == 1
    assert [job.state for job in testing.drain(skip_waits=True)] == ["succeeded"]
    assert parameters_of(ship.app, ship.name).positional == ["order"]
