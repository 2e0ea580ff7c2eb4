import django.db.models.deletion
from django.db import migrations, models

import celery_reliable.db.clock
import celery_reliable.db.columns
import celery_reliable.models.schedule_fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="BreakerState",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("key", celery_reliable.db.columns.AnyTextField()),
                ("failures", models.IntegerField(default=0)),
                ("open_until", celery_reliable.db.clock.InstantField(db_index=True, null=True)),
                ("probe", celery_reliable.db.columns.ExactCharField(max_length=512, null=True)),
                ("check_at", celery_reliable.db.clock.InstantField(db_index=True, null=True)),
                (
                    "changed_at",
                    celery_reliable.db.clock.InstantField(
                        db_default=celery_reliable.db.clock.Now(), db_index=True
                    ),
                ),
            ],
            options={
                "verbose_name": "breaker",
                "permissions": (("reset_breaker", "Can reset breaker"),),
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    celery_reliable.db.columns.ExactCharField(
                        max_length=512, primary_key=True, serialize=False
                    ),
                ),
                ("task", celery_reliable.db.columns.ExactCharField(max_length=255)),
                ("queue", celery_reliable.db.columns.ExactCharField(db_default="", max_length=255)),
                ("priority", models.SmallIntegerField(db_default=0)),
                ("message", models.BinaryField()),
                ("revision", models.IntegerField(db_default=0)),
                ("retried", models.BooleanField(db_default=False)),
                ("policy", celery_reliable.db.columns.AnyTextField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "pending"),
                            ("running", "running"),
                            ("succeeded", "succeeded"),
                            ("gave_up", "gave up"),
                            ("cancelled", "cancelled"),
                        ],
                        db_default="pending",
                        max_length=9,
                    ),
                ),
                (
                    "phase",
                    models.SmallIntegerField(
                        choices=[
                            (1, "Waiting"),
                            (2, "Sent"),
                            (3, "Running"),
                            (4, "Following Up"),
                            (5, "Behind"),
                            (6, "Held"),
                            (7, "Succeeded"),
                            (8, "Gave Up"),
                            (9, "Cancelled"),
                            (10, "Forwarded"),
                        ],
                        db_default=1,
                    ),
                ),
                ("attempts", models.IntegerField(db_default=0)),
                ("crashes", models.IntegerField(db_default=0)),
                ("sends", models.IntegerField(db_default=0)),
                (
                    "enqueued_at",
                    celery_reliable.db.clock.InstantField(
                        db_default=celery_reliable.db.clock.Now()
                    ),
                ),
                (
                    "due_at",
                    celery_reliable.db.clock.InstantField(
                        db_default=celery_reliable.db.clock.Now()
                    ),
                ),
                (
                    "wake_at",
                    celery_reliable.db.clock.InstantField(
                        db_default=celery_reliable.db.clock.Now()
                    ),
                ),
                ("started_at", celery_reliable.db.clock.InstantField(null=True)),
                ("finished_at", celery_reliable.db.clock.InstantField(null=True)),
                ("expires_at", celery_reliable.db.clock.InstantField(null=True)),
                ("held_since", celery_reliable.db.clock.InstantField(null=True)),
                ("token", models.CharField(max_length=32, null=True)),
                ("lease", models.FloatField(db_default=0)),
                (
                    "worker",
                    celery_reliable.db.columns.ExactCharField(db_default="", max_length=255),
                ),
                (
                    "reason",
                    models.CharField(
                        choices=[
                            ("exhausted", "its attempts were spent"),
                            ("crashed", "its last attempt crashed"),
                            ("not_retryable", "its error is not one to retry"),
                            ("requested", "its body gave up"),
                            ("breaker_open", "its breaker stayed open"),
                            ("unknown_task", "no worker knew it"),
                            ("undeliverable", "the broker refused its message"),
                            ("corrupt", "its row is corrupt"),
                            ("operator", "an operator cancelled it"),
                            ("revoked", "it was revoked"),
                            ("expired", "it expired"),
                            ("ignored", "its body raised Ignore"),
                            ("replaced", "it was replaced by another task"),
                            ("duplicate", "it took the outcome of the job that holds its key"),
                            ("sent", "its message was published, and no worker took it as a job"),
                        ],
                        db_default="",
                        max_length=16,
                    ),
                ),
                ("error", celery_reliable.db.columns.AnyTextField(db_default="")),
                ("result", models.BinaryField(null=True)),
                ("continuation_owed", models.BooleanField(db_default=False)),
                (
                    "hook",
                    models.CharField(
                        choices=[
                            ("", "none"),
                            ("owed", "still to run"),
                            ("done", "done"),
                            ("failed", "failed every time"),
                        ],
                        db_default="",
                        max_length=6,
                    ),
                ),
                ("follow_ups", models.IntegerField(db_default=0)),
                ("follow_up_error", celery_reliable.db.columns.AnyTextField(db_default="")),
                ("idempotency_key", celery_reliable.db.columns.AnyTextField(db_default="")),
                ("key_digest", models.CharField(max_length=32, null=True)),
                ("held_key", models.CharField(max_length=32, null=True)),
                ("held_until", celery_reliable.db.clock.InstantField(null=True)),
                ("arguments_digest", models.CharField(max_length=32, null=True)),
                (
                    "duplicate_of",
                    celery_reliable.db.columns.ExactCharField(max_length=512, null=True),
                ),
                ("ordering_key", celery_reliable.db.columns.AnyTextField(db_default="")),
                ("line", models.CharField(max_length=32, null=True)),
                ("position", models.BigIntegerField(db_default=0)),
                ("turn", models.CharField(max_length=32, null=True)),
                ("turn_over", models.CharField(max_length=32, null=True)),
                ("breaker_key", celery_reliable.db.columns.AnyTextField(db_default="")),
                ("breaker", models.CharField(max_length=32, null=True)),
                ("scheduled_for", celery_reliable.db.clock.InstantField(null=True)),
            ],
            options={
                "permissions": (
                    ("retry_job", "Can retry job"),
                    ("run_job", "Can run job now"),
                    ("cancel_job", "Can cancel job"),
                ),
                "abstract": False,
                "default_permissions": ("view", "delete"),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Lease",
            fields=[
                ("token", models.CharField(max_length=32, primary_key=True, serialize=False)),
                (
                    "job_id",
                    celery_reliable.db.columns.ExactCharField(
                        db_index=True, max_length=512, null=True
                    ),
                ),
                ("until", celery_reliable.db.clock.InstantField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Process",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("kind", models.CharField(max_length=7)),
                ("name", celery_reliable.db.columns.ExactCharField(max_length=255)),
                ("seen_at", celery_reliable.db.clock.InstantField()),
                ("gone", models.BooleanField(default=False)),
                ("holding", models.JSONField(default=list)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("count", models.BigIntegerField(default=0)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name_plural": "overview",
                "abstract": False,
                "proxy": True,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [],
                "constraints": [],
            },
            bases=("celery_reliable.job",),
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("name", celery_reliable.db.columns.ExactCharField(max_length=512, unique=True)),
                ("task", celery_reliable.db.columns.ExactCharField(max_length=255)),
                (
                    "args",
                    models.JSONField(
                        blank=True,
                        decoder=celery_reliable.models.schedule_fields.ArgumentsDecoder,
                        default=list,
                        encoder=celery_reliable.models.schedule_fields.ArgumentsEncoder,
                        help_text='A JSON list, such as [7, "eu"].',
                        null=True,
                    ),
                ),
                (
                    "kwargs",
                    models.JSONField(
                        blank=True,
                        decoder=celery_reliable.models.schedule_fields.ArgumentsDecoder,
                        default=dict,
                        encoder=celery_reliable.models.schedule_fields.ArgumentsEncoder,
                        help_text='A JSON object, such as {"dry_run": true}.',
                        null=True,
                    ),
                ),
                ("enabled", models.BooleanField(db_default=True, default=True)),
                (
                    "cron",
                    models.CharField(
                        blank=True,
                        db_default="",
                        default="",
                        help_text="Minute, hour, day of month, month, day of week: 30 2 * * mon-fri.",
                        max_length=1000,
                    ),
                ),
                (
                    "both_days",
                    models.BooleanField(
                        db_default=False,
                        default=False,
                        help_text="As in Celery's crontab. In cron, a match of either one is enough.",
                        verbose_name="both day fields must match",
                    ),
                ),
                (
                    "every",
                    celery_reliable.models.schedule_fields.DurationField(
                        blank=True, help_text="An interval, such as 90s or 1h30m.", null=True
                    ),
                ),
                (
                    "at",
                    celery_reliable.db.clock.InstantField(
                        blank=True, help_text="A single time.", null=True
                    ),
                ),
                (
                    "timezone",
                    models.CharField(
                        blank=True,
                        db_default="",
                        default="",
                        help_text="Empty means the Celery app's.",
                        max_length=64,
                        verbose_name="time zone",
                    ),
                ),
                ("starts_at", celery_reliable.db.clock.InstantField(blank=True, null=True)),
                ("ends_at", celery_reliable.db.clock.InstantField(blank=True, null=True)),
                (
                    "jitter",
                    celery_reliable.models.schedule_fields.DurationField(
                        blank=True, help_text="Delay each job by up to this much.", null=True
                    ),
                ),
                (
                    "misfire",
                    models.CharField(
                        choices=[
                            ("latest", "fire the latest"),
                            ("all", "fire each"),
                            ("skip", "skip them"),
                        ],
                        db_default="latest",
                        default="latest",
                        help_text="For occurrences that are found over a minute late.",
                        max_length=16,
                    ),
                ),
                (
                    "overlap",
                    models.CharField(
                        choices=[("allow", "allow"), ("skip", "skip the fire")],
                        db_default="allow",
                        default="allow",
                        help_text="When an earlier job of this schedule has not ended.",
                        max_length=16,
                    ),
                ),
                (
                    "queue",
                    celery_reliable.db.columns.ExactCharField(
                        blank=True, db_default="", default="", max_length=255
                    ),
                ),
                ("priority", models.PositiveSmallIntegerField(blank=True, null=True)),
                (
                    "options",
                    models.JSONField(
                        blank=True,
                        decoder=celery_reliable.models.schedule_fields.ArgumentsDecoder,
                        default=dict,
                        encoder=celery_reliable.models.schedule_fields.ArgumentsEncoder,
                        help_text='For apply_async, such as {"expires": 3600}.',
                        null=True,
                    ),
                ),
                (
                    "created_at",
                    celery_reliable.db.clock.InstantField(
                        db_default=celery_reliable.db.clock.Now(), editable=False
                    ),
                ),
                (
                    "next_fire_at",
                    celery_reliable.db.clock.InstantField(db_index=True, editable=False, null=True),
                ),
                ("last_fired_at", celery_reliable.db.clock.InstantField(editable=False, null=True)),
                (
                    "last_error",
                    celery_reliable.db.columns.AnyTextField(
                        db_default="", default="", editable=False
                    ),
                ),
                (
                    "planned_for",
                    models.CharField(db_default="", default="", editable=False, max_length=32),
                ),
                (
                    "checked",
                    celery_reliable.db.columns.AnyTextField(
                        db_default="", default="", editable=False
                    ),
                ),
                (
                    "edited",
                    celery_reliable.db.columns.ComputedField(
                        db_persist=True,
                        expression=models.Case(
                            models.When(
                                checked=celery_reliable.db.columns.Snapshot(
                                    "task",
                                    "args",
                                    "kwargs",
                                    "queue",
                                    "priority",
                                    "options",
                                    "cron",
                                    "both_days",
                                    "every",
                                    "at",
                                    "timezone",
                                    "starts_at",
                                    "ends_at",
                                    "enabled",
                                    "jitter",
                                    "misfire",
                                    "overlap",
                                    "retired",
                                ),
                                then=0,
                            ),
                            default=1,
                        ),
                        output_field=models.SmallIntegerField(),
                    ),
                ),
                ("declared", celery_reliable.db.columns.AnyTextField(editable=False, null=True)),
                ("declared_digest", models.CharField(editable=False, max_length=32, null=True)),
                ("retired", models.BooleanField(db_default=False, default=False, editable=False)),
            ],
            options={
                "permissions": (
                    ("enable_schedule", "Can enable schedule"),
                    ("disable_schedule", "Can disable schedule"),
                    ("run_schedule", "Can run schedule now"),
                ),
                "abstract": False,
                "default_permissions": ("add", "change", "delete", "view"),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["edited"], name="reliable_schedule_edited"),
                    celery_reliable.db.columns.SparseIndex(
                        fields=["declared_digest"], name="reliable_schedule_declared"
                    ),
                ],
            },
        ),
        migrations.AddField(
            model_name="job",
            name="schedule",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="jobs",
                to="celery_reliable.schedule",
            ),
        ),
        migrations.CreateModel(
            name="Skip",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("first", celery_reliable.db.clock.InstantField()),
                ("last", celery_reliable.db.clock.InstantField()),
                ("count", models.IntegerField(null=True)),
                ("reason", models.CharField(max_length=7)),
                (
                    "recorded_at",
                    celery_reliable.db.clock.InstantField(
                        db_default=celery_reliable.db.clock.Now(), db_index=True
                    ),
                ),
                (
                    "schedule",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="skips",
                        to="celery_reliable.schedule",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("task", celery_reliable.db.columns.ExactCharField(max_length=255)),
                ("number", models.IntegerField()),
                ("worker", celery_reliable.db.columns.ExactCharField(max_length=255)),
                ("started_at", celery_reliable.db.clock.InstantField(null=True)),
                ("finished_at", celery_reliable.db.clock.InstantField(null=True)),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("crashed", "Crashed"),
                            ("snoozed", "Snoozed"),
                            ("handed_back", "Handed Back"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=11,
                    ),
                ),
                ("error", celery_reliable.db.columns.AnyTextField(default="")),
                ("traceback", celery_reliable.db.columns.AnyTextField(default="")),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="celery_reliable.job",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["finished_at"], name="reliable_attempt_finished")],
            },
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["phase", "wake_at"], name="reliable_job_wake"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["phase", "queue", "priority", "wake_at"],
                name="reliable_job_sent",
                where=models.Q(("phase", 2)),
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["expires_at"], name="reliable_job_expires"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["held_key"], name="reliable_job_held_key", unique=True
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["turn"], name="reliable_job_turn", unique=True
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["turn_over"], name="reliable_job_turn_over"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["line", "state", "enqueued_at", "position"], name="reliable_job_line"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["breaker", "phase", "due_at"], name="reliable_job_breaker"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["schedule", "phase"], name="reliable_job_schedule"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["key_digest"], name="reliable_job_key"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["held_since"], name="reliable_job_held_since"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["duplicate_of"], name="reliable_job_duplicate_of"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=celery_reliable.db.columns.SparseIndex(
                fields=["state", "phase"],
                name="reliable_job_owing",
                where=models.Q(
                    ("phase__lt", 7), ("state__in", ["succeeded", "gave_up", "cancelled"])
                ),
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["queue", "enqueued_at"], name="reliable_job_queue"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["enqueued_at"], name="reliable_job_enqueued"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["task", "enqueued_at"], name="reliable_job_task"),
        ),
    ]
