"""The table through which SQL enqueues."""

from django.db import migrations, models

from celery_reliable.db import schema_changes as schema
from celery_reliable.db.clock import InstantField, Now
from celery_reliable.db.columns import AnyTextField, ExactCharField, SparseIndex


def vacuum_eagerly(apps, editor):
    schema.vacuum_eagerly(editor, apps.get_model("celery_reliable", "Inbox"))


class Migration(migrations.Migration):
    dependencies = [
        ("celery_reliable", "0006_resumable_jobs"),
    ]

    operations = [
        migrations.CreateModel(
            name="Inbox",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("task", AnyTextField(null=True)),
                ("args", AnyTextField(null=True)),
                ("kwargs", AnyTextField(null=True)),
                ("tenant", AnyTextField(null=True)),
                ("inserted_at", InstantField(db_default=Now())),
                ("taken_until", InstantField(null=True)),
                ("passed_at", InstantField(null=True)),
                ("failures", models.SmallIntegerField(db_default=0)),
                ("waits_for", ExactCharField(db_default="", max_length=255)),
                ("placeholder", models.BigIntegerField(null=True)),
            ],
            options={
                "verbose_name": "inbox row",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["waits_for", "id"], name="reliable_inbox_in_order"),
                    SparseIndex(fields=["placeholder"], name="reliable_inbox_by_placeholder"),
                ],
            },
        ),
        migrations.RunPython(
            vacuum_eagerly, migrations.RunPython.noop, atomic=False, hints={"model_name": "inbox"}
        ),
    ]
