"""One Django project for every Celery-based system, with default settings throughout."""

import pymysql

from .body import CONFIG

pymysql.install_as_MySQLdb()

SECRET_KEY = "bench"
TIME_ZONE = "UTC"
DATABASES = {"default": CONFIG["database"] | {"CONN_MAX_AGE": CONFIG.get("conn_max_age", 0)}}
CELERY_BROKER_URL = CONFIG["broker"]
CELERY_IMPORTS = ["benchmarks.tasks"]
CELERY_RESULT_BACKEND = CONFIG["broker"] if CONFIG.get("results") else None
INSTALLED_APPS = []

match CONFIG["system"]:
    case "celery_reliable":
        INSTALLED_APPS = ["celery_reliable"]
        CELERY_BEAT_SCHEDULER = "reliable"
    case "django-celery-results":
        INSTALLED_APPS = ["django_celery_results"]
        CELERY_RESULT_BACKEND = "django-db"
        CELERY_TASK_ACKS_LATE = CELERY_TASK_TRACK_STARTED = True
    case "django-celery-beat":
        INSTALLED_APPS = ["django_celery_beat"]
        CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
    case "RedBeat":
        CELERY_BEAT_SCHEDULER = "redbeat.RedBeatScheduler"
        CELERY_REDBEAT_REDIS_URL = CONFIG["broker"]
        CELERY_BEAT_MAX_LOOP_INTERVAL = 5

if CONFIG.get("django_tasks"):
    TASKS = {"default": {"BACKEND": "celery_reliable.django_tasks.ReliableBackend"}}
    CELERY_IMPORTS += ["benchmarks.django_job"]

if CONFIG.get("admin"):
    from tests.project import web_settings as web

    INSTALLED_APPS += [app for app in web.INSTALLED_APPS if app.startswith("django.")]
    MIDDLEWARE, TEMPLATES, ROOT_URLCONF = web.MIDDLEWARE, web.TEMPLATES, web.ROOT_URLCONF
    ALLOWED_HOSTS, STATIC_URL = web.ALLOWED_HOSTS, web.STATIC_URL
