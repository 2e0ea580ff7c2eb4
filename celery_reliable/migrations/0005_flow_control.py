"""The tables of limits and pauses."""

from django.db import migrations, models

from celery_reliable.db import schema_changes as schema
from celery_reliable.db.clock import InstantField, Now
from celery_reliable.db.columns import AnyTextField, ExactCharField, SparseIndex


def vacuum_eagerly(apps, editor):
    for name in ("Limit", "Lane", "Place"):
        schema.vacuum_eagerly(editor, apps.get_model("celery_reliable", name))


class Migration(migrations.Migration):
    dependencies = [
        ("celery_reliable", "0004_ledger"),
    ]

    operations = [
        migrations.CreateModel(
            name="DeclaredLimit",
            fields=[
                ("source", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("quotas", AnyTextField()),
                ("given_at", InstantField()),
                ("is_applied", models.BooleanField(db_default=False)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Lane",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("limits", AnyTextField()),
                ("waits_at", models.CharField(max_length=32)),
                ("position", models.BigIntegerField()),
                ("job", models.BigIntegerField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["waits_at", "position", "job"], name="reliable_lane_queue")
                ],
            },
        ),
        migrations.CreateModel(
            name="Limit",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("text", AnyTextField()),
                ("digest", models.CharField(max_length=32)),
                ("given", AnyTextField(db_default="")),
                ("free", AnyTextField(db_default="")),
                ("count_after", InstantField(null=True)),
                ("has_queue", models.BooleanField(db_default=False)),
                ("look_at", InstantField(null=True)),
                ("used_at", InstantField(db_default=Now())),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [SparseIndex(fields=["look_at"], name="reliable_limit_look")],
            },
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("task", ExactCharField(max_length=255, null=True)),
                ("queue", ExactCharField(max_length=255, null=True)),
                ("key", AnyTextField(null=True)),
                ("digest", models.CharField(max_length=32, null=True)),
                ("reason", AnyTextField(db_default="")),
                ("paused_by", AnyTextField(db_default="")),
                ("paused_at", InstantField(db_default=Now())),
            ],
            options={
                "permissions": (("pause_jobs", "Can pause and resume jobs"),),
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    SparseIndex(fields=["task"], name="reliable_pause_task", unique=True),
                    SparseIndex(fields=["queue"], name="reliable_pause_queue", unique=True),
                    SparseIndex(fields=["digest"], name="reliable_pause_key", unique=True),
                ],
            },
        ),
        migrations.CreateModel(
            name="Place",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("gate", models.CharField(max_length=32)),
                ("job", models.BigIntegerField()),
                ("period", models.FloatField()),
                ("started_by", InstantField(null=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["gate", "started_by"], name="reliable_place_gate"),
                    models.Index(fields=["job", "period"], name="reliable_place_job"),
                    SparseIndex(
                        fields=["period", "started_by"],
                        name="reliable_place_age",
                        where=models.Q(("started_by__isnull", False)),
                    ),
                ],
            },
        ),
        migrations.RunPython(
            vacuum_eagerly, migrations.RunPython.noop, atomic=False, hints={"model_name": "place"}
        ),
    ]
