"""What changes in the tables that stay, and in the jobs before they are copied."""

import hashlib
import json
from contextlib import suppress

from django.conf import settings
from django.db import migrations, models

from celery_reliable.db.clock import InstantField, Now
from celery_reliable.db.columns import AnyTextField, ComputedField, ExactCharField, Snapshot
from celery_reliable.models.schedule_fields import ArgumentsField, TimeField

DERIVED = {"editable": False, "serialize": False}
EMPTY = {"default": "", "db_default": ""}
SNAPSHOT = Snapshot(
    *("name", "task", "args", "kwargs", "queue", "priority", "options", "cron", "both_days"),
    *("every", "at", "timezone", "starts_at", "ends_at", "enabled", "jitter", "misfire"),
    *("overlap", "retired", "custom", "planned_for"),
    models.ExpressionWrapper(models.Q(next_fire_at__isnull=True), models.BooleanField()),
)
ADDED = {
    "description": AnyTextField(blank=True, **EMPTY),
    "total_run_count": models.BigIntegerField(default=0, db_default=0, editable=False),
    "last_occurrence": TimeField(null=True, editable=False),
    "custom": ExactCharField(max_length=255, editable=False, **EMPTY),
    "planned_zone": ExactCharField(max_length=64, **EMPTY, **DERIVED),
    "leased_until": InstantField(null=True, **DERIVED),
    "edited": ComputedField(
        expression=models.Case(models.When(checked=SNAPSHOT, then=0), default=1),
        output_field=models.SmallIntegerField(),
        db_persist=True,
        serialize=False,
    ),
}
#: Their columns stay as they are.
ALTERED = {
    "args": ArgumentsField(default=list, help_text='A JSON list, such as [7, "eu"].'),
    "kwargs": ArgumentsField(default=dict, help_text='A JSON object, such as {"dry_run": true}.'),
    "options": ArgumentsField(
        default=dict, help_text='For apply_async, such as {"expires": 3600}.'
    ),
    "at": TimeField(null=True, blank=True, help_text="A single time."),
    "starts_at": TimeField(null=True, blank=True),
    "ends_at": TimeField(null=True, blank=True),
    "created_at": TimeField(db_default=Now(), editable=False),
    "last_fired_at": TimeField(null=True, editable=False),
    "next_fire_at": TimeField(null=True, db_index=True, **DERIVED),
    "last_error": AnyTextField(**EMPTY, **DERIVED),
    "planned_for": models.CharField(max_length=32, **EMPTY, **DERIVED),
    "checked": AnyTextField(**EMPTY, **DERIVED),
}
SWITCHES = ("ignore_result", "retry", "mandatory", "immediate")


def keep_meanings(apps, schema_editor):
    """Spell what is stored so that it fires as it did."""
    rows = apps.get_model("celery_reliable", "Schedule")._base_manager.using(
        schema_editor.connection.alias
    )
    # A single time that has passed, and that no beat was going to fire, must not fire late now.
    passed = rows.filter(at__lte=Now(), next_fire_at=None).exclude(planned_for="")
    passed.update(last_occurrence=models.F("at"))
    # Six fields with a "?" for the hour or the month are now taken for AWS's dialect.
    for pk, cron in list(rows.filter(cron__contains="?").values_list("pk", "cron")):
        fields = cron.split()
        if len(fields) >= 6 and "?" in fields:
            rows.filter(pk=pk).update(cron=cron.replace("?", "*"))
    for pk, options in list(rows.values_list("pk", "options")):
        given = options if isinstance(options, dict) else {}
        if loose := [name for name in SWITCHES if given.get(name) not in (None, True, False)]:
            rows.filter(pk=pk).update(options=given | {name: bool(given[name]) for name in loose})


def scope_keys_by_schema(apps, schema_editor):
    """With django-tenants, a key that is held now must still stop its own tenant's repeats."""
    if not hasattr(settings, "TENANT_APPS") or hasattr(settings, "CELERY_RELIABLE_KEY_SCOPE"):
        return
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    jobs = apps.get_model("celery_reliable", "Job")._base_manager.using(
        schema_editor.connection.alias
    )
    keyed = jobs.filter(key_digest__isnull=False).exclude(state="succeeded", held_key=None)
    rows = keyed.values_list("pk", "task", "key_digest", "policy", "message")
    for pk, task, key_digest, policy, message in rows.iterator(100):
        with suppress(ValueError, LookupError):  # a damaged row stays as it is
            schema = json.loads(bytes(message).split(b"\n", 2)[1])["headers"].get("_schema_name")
            if schema not in (None, public):
                rules = json.dumps(json.loads(policy) | {"scope": schema}, separators=(",", ":"))
                key = hashlib.sha256(json.dumps([task, key_digest, schema]).encode()).hexdigest()
                jobs.filter(pk=pk).update(policy=rules)
                jobs.filter(pk=pk, held_key__isnull=False).update(held_key=key[:32])


class Migration(migrations.Migration):
    dependencies = [
        ("celery_reliable", "0001_initial"),
    ]

    operations = [
        # A generated column cannot be altered.
        migrations.RemoveIndex("schedule", "reliable_schedule_edited"),
        migrations.RemoveField("schedule", "edited"),
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.AlterField("schedule", *pair) for pair in ALTERED.items()]
        ),
        *(migrations.AddField("schedule", *pair) for pair in ADDED.items()),
        migrations.AddIndex(
            "schedule", models.Index(fields=["edited"], name="reliable_schedule_edited")
        ),
        migrations.AddIndex(
            "schedule", models.Index(fields=["planned_zone"], name="reliable_schedule_zone")
        ),
        migrations.AddField("process", "about", models.JSONField(null=True)),
        migrations.AddField("process", "started_at", InstantField(null=True)),
        migrations.AddField("process", "stopped_at", InstantField(null=True)),
        migrations.RunPython(keep_meanings, migrations.RunPython.noop),
        migrations.RunPython(scope_keys_by_schema, migrations.RunPython.noop),
    ]
