"""The real django-tenants, with tenant-schemas-celery."""

import sys

import pytest

from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop.journal import notes
from tests.site import all_ended, foreign, use_database

SHARED = [
    "django_tenants",
    "django.contrib.contenttypes",
    "celery_reliable",
    "tests.project.tenants",
]
APP = """
from tenant_schemas_celery.app import CeleryApp
app = CeleryApp("project")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
"""
IMPORTS = """
from django_tenants.utils import schema_context
from tests.project.tenants.tasks import post, ship
"""
SET_UP = """
from django.core.management import call_command
from tests.project.tenants.models import Tenant
call_command("makemigrations", "tenants", verbosity=0)
call_command("migrate_schemas", "--shared", verbosity=0)
for name in "ab":
    Tenant(schema_name=name).save(verbosity=0)
"""


class Project:
    def __init__(self, site):
        self.site, database = site, site.database.new_database()
        use_database(database)
        self.options = {
            "prelude": APP,
            "DATABASES": {"default": database | {"ENGINE": "django_tenants.postgresql_backend"}},
            "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
            "SHARED_APPS": SHARED,
            "TENANT_APPS": ["tests.project.shop"],
            "INSTALLED_APPS": [*SHARED, "tests.project.shop"],
            "TENANT_MODEL": "tenants.Tenant",
            "TENANT_DOMAIN_MODEL": "tenants.Domain",
            "MIGRATION_MODULES": {"tenants": "tenant_migrations"},
            "CELERY_IMPORTS": ["tests.project.tenants.tasks"],
        }
        (site.folder / "tenant_migrations").mkdir()
        (site.folder / "tenant_migrations/__init__.py").touch()
        self.run(SET_UP)

    def run(self, code, **overrides):
        process = self.site.script(IMPORTS + code, **self.options | overrides)
        assert process.popen.wait(90) == 0, process.output

    def in_each_tenant(self, code, **overrides):
        self.run(f"for name in 'ab':\n    with schema_context(name): {code}", **overrides)

    def worker(self, prelude="", **options):
        return self.site.worker(**self.options | {"prelude": APP + prelude}, **options)


@pytest.fixture
def project(site):
    return Project(site)


def schemas(event, name):
    return sorted(note["schema"] for note in notes(event, str(name)))


def test_bodies_hooks_and_keys_stay_in_their_tenant(project):
    project.in_each_tenant(
        "[ship.delay(order) for order in (7, 7, 'fails', 'dies', 'hook dies')];"
        "post.delay('atomic'); app.send_task('tenants.ship', (8,)); ship.delay(8)"
    )
    for schema in "aab":
        headers = {"_schema_name": schema}
        foreign(project.site, f"app.send_task('tenants.ship', (9,), headers={headers})")
    unstorable = "headers={'_schema_name': 'b'}, task_id='x' * 600"
    foreign(project.site, f"app.send_task('tenants.ship', (10,), {unstorable})")
    project.worker()
    wait_for(lambda: Job.objects.count() == 18), all_ended()
    assert schemas("hook", 10) == ["b"]
    for name in (7, 8, 9, "atomic"):
        assert schemas("start", name) == ["a", "b"]
    for name in ("fails", "dies", "hook dies"):
        assert schemas("hook", name) == ["a", "b"]


DYING = """
from celery import signals
@signals.before_task_publish.connect(weak=False)
def die_once(sender, headers, **_):
    from tests.project.shop.tasks import die, first_time
    if first_time(headers["parent_id"]):
        die()
"""


def test_a_next_step_that_is_sent_after_a_crash_stays_in_its_tenant(project):
    project.in_each_tenant("(post.si('first') | ship.si(7))()")
    project.worker(DYING)
    wait_for(lambda: Job.objects.count() == 4), all_ended()
    assert (schemas("start", 7)) == ["a", "b"]


def released(folder):
    """The command with which the released package enqueues in one tenant."""
    code = f"import sys; sys.path.insert(0, {str(folder)!r})\n"
    code += "import celery_reliable; del sys.path[0]\n"
    setup = "import django; from tests.project.celery import app; django.setup()\n"
    return [sys.executable, "-c", f"{code}{setup}{IMPORTS}with schema_context('a'): ship.delay(7)"]


def test_keys_from_before_the_upgrade_belong_to_their_tenant(project, release):
    migrate = (
        "from django.core.management import call_command as c\nc('migrate_schemas', '--shared', %s)"
    )
    project.run(migrate % "'celery_reliable', '0001'")
    project.run(f"import os, sys\nos.execv(sys.executable, {released(release)})")
    project.run(migrate % "")
    project.in_each_tenant("assert ship.delay(7).duplicate == (name == 'a')")


def test_a_ledger_in_each_tenant_is_refused(project):
    done = project.site.manage("check", **project.options | {"TENANT_APPS": ["celery_reliable"]})
    assert (done.returncode, "SHARED_APPS only" in done.stderr) == (1, True)
