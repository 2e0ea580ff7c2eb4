"""The tables of 0003_ledger."""

from django.db import migrations, models
from django.db.models.functions import Least
from django.db.models.lookups import Exact, GreaterThanOrEqual

from celery_reliable.db.clock import InstantField, Now
from celery_reliable.db.columns import (
    AnyTextField,
    ComputedField,
    ExactCharField,
    IsNth,
    SparseIndex,
)

OPTIONS = {"abstract": False, "default_permissions": (), "base_manager_name": "objects"}
CHANGES = ("retried", "retried_afresh", "made_due", "cancelled", "stopped")
PHASES = [
    (1, "Waiting"),
    (2, "Sent"),
    (3, "Running"),
    (4, "Stopping"),
    (5, "Postponed"),
    (6, "Held"),
    (7, "Succeeded"),
    (8, "Gave Up"),
    (9, "Cancelled"),
    (10, "Forwarded"),
]
STATES = [
    ("pending", "pending"),
    ("running", "running"),
    ("succeeded", "succeeded"),
    ("gave_up", "gave up"),
    ("cancelled", "cancelled"),
    ("sent", "sent"),
]
STATE_OF_EACH_PHASE = (
    "pending pending running cancelled pending pending succeeded gave_up cancelled sent"
).split()

MODELS = [
    migrations.CreateModel(
        name="Job",
        fields=[
            ("queue", ExactCharField(db_default="", max_length=255)),
            ("priority", models.SmallIntegerField(db_default=0)),
            (
                "phase",
                models.SmallIntegerField(choices=PHASES, db_default=1),
            ),
            ("wake_at", InstantField(db_default=Now(), null=True)),
            ("sends", models.IntegerField(db_default=0)),
            ("token", models.CharField(max_length=32, null=True)),
            ("started_at", InstantField(null=True)),
            ("number", models.BigAutoField(primary_key=True, serialize=False)),
            ("revision", models.IntegerField(db_default=0)),
            ("kinds", models.SmallIntegerField(db_default=0)),
            (
                "state",
                models.CharField(choices=STATES, db_default="pending", max_length=9),
            ),
            ("attempts", models.IntegerField(db_default=0)),
            ("crashes", models.IntegerField(db_default=0)),
            ("deaths", models.SmallIntegerField(db_default=0)),
            ("ahead", models.BooleanField(db_default=False)),
            ("has_places", models.BooleanField(db_default=False)),
            ("worker", ExactCharField(db_default="", max_length=255)),
            ("enqueued_at", InstantField(db_default=Now())),
            ("due_at", InstantField(db_default=Now())),
            ("expires_at", InstantField(null=True)),
            ("finished_at", InstantField(null=True)),
            (
                "reason",
                models.CharField(
                    choices=[
                        ("exhausted", "its attempts were used up"),
                        ("crashed", "its last attempt crashed"),
                        ("not_retryable", "its error is not one to retry"),
                        ("requested", "its body gave up"),
                        ("breaker_open", "its breaker stayed open"),
                        ("unknown_task", "no worker knew it"),
                        ("undeliverable", "the broker refused its message"),
                        ("corrupt", "its row is corrupt"),
                        ("unreadable", "its message ended the workers that read it"),
                        ("bad_call", "its call could not be made"),
                        ("operator", "an operator cancelled it"),
                        ("stopped", "an operator stopped it"),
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
            ("error", AnyTextField(db_default="")),
            ("stored_result", models.BinaryField(null=True)),
            ("parent_id", ExactCharField(max_length=512, null=True)),
            ("root_id", ExactCharField(max_length=512, null=True)),
            ("family", ExactCharField(max_length=512, null=True)),
            (
                "schedule",
                models.ForeignKey(
                    db_constraint=False,
                    db_index=False,
                    null=True,
                    on_delete=models.DO_NOTHING,
                    related_name="jobs",
                    to="celery_reliable.schedule",
                ),
            ),
            ("scheduled_for", InstantField(null=True)),
            # Last, because PostgreSQL leaves the unchanged end of a row out of its log.
            ("id", ExactCharField(max_length=512, unique=True)),
            ("task", ExactCharField(max_length=255)),
            ("stored_rules", AnyTextField()),
            ("message", models.BinaryField()),
        ],
        options={
            "permissions": (
                ("view_job_data", "Can view arguments, results and errors"),
                ("retry_job", "Can retry job"),
                ("run_job", "Can run job now"),
                ("cancel_job", "Can cancel job"),
                ("stop_job", "Can stop a job's running body"),
            ),
            "abstract": False,
            "default_permissions": ("view", "delete"),
            "base_manager_name": "objects",
            "indexes": [
                models.Index(fields=["phase", "wake_at"], name="reliable_job_by_wake"),
                SparseIndex(
                    fields=["phase", "queue", "priority", "wake_at"],
                    name="reliable_job_by_route",
                    where=models.Q(("phase", 2)),
                ),
                SparseIndex(fields=["expires_at"], name="reliable_job_by_expiry"),
                SparseIndex(fields=["schedule", "phase"], name="reliable_job_by_schedule"),
                models.Index(fields=["enqueued_at"], name="reliable_job_by_time"),
                models.Index(fields=["queue", "enqueued_at"], name="reliable_job_by_queue"),
                models.Index(fields=["task", "enqueued_at"], name="reliable_job_by_task"),
                SparseIndex(fields=["family", "number"], name="reliable_job_by_family"),
            ],
            "constraints": [
                models.CheckConstraint(
                    condition=IsNth("state", "phase", words=STATE_OF_EACH_PHASE),
                    name="reliable_job_phase",
                ),
                models.CheckConstraint(
                    condition=Exact(
                        models.Q(("finished_at__isnull", False)),
                        models.Q(("phase__gte", 7), ("phase", 4), _connector="OR"),
                    ),
                    name="reliable_job_finished",
                ),
                models.CheckConstraint(
                    condition=models.Q(
                        models.Q(("phase", 3), ("phase", 4), _connector="OR", _negated=True),
                        models.Q(("started_at__isnull", False), ("token__isnull", False)),
                        _connector="OR",
                    ),
                    name="reliable_job_claimed",
                ),
                models.CheckConstraint(
                    condition=models.Q(("wake_at__isnull", False), ("phase", 6), _connector="OR"),
                    name="reliable_job_wakes",
                ),
                models.CheckConstraint(
                    condition=GreaterThanOrEqual(Least("attempts", "crashes", "sends"), 0),
                    name="reliable_job_counts",
                ),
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
        for name in ("Overview", "Queues", "Workers", "Tasks", "Errors")
    ),
    migrations.CreateModel(
        name="Attempt",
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
            ("task", ExactCharField(max_length=255)),
            ("number", models.IntegerField()),
            ("worker", ExactCharField(max_length=255)),
            ("started_at", InstantField(null=True)),
            ("finished_at", InstantField(null=True)),
            (
                "outcome",
                models.CharField(
                    choices=[
                        ("running", "Running"),
                        ("succeeded", "Succeeded"),
                        ("failed", "Failed"),
                        ("crashed", "Crashed"),
                        ("snoozed", "Snoozed"),
                        ("suspended", "Suspended"),
                        ("handed_back", "Handed Back"),
                        ("cancelled", "Cancelled"),
                    ],
                    max_length=11,
                ),
            ),
            ("error", AnyTextField(default="")),
            ("traceback", AnyTextField(default="")),
            ("error_class", ExactCharField(max_length=80, null=True)),
            ("place", ExactCharField(max_length=200, null=True)),
        ],
        options={
            **OPTIONS,
            "indexes": [
                models.Index(fields=["finished_at"], name="reliable_attempt_by_end"),
                SparseIndex(
                    fields=["finished_at", "task", "error_class", "place", "job", "id"],
                    name="reliable_attempt_failures",
                    where=models.Q(("error_class__isnull", False)),
                ),
            ],
        },
    ),
    migrations.CreateModel(
        name="BreakerState",
        fields=[
            ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
            ("key", AnyTextField()),
            ("failures", models.IntegerField(default=0)),
            ("open_until", InstantField(db_index=True, null=True)),
            ("probe_job", models.BigIntegerField(null=True)),
            ("changed_at", InstantField(db_default=Now(), db_index=True)),
        ],
        options={
            "verbose_name": "breaker",
            "permissions": (("reset_breaker", "Can reset breaker"),),
            **OPTIONS,
        },
    ),
    migrations.CreateModel(
        name="Key",
        fields=[
            ("id", models.BigAutoField(primary_key=True, serialize=False)),
            (
                "job",
                models.ForeignKey(
                    db_column="job",
                    db_constraint=False,
                    on_delete=models.CASCADE,
                    related_name="keys",
                    to="celery_reliable.job",
                ),
            ),
            (
                "kind",
                models.SmallIntegerField(
                    choices=[
                        (1, "Original"),
                        (2, "Ordering"),
                        (4, "Idempotency"),
                        (8, "Breaker"),
                        (16, "Pause"),
                        (32, "Debounce"),
                        (64, "Concurrency"),
                        (128, "Rate"),
                        (256, "Limits"),
                        (512, "Event"),
                    ]
                ),
            ),
            ("text", AnyTextField(db_default="")),
            ("digest", models.CharField(max_length=32, null=True)),
            ("gate", models.CharField(max_length=32)),
            ("position", models.BigIntegerField(null=True)),
            (
                "queued_gate",
                ComputedField(
                    expression=models.Case(models.When(position__isnull=False, then="gate")),
                    output_field=models.CharField(max_length=32),
                    db_persist=True,
                ),
            ),
            ("held", models.CharField(max_length=32, null=True)),
            ("held_until", InstantField(null=True)),
            ("waiting_since", InstantField(null=True)),
            ("look_at", InstantField(null=True)),
            ("terms", AnyTextField(db_default="")),
        ],
        options={
            **OPTIONS,
            "indexes": [
                SparseIndex(fields=["held"], name="reliable_key_held", unique=True),
                SparseIndex(fields=["queued_gate", "position", "job"], name="reliable_key_queue"),
                SparseIndex(fields=["look_at"], name="reliable_key_look"),
                SparseIndex(fields=["digest"], name="reliable_key_digest"),
            ],
            "constraints": [
                models.CheckConstraint(
                    condition=models.Q(
                        ("position__isnull", True), ("position__gte", 0), _connector="OR"
                    ),
                    name="reliable_key_position",
                )
            ],
        },
    ),
    migrations.CreateModel(
        name="FormerId",
        fields=[
            (
                "job",
                models.OneToOneField(
                    db_column="job",
                    db_constraint=False,
                    on_delete=models.CASCADE,
                    primary_key=True,
                    related_name="former",
                    serialize=False,
                    to="celery_reliable.job",
                ),
            ),
            ("task_id", ExactCharField(db_index=True, max_length=512)),
            ("replacement", models.BigIntegerField(null=True)),
        ],
        options={**OPTIONS},
    ),
    migrations.CreateModel(
        name="FollowUp",
        fields=[
            ("queue", ExactCharField(db_default="", max_length=255)),
            ("priority", models.SmallIntegerField(db_default=0)),
            (
                "phase",
                models.SmallIntegerField(choices=PHASES, db_default=1),
            ),
            ("wake_at", InstantField(db_default=Now(), null=True)),
            ("sends", models.IntegerField(db_default=0)),
            ("token", models.CharField(max_length=32, null=True)),
            ("started_at", InstantField(null=True)),
            (
                "job",
                models.OneToOneField(
                    db_column="job",
                    db_constraint=False,
                    on_delete=models.CASCADE,
                    primary_key=True,
                    related_name="follow_up",
                    serialize=False,
                    to="celery_reliable.job",
                ),
            ),
            ("next_owed", models.BooleanField(db_default=False)),
            ("replacement", models.BinaryField(null=True)),
            ("outcome_owed", models.BooleanField(db_default=False)),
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
            ("hook_was_tried", models.BooleanField(db_default=False)),
            ("failures", models.IntegerField(db_default=0)),
            ("error", AnyTextField(db_default="")),
            ("refused", models.BooleanField(db_default=False)),
        ],
        options={
            **OPTIONS,
            "indexes": [
                models.Index(fields=["phase", "wake_at"], name="reliable_follow_up_by_wake"),
                SparseIndex(
                    fields=["phase", "queue", "priority", "wake_at"],
                    name="reliable_follow_up_by_route",
                    where=models.Q(("phase", 2)),
                ),
            ],
            "constraints": [
                models.CheckConstraint(
                    condition=models.Q(
                        ("phase", 1), ("phase", 2), ("phase", 3), ("phase", 7), _connector="OR"
                    ),
                    name="reliable_follow_up_phase",
                )
            ],
        },
    ),
    migrations.CreateModel(
        name="Opening",
        fields=[
            ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
            ("count", models.SmallIntegerField(db_default=0)),
        ],
        options={**OPTIONS},
    ),
    migrations.CreateModel(
        name="Chord",
        fields=[
            ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
            ("shape", AnyTextField()),
            ("closer", models.CharField(max_length=32, null=True)),
            ("failed_at", InstantField(null=True)),
        ],
        options={
            **OPTIONS,
            "indexes": [SparseIndex(fields=["failed_at"], name="reliable_chord_failed")],
        },
    ),
    migrations.CreateModel(
        name="Member",
        fields=[
            ("id", models.BigAutoField(primary_key=True, serialize=False)),
            (
                "chord",
                models.ForeignKey(
                    db_constraint=False,
                    db_index=False,
                    on_delete=models.CASCADE,
                    related_name="+",
                    to="celery_reliable.chord",
                ),
            ),
            ("digest", models.CharField(max_length=32)),
            (
                "state",
                models.CharField(choices=STATES, db_default="pending", max_length=9),
            ),
            ("result", models.BinaryField(null=True)),
            ("failed_job", models.BigIntegerField(null=True)),
            ("ignored_at", InstantField(null=True)),
            ("outer_chords", AnyTextField(null=True)),
        ],
        options={
            **OPTIONS,
            "indexes": [
                models.Index(fields=["digest"], name="reliable_member_digest"),
                models.Index(fields=["chord", "state"], name="reliable_member_state"),
                SparseIndex(fields=["failed_job"], name="reliable_member_failed"),
                SparseIndex(fields=["ignored_at"], name="reliable_member_ignored"),
            ],
        },
    ),
    migrations.CreateModel(
        name="DeclaredLimit",
        fields=[
            ("source", models.CharField(max_length=32, primary_key=True, serialize=False)),
            ("quotas", AnyTextField()),
            ("given_at", InstantField()),
            ("is_applied", models.BooleanField(db_default=False)),
        ],
        options={**OPTIONS},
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
            **OPTIONS,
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
            **OPTIONS,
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
            **OPTIONS,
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
            **OPTIONS,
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
        options={**OPTIONS},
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
            **OPTIONS,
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
            **OPTIONS,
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
            **OPTIONS,
            "constraints": [
                models.UniqueConstraint(fields=("digest", "scope", "job"), name="reliable_tag_once")
            ],
        },
    ),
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
            **OPTIONS,
            "indexes": [
                models.Index(fields=["waits_for", "id"], name="reliable_inbox_in_order"),
                SparseIndex(fields=["placeholder"], name="reliable_inbox_by_placeholder"),
            ],
        },
    ),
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
]
