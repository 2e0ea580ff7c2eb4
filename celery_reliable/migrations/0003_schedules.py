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


class Migration(migrations.Migration):
    dependencies = [
        ("celery_reliable", "0002_key_scopes"),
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
        migrations.RunPython(keep_meanings, migrations.RunPython.noop),
    ]
