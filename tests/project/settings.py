"""The project that the tests' workers run. SITE names a folder with a JSON file of overrides."""

import importlib.util
import json
import os
from pathlib import Path

import pymysql

if not importlib.util.find_spec("MySQLdb"):
    pymysql.install_as_MySQLdb()

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["*"]
TIME_ZONE = "UTC"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["celery_reliable", "tests.project.shop", "django_celery_results"]
CELERY_RELIABLE_LEASE = 2
CELERY_BROKER_URL = "memory://"
CELERY_BEAT_SCHEDULER = "celery_reliable.beat:DatabaseScheduler"
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_IMPORTS = [f"tests.project.shop.{name}" for name in ("tasks", "habits", "payments")]

if "SITE" in os.environ:
    globals().update(
        json.loads((Path(os.environ["SITE"]) / os.environ["SITE_SETTINGS"]).read_text())
    )
