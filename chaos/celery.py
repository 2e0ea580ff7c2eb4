import logging
import os
import re
from datetime import UTC, datetime, timedelta

import time_machine
from celery import Celery, signals

from .journal import note
from .sabotage import sabotage

os.environ["DJANGO_SETTINGS_MODULE"] = "chaos.settings"

if os.environ.get("CHAOS_WRONG_CLOCK"):
    time_machine.travel(datetime.now(UTC) + timedelta(minutes=10)).start()

app = Celery("chaos")
app.config_from_object("django.conf:settings", namespace="CELERY")
signals.import_modules.connect(sabotage)


def note_unstoppable(record):
    """Such a body is excused from its limit only once its worker has logged the error."""
    if found := re.match(r"This pool cannot stop the body of job '(.+?)'", record.getMessage()):
        note("unstoppable", found[1])
    return True


if os.environ.get("CHAOS_POOL") == "threads":
    logging.getLogger("celery_reliable").addFilter(note_unstoppable)
