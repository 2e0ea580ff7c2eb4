import json
import os

import pymysql

pymysql.install_as_MySQLdb()

SECRET_KEY = "chaos"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["celery_reliable", "chaos"]
DATABASES = {"default": json.loads(os.environ["CHAOS_DATABASE"])}
CELERY_RELIABLE_LEASE = 3
CELERY_BROKER_URL = os.environ["CHAOS_BROKER"]
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_BEAT_SCHEDULER = "celery_reliable.beat:DatabaseScheduler"
CELERY_IMPORTS = ["chaos.tasks"]
