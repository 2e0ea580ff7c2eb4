import json
import os

import pymysql

from .flow_control import LEASE

pymysql.install_as_MySQLdb()

SECRET_KEY = "chaos"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["celery_reliable", "chaos"]
DATABASES = {"default": json.loads(os.environ["CHAOS_DATABASE"])}
CELERY_RELIABLE_LEASE = LEASE
# In the main queue's backlog a job would keep its place for minutes, and no limit would be tried.
CELERY_TASK_QUEUES = {name: {"routing_key": name} for name in ("celery", "limited", "debounced")}
CELERY_BROKER_URL = os.environ["CHAOS_BROKER"]
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_BEAT_SCHEDULER = "celery_reliable.beat:DatabaseScheduler"
CELERY_IMPORTS = ["chaos.tasks"]

#: This process runs version 0.1.0.
IS_RELEASE = bool(os.environ.get("CHAOS_RELEASE"))
if not IS_RELEASE:
    CELERY_IMPORTS += ["chaos.feature_tasks"]
    TASKS = {
        "default": {
            "BACKEND": "celery_reliable.django_tasks.ReliableBackend",
            "OPTIONS": {"backoff": [0.2] * 30},
        }
    }

HAS_RESULTS = bool(os.environ.get("CHAOS_RESULTS"))
if HAS_RESULTS:
    INSTALLED_APPS += ["django_celery_results"]
    CELERY_RESULT_BACKEND = "django-db"
    CELERY_RESULT_EXPIRES = None
