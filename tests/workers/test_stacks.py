"""Pools, database set-ups and time zones."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import all_ended, ended, runs


@pytest.mark.in_turn(
    "arguments",
    [
        *["-P gevent"] * 3,
        *["-P threads"] * 3,
        "--autoscale 3,1",
        "-P solo",
        "--max-tasks-per-child 2",
    ],
)
def test_pools(site, arguments):
    site.worker(*arguments.split(), concurrency=3)
    for n in range(8):
        tasks.atomic.delay(f"n{n}", "write+fail write")
    tasks.work.delay("failed", "fail")
    all_ended()
    assert (Entry.objects.count(), len(notes("start")), len(notes("hook"))) == (8, 19, 1)


REPLICA = """
class Router:
    def db_for_read(self, model, **hints): return "replica"
    def db_for_write(self, model, **hints): return "default"
"""


@pytest.mark.parametrize("setup", ["pool", "pgbouncer", "psycopg2", "replica"])
def test_database_setups(site, servers, setup):
    database = site.settings["DATABASES"]["default"]
    if setup == "pool":
        overrides = {"DATABASES": {"default": database | {"OPTIONS": {"pool": {"min_size": 1}}}}}
    elif setup == "pgbouncer":
        overrides = {"DATABASES": {"default": database | {"PORT": servers("pgbouncer").port}}}
    elif setup == "psycopg2":  # which Django falls back on
        overrides = {"prelude": "import sys; sys.modules['psycopg'] = None"}
    else:  # a replica that has no tables at all
        (site.folder / "routers.py").write_text(REPLICA)
        replica = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        overrides = {
            "DATABASES": {"default": database, "replica": replica},
            "DATABASE_ROUTERS": ["routers.Router"],
        }
    worker = site.worker("--max-tasks-per-child", "15", **overrides)
    code = "for n in range(30): atomic.delay(f'n{n}', 'write+die write' if n == 5 else 'write')\n"
    producer = site.script(
        code + "ordered.delay('long', 'sleep:4 ok', 1); work.delay('x', 'fail')", **overrides
    )
    assert producer.popen.wait(30) == 0, producer.output
    all_ended()
    assert (Entry.objects.count(), runs("long"), len(notes("hook"))) == (30, 1, 1)
    assert "Waiting for the database" not in worker.output


@pytest.mark.in_turn("use_tz", [False, False, True])
def test_other_time_zones(site, use_tz):
    site.worker(USE_TZ=use_tz, TIME_ZONE="Pacific/Auckland")
    eta = datetime.now(UTC) + timedelta(seconds=2)
    code = f"import datetime\nwork.apply_async(('a', 'fail ok'), eta={eta!r}, task_id='A')"
    site.script(code, USE_TZ=use_tz, TIME_ZONE="America/Chicago")
    found = ended("A")
    assert eta <= found.history[0].started_at <= found.finished_at <= datetime.now(UTC)
