import gc
import io
import os
import signal
import subprocess
import tarfile
from itertools import cycle

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.project.web_settings"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of workers compiles it all

import django

django.setup()

import pytest  # noqa: E402
from django.conf import settings  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.db import connection  # noqa: E402

from .harness.servers import KINDS, NotInstalled, PgBouncer, Server  # noqa: E402
from .project.shop import flow, habits, tasks  # noqa: E402, F401
from .site import ROOT, Site, use_database  # noqa: E402

RELEASE = "1e16b74"
DATABASES = ("postgresql", "mariadb", "sqlite")
BROKERS = ("redis", "rabbitmq")


def pytest_configure(config):
    Server.syncs = False
    # In a background run it is ignored, and the processes that tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "databases(*names): run on these, or on all three")
    config.addinivalue_line("markers", "in_turn(name, values): each value on the next database")
    config.addinivalue_line("markers", "brokers(*names): run on these, or on both")
    config.addinivalue_line("markers", "repeat: real processes again, on another set-up")


def pytest_generate_tests(metafunc):
    for marker, fixture, every in (
        ("databases", "database_kind", DATABASES),
        ("brokers", "broker_kind", BROKERS),
    ):
        if marker == "databases" and (turn := metafunc.definition.get_closest_marker("in_turn")):
            name, values = turn.args
            metafunc.parametrize((fixture, name), list(zip(cycle(every), values)))
        elif found := metafunc.definition.get_closest_marker(marker):
            first, *others = found.args or every
            marks = [pytest.mark.repeat] * ("site" in metafunc.fixturenames)
            metafunc.parametrize(fixture, [first, *(pytest.param(o, marks=marks) for o in others)])


def pytest_runtest_logstart():
    """A collection of all that earlier tests have left can outlast a transaction's idle limit."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    site = getattr(item, "funcargs", {}).get("db")
    if report.failed and site:
        report.sections += [
            (process.log.name, process.output[-6000:]) for process in site.processes
        ]
        report.sections.append(("where the workers' threads are", site.stacks()))
    return report


@pytest.fixture(scope="session")
def servers():
    running = {}

    def get(kind):
        if kind not in running:
            try:
                running[kind] = (
                    PgBouncer(get("postgresql")) if kind == "pgbouncer" else KINDS[kind]()
                )
            except NotInstalled as missing:
                pytest.skip(str(missing))
        return running[kind]

    yield get
    for server in running.values():
        server.close()


@pytest.fixture
def database_kind():
    return "postgresql"


@pytest.fixture
def broker_kind():
    return "redis"


@pytest.fixture
def db(servers, database_kind, tmp_path):
    """An empty ledger, and an in-memory broker that nothing reads."""
    server = servers(database_kind)
    if not hasattr(server, "config"):
        server.config = server.new_database()
        use_database(server.config)
        call_command("migrate", run_syncdb=True, verbosity=0)
    use_database(server.config)
    with connection.cursor() as cursor, connection.constraint_checks_disabled():
        for table in connection.introspection.table_names():
            if table.startswith(("celery_reliable", "shop", "django_celery_results")):
                cursor.execute(f"DELETE FROM {table}")
    site = Site(tmp_path, server, server.config)
    yield site
    site.close()


@pytest.fixture
def site(db, servers, broker_kind):
    """The same with a real broker, ready for workers and beats."""
    db.use_broker(servers(broker_kind))
    return db


@pytest.fixture
def with_flow(site):
    """Workers know the tasks with limits and debounces, which would slow every other's start."""
    site.configure(CELERY_IMPORTS=[*settings.CELERY_IMPORTS, flow.__name__])


@pytest.fixture
def results(site, servers):
    """A Redis result backend, apart from the broker."""
    server = servers("results")
    server.flush()  # tests choose the same ids
    site.configure(CELERY_RESULT_BACKEND=server.url)
    yield server
    # A result unsubscribes when collected, which would block a later test that stops the server.
    consumer = site.app.backend.result_consumer
    consumer.stop()
    consumer._pubsub = None


@pytest.fixture(params=["pickle", "msgpack"])
def serializer(request, site):
    """The only one for calls and results."""
    site.configure(
        CELERY_ACCEPT_CONTENT=[request.param],
        CELERY_TASK_SERIALIZER=request.param,
        CELERY_RESULT_SERIALIZER=request.param,
    )


@pytest.fixture(params=["redis", "django-db"])
def backend(request, site):
    if request.param == "redis":
        request.getfixturevalue("results")
    else:
        site.configure(CELERY_RESULT_BACKEND="django-db", CELERY_RESULT_EXTENDED=True)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the released package, and the project that its tests ran."""
    command = ["git", "-C", ROOT, "archive", RELEASE, "celery_reliable", "tests"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the history does not reach commit {RELEASE}: {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
