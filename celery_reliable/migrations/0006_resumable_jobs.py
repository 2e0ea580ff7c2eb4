"""The tables of steps, events, progress and tags."""

from django.db import migrations, models

from celery_reliable.db import schema_changes as schema
from celery_reliable.db.clock import InstantField, Now
from celery_reliable.db.columns import AnyTextField


def vacuum_eagerly(apps, editor):
    for name in ("Step", "Report"):
        schema.vacuum_eagerly(editor, apps.get_model("celery_reliable", name))


class Migration(migrations.Migration):
    dependencies = [
        ("celery_reliable", "0005_flow_control"),
    ]

    operations = [
        migrations.CreateModel(
            name="Report",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_column="job",
                        db_constraint=False,
                        on_delete=models.CASCADE,
                        primary_key=True,
                        related_name="report",
                        serialize=False,
                        to="celery_reliable.job",
                    ),
                ),
                ("done", models.FloatField(null=True)),
                ("total", models.FloatField(null=True)),
                ("note", AnyTextField(db_default="")),
                ("state", AnyTextField(db_default="")),
                ("stored_meta", models.BinaryField(null=True)),
                ("closed_by", models.CharField(db_default="", max_length=32)),
                ("reported_at", InstantField(db_default=Now())),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="SentEvent",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("name", AnyTextField()),
                ("stored_payload", models.BinaryField()),
                ("sent_at", InstantField(db_default=Now())),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["sent_at"], name="reliable_event_by_time")],
            },
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("digest", models.CharField(max_length=32)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("step", "step"),
                            ("loop", "loop"),
                            ("checkpoint", "checkpoint"),
                            ("sleep", "sleep"),
                            ("wait", "wait"),
                        ],
                        max_length=10,
                    ),
                ),
                ("name", AnyTextField()),
                ("item", models.CharField(db_default="", max_length=32)),
                ("stored_value", models.BinaryField(null=True)),
                ("until", InstantField(null=True)),
                ("is_done", models.BooleanField(db_default=False)),
                ("token", models.CharField(max_length=32)),
                ("is_progress", models.BooleanField(db_default=False)),
                ("recorded_at", InstantField(db_default=Now())),
                (
                    "job",
                    models.ForeignKey(
                        db_column="job",
                        db_constraint=False,
                        db_index=False,
                        on_delete=models.CASCADE,
                        related_name="steps",
                        to="celery_reliable.job",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(fields=("job", "digest"), name="reliable_step_once")
                ],
            },
        ),
        migrations.CreateModel(
            name="Tag",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("text", AnyTextField()),
                ("digest", models.CharField(max_length=32)),
                ("scope", models.CharField(max_length=32)),
                (
                    "job",
                    models.ForeignKey(
                        db_column="job",
                        db_constraint=False,
                        on_delete=models.CASCADE,
                        related_name="tag_rows",
                        to="celery_reliable.job",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("digest", "scope", "job"), name="reliable_tag_once"
                    )
                ],
            },
        ),
        migrations.RunPython(
            vacuum_eagerly, migrations.RunPython.noop, atomic=False, hints={"model_name": "step"}
        ),
    ]
