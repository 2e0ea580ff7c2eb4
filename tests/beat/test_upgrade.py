"""Rows as version 0.1.0 stored them."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from celery.schedules import crontab
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from celery_reliable import operations
from celery_reliable.models import Job, Schedule

HOUR = timedelta(hours=1)
NINE = datetime(2031, 1, 14, 9, tzinfo=UTC)
DECLARED = {"args": [7], "both_days": False, "cron": "0 9 * * *", "every": None, "jitter": None}
DECLARED |= {"kwargs": {}, "misfire": "latest", "options": {"expires": 60}, "overlap": "allow"}
DECLARED |= {"priority": None, "queue": "", "task": "shop.echo", "timezone": ""}
ROWS = {
    "question mark": {
        "cron": "0 12 * * ? *",
        "planned_for": "94c0ccc66a1d43e6f184c9c0c118651b",
        "next_fire_at": NINE + 2.2 * HOUR,
    },
    "est": {
        "cron": "0 9 * * *",
        "timezone": "EST",
        "options": {"ignore_result": "yes", "countdown": -1, "link": "", "argsrepr": ["hidden"]},
        "planned_for": "2c33710a929c1e0163d1c963a7d074b2",
        "next_fire_at": NINE - 19 * HOUR,
    },
    "code": DECLARED
    | {
        "declared": json.dumps(DECLARED),
        "declared_digest": "e41c772ba0478568712413790e77b424",
        "planned_for": "1940f9dddc1c3bc3aa745400f010f3a7",
        "next_fire_at": NINE,
    },
    "stuck": {"cron": "0 13 * * *", "planned_for": "off"},
    "fired": {"at": NINE, "last_fired_at": NINE, "planned_for": "x"},
    "passed": {"at": NINE, "enabled": False, "planned_for": "off"},
    "unseen": {"at": NINE + 4 * HOUR},
}


@pytest.mark.databases
def test_stored_rows_fire_as_they_would_have(start_beat, clock):
    call_command("migrate", "celery_reliable", "0001", verbosity=0)
    try:
        state = MigrationLoader(connection).project_state(("celery_reliable", "0001_initial"))
        rows = state.apps.get_model("celery_reliable", "Schedule")._base_manager
        for name, fields in ROWS.items():
            rows.create(name=name, **{"task": "shop.echo"} | fields)
    finally:
        call_command("migrate", "celery_reliable", verbosity=0)
    operations.set_enabled(Schedule.objects.all(), True)
    entry = {"task": "shop.echo", "schedule": crontab(0, 9), "args": [7]}
    beat = start_beat({"code": entry | {"options": {"expires": 60}}})
    clock.shift(HOUR)
    beat.tick()
    assert sorted(Job.objects.values_list("schedule__name", "scheduled_for")) == [
        ("code", NINE),
        ("est", NINE - 19 * HOUR),
        ("question mark", NINE + 2.2 * HOUR),
        ("question mark", NINE + 3.2 * HOUR),
        ("stuck", NINE + 4 * HOUR),
        ("unseen", NINE + 4 * HOUR),
    ]
    assert not Schedule.objects.exclude(last_error="").exists()
    assert Schedule.objects.get(declared__isnull=False).name == "code"
