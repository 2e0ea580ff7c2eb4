import faulthandler
import gc
import os
import signal
import sys

from celery import Celery
from celery.signals import worker_init

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.project.settings")

app = Celery("project")
app.config_from_object("django.conf:settings", namespace="CELERY")

if "SITE_PRELUDE" in os.environ and "worker" in sys.argv:
    # The suite starts hundreds, and Celery walks every imported object before each fork.
    gc.disable()
    # A test that fails asks where each thread is. Other processes ignore this signal.
    stacks = os.open(f"{os.environ['SITE']}/stacks", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    faulthandler.register(signal.SIGURG, stacks)

    @worker_init.connect
    def collect_only_what_comes_later(**_):
        gc.freeze()
        gc.enable()


if prelude := os.environ.get("SITE_PRELUDE"):
    exec(prelude)
