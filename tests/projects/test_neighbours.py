"""Other apps in INSTALLED_APPS: caches of queries, and models with the names of ours."""

import pytest
from django.apps import apps
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

from celery_reliable.checks import require_ready

EVERYTHING = {"*.*": {"ops": "all", "timeout": 60}}
OURS = [model._meta.db_table for model in apps.get_app_config("celery_reliable").get_models()]


def found(check_id):
    return [message for message in run_checks() if message.id == f"celery_reliable.{check_id}"]


@pytest.fixture
def install(monkeypatch):
    def install(library):
        is_installed = apps.is_installed
        monkeypatch.setattr(apps, "is_installed", lambda app: app == library or is_installed(app))

    return install


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        ("cachalot", {}),
        ("cachalot", {"CACHALOT_DATABASES": ["default"]}),
        ("cachalot", {"CACHALOT_UNCACHABLE_TABLES": ["celery_reliable_job"]}),
        ("cachalot", {"CACHALOT_ONLY_CACHABLE_APPS": ["shop", "celery_reliable"]}),
        ("cachalot", {"CACHALOT_ONLY_CACHABLE_TABLES": ["celery_reliable_job"]}),
        ("cacheops", {"CACHEOPS": EVERYTHING}),
        ("cacheops", {"CACHEOPS": {"*.*": {}}, "CACHEOPS_DEFAULTS": {"ops": "get"}}),
        (
            "cacheops",
            {"CACHEOPS": {"celery_reliable.*": None, "celery_reliable.Job": {"ops": "get"}}},
        ),
    ],
)
def test_a_cache_of_the_ledgers_queries_is_refused(install, library, settings):
    install(library)
    with override_settings(**settings):
        (error,) = found("E007")
        assert library in error.msg and library.upper() in error.msg
        with pytest.raises(ImproperlyConfigured, match=library):
            require_ready()


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        (None, {"CACHEOPS": EVERYTHING}),
        ("cachalot", {"CACHALOT_UNCACHABLE_APPS": ["celery_reliable"]}),
        ("cachalot", {"CACHALOT_UNCACHABLE_TABLES": OURS}),
        ("cachalot", {"CACHALOT_ENABLED": False}),
        ("cachalot", {"CACHALOT_DATABASES": ["replica"]}),
        ("cachalot", {"CACHALOT_ONLY_CACHABLE_APPS": ["shop"]}),
        ("cachalot", {"CACHALOT_ONLY_CACHABLE_TABLES": ["auth_user"]}),
        ("cacheops", {}),
        ("cacheops", {"CACHEOPS": EVERYTHING | {"celery_reliable.*": None}}),
        ("cacheops", {"CACHEOPS": EVERYTHING, "CACHEOPS_ENABLED": False}),
        ("cacheops", {"CACHEOPS": {"*.*": {"timeout": 60}, "shop.*": {"ops": "all"}}}),
        ("cacheops", {"CACHEOPS": {"*.*": None}, "CACHEOPS_DEFAULTS": {"ops": "all"}}),
    ],
)
def test_a_cache_that_leaves_the_ledger_out_is_accepted(install, library, settings):
    install(library)
    with override_settings(**settings):
        assert found("E007") == []


def test_a_model_that_ours_hides_in_the_shell_is_named(db):
    (db.folder / "blog").mkdir()
    (db.folder / "blog/models.py").write_text(
        "from django.db import models\nclass Tag(models.Model): ..."
    )
    code = (
        "import django; from django.core.management import call_command; django.setup()\n"
        "call_command('check'); call_command('shell', '-c', 'print(Tag)')"
    )
    first = db.spawn("-c", code, INSTALLED_APPS=["celery_reliable", "blog"])
    last = db.spawn("-c", code, INSTALLED_APPS=["blog", "celery_reliable"])
    assert first.popen.wait(30) == last.popen.wait(30) == 0, first.output + last.output
    assert "celery_reliable.W003" in first.output and "blog.Tag" in first.output
    assert "W003" not in last.output and "blog.models.Tag" in last.output
