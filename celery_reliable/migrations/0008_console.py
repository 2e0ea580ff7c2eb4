"""The console's tables, columns and pages. Each step is quick: the next migration has the rest."""

from django.db import migrations, models

from celery_reliable.db.clock import InstantField
from celery_reliable.db.columns import AnyTextField, ExactCharField

OPTIONS = {"abstract": False, "default_permissions": (), "base_manager_name": "objects"}
CHANGES = ("retried", "retried_afresh", "made_due", "cancelled", "stopped")


class Migration(migrations.Migration):
    dependencies = [
        ("celery_reliable", "0007_inbox"),
    ]

    operations = [
        migrations.CreateModel(
            name="Intervention",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "job",
                    models.ForeignKey(
                        db_column="job",
                        db_constraint=False,
                        on_delete=models.CASCADE,
                        related_name="+",
                        to="celery_reliable.job",
                    ),
                ),
                (
                    "change",
                    models.CharField(
                        choices=[(name, name.replace("_", " ")) for name in CHANGES], max_length=14
                    ),
                ),
                ("made_by", AnyTextField()),
                ("made_at", InstantField()),
            ],
            options={**OPTIONS},
        ),
        migrations.CreateModel(
            name="Summary",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("kind", models.CharField(max_length=5)),
                ("name", ExactCharField(max_length=255)),
                ("starts_at", InstantField()),
                ("seconds", models.IntegerField()),
                ("figures", AnyTextField()),
            ],
            options={
                **OPTIONS,
                "indexes": [
                    models.Index(fields=["seconds", "starts_at"], name="reliable_summary_period")
                ],
            },
        ),
        *(
            migrations.CreateModel(
                name=name,
                fields=[],
                options={**OPTIONS, "verbose_name_plural": name.lower(), "proxy": True},
                bases=("celery_reliable.job",),
            )
            for name in ("Queues", "Workers", "Tasks", "Errors")
        ),
        migrations.AlterModelOptions(
            name="job",
            options={
                "base_manager_name": "objects",
                "default_permissions": ("view", "delete"),
                "permissions": (
                    ("view_job_data", "Can view arguments, results and errors"),
                    ("retry_job", "Can retry job"),
                    ("run_job", "Can run job now"),
                    ("cancel_job", "Can cancel job"),
                    ("stop_job", "Can stop a job's running body"),
                ),
            },
        ),
        migrations.AddField("attempt", "error_class", ExactCharField(max_length=80, null=True)),
        migrations.AddField("attempt", "place", ExactCharField(max_length=200, null=True)),
        migrations.AddField("job", "family", ExactCharField(max_length=512, null=True)),
        migrations.AddField("process", "about", models.JSONField(null=True)),
        migrations.AddField("process", "started_at", InstantField(null=True)),
        migrations.AddField("process", "stopped_at", InstantField(null=True)),
    ]
