import pytest

from celery_reliable.models import Schedule
from tests.harness.waiting import wait_for


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"INSTALLED_APPS": ["tests.project.shop"]}, 'Add "celery_reliable" to INSTALLED_APPS'),
        ({"CELERY_RELIABLE_LEESE": 5}, "Did you mean CELERY_RELIABLE_LEASE?"),
        (
            {"DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "empty"}}},
            "manage.py migrate",
        ),
    ],
    ids=["not installed", "unknown setting", "not migrated"],
)
def test_a_worker_refuses_to_start_and_says_why(site, settings, remedy):
    worker = site.worker(wait=False, **settings)
    assert worker.popen.wait(30) != 0
    assert remedy in worker.output


def test_a_worker_starts_while_the_database_is_down(site):
    with site.database.down():
        assert site.worker().alive


def test_schedule_rows_with_another_scheduler(site):
    other = {"CELERY_BEAT_SCHEDULER": "celery.beat:Scheduler"}
    assert "W001" not in site.manage("check", "--database", "default", **other).stderr
    Schedule.objects.create(name="a", task="shop.echo", cron="@daily")
    assert "W001" in site.manage("check", "--database", "default", **other).stderr
    assert "W001" not in site.manage("check", "--database", "default").stderr
    beat = site.beat(**other)
    wait_for(lambda: "celery beat -S reliable" in beat.output)


def test_django_has_no_warning_about_the_tables(db):
    done = db.manage("check", "celery_reliable", "--database", "default", "--fail-level", "WARNING")
    assert done.returncode == 0, done.stderr


def test_the_migrations_match_the_models(db):
    done = db.manage("makemigrations", "celery_reliable", "--check", "--dry-run")
    assert done.returncode == 0, done.stdout
