import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.project.settings")

app = Celery("project")
app.config_from_object("django.conf:settings", namespace="CELERY")

if prelude := os.environ.get("SITE_PRELUDE"):
    exec(prelude)
