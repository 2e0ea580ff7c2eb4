"""What the run itself does through the package: ``python -m chaos.errands NAME ARGUMENT...``.

Before an upgrade only version 0.1.0 can use the tables, so each is then a process of that version.
"""

import sys
from datetime import UTC, datetime

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction

from .celery import app

if __name__ == "__main__":
    django.setup()

from celery_reliable.broker.message import MARK
from celery_reliable.broker.publisher import publisher
from celery_reliable.models import Job, Schedule
from tests.harness.waiting import wait_for

from . import tasks
from .models import Item, Order
from .resuming import ITEMS

if settings.IS_RELEASE:
    from celery_reliable.ledger.due import Outgoing

    from celery_reliable.broker import dispatch as sending
else:
    from celery_reliable.broker import sending
    from celery_reliable.ledger.dispatch import Outgoing

SCHEDULES = [f"schedule{n}" for n in range(3)]


def install():
    call_command("migrate", run_syncdb=True, verbosity=0)
    Item.objects.bulk_create(Item(pk=pk) for pk in ITEMS)


def add_schedules(first):
    timing = {"every": 1, "starts_at": datetime.fromtimestamp(int(first), UTC), "misfire": "all"}
    for name in SCHEDULES:
        Schedule.objects.create(name=name, task=tasks.scheduled.name, args=[name], **timing)


def order(task, kind, name, *arguments):
    with transaction.atomic():
        job_id = task.delay(name, *arguments).id
        return Order.objects.create(name=name, kind=kind, job_id=job_id).job_id


def order_slow(*names):
    for name in names:
        order(tasks.slow, "slow", name)


def double_messages():
    columns = ["id", "task", "queue", "priority", "message", "revision"]
    columns += [] if settings.IS_RELEASE else ["kinds", "number"]
    recent = Job.objects.order_by("-enqueued_at").values_list(*columns)[:200]
    copies = [Outgoing(*row) for row in recent]
    wait_for(lambda: publisher(app).usable)
    messages = [sending.load(app, copy) for copy in copies]
    for copy, message in zip(copies, messages, strict=True):
        message.headers[MARK] = sending.mark(copy)
    publisher(app).publish(messages)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
