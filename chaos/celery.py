import os
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import time_machine
from celery import Celery, signals

os.environ["DJANGO_SETTINGS_MODULE"] = "chaos.settings"

if os.environ.get("CHAOS_WRONG_CLOCK"):
    time_machine.travel(datetime.now(UTC) + timedelta(minutes=10)).start()

app = Celery("chaos")
app.config_from_object("django.conf:settings", namespace="CELERY")


@signals.import_modules.connect
def sabotage(**_):
    """Take a safeguard out, to show that the checker notices."""
    if os.environ.get("CHAOS_WITHOUT") == "token":
        from celery_reliable.ledger import endings, recovery

        recovery.lost = recovery.end_transaction_of = lambda _: []  # which would stop it first
        end = endings.end
        endings.end = lambda each: end([replace(ending, token=None) for ending in each])
    elif os.environ.get("CHAOS_WITHOUT") == "sweeper":
        from celery_reliable.maintenance.sweeper import Sweeper

        Sweeper.sweep = lambda self: 1
    elif os.environ.get("CHAOS_WITHOUT") == "retries":
        from celery_reliable.execution.retrying import Retries

        Retries.further = lambda self, **_: []
