"""Jobs get numbers, and their keys and follow-ups get tables of their own.

The rows are copied to new tables. From the first step to the last no table has the name of the
job table, so no process of either version can write a job meanwhile. Each step looks at what is
there, so an interrupted run is finished by running it again.
"""

from django.core.management.base import CommandError
from django.db import migrations, models
from django.db.migrations.exceptions import IrreversibleError
from django.db.migrations.operations.base import Operation
from django.db.models.functions import Least
from django.db.models.lookups import Exact, GreaterThanOrEqual
from django.db.models.sql import Query

from celery_reliable.db import schema_changes as schema
from celery_reliable.db.clock import InstantField, Now
from celery_reliable.db.columns import (
    AnyTextField,
    ComputedField,
    ExactCharField,
    IsNth,
    SparseIndex,
)

from ._ledger_rows import Rows

APP = "celery_reliable"
JOBS, NEW_JOBS = "celery_reliable_job", "celery_reliable_new_job"
#: Each model that is rebuilt, with a column that only its old table has. Jobs come first.
REBUILT = {"Job": "policy", "Attempt": "job_id", "BreakerState": "probe"}
ADDED = ("Key", "FormerId", "FollowUp", "Chord", "Member", "Opening")
BUSY = ("Job", "Key", "FollowUp", "Member")
STATE_OF_EACH_PHASE = (
    "pending pending running cancelled pending pending succeeded gave_up cancelled sent"
).split()
CALL_ORDER = models.Index(fields=["enqueued_at", "position", "id"], name="reliable_old_job_order")
#: A beat of version 0.1.0 reads this column before it writes any schedule, and so fails there.
RENAMED = (f"{APP}_schedule", "declared_digest", "digest")
DIGEST = models.CharField(max_length=32, null=True, editable=False, db_column="digest")

MODELS = [
    migrations.CreateModel(
        name="Job",
        fields=[
            ("queue", ExactCharField(db_default="", max_length=255)),
            ("priority", models.SmallIntegerField(db_default=0)),
            (
                "phase",
                models.SmallIntegerField(
                    choices=[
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
                    ],
                    db_default=1,
                ),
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
                models.CharField(
                    choices=[
                        ("pending", "pending"),
                        ("running", "running"),
                        ("succeeded", "succeeded"),
                        ("gave_up", "gave up"),
                        ("cancelled", "cancelled"),
                        ("sent", "sent"),
                    ],
                    db_default="pending",
                    max_length=9,
                ),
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
    migrations.CreateModel(
        name="Overview",
        fields=[],
        options={
            "verbose_name_plural": "overview",
            "abstract": False,
            "proxy": True,
            "default_permissions": (),
            "base_manager_name": "objects",
        },
        bases=("celery_reliable.job",),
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
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
            "indexes": [models.Index(fields=["finished_at"], name="reliable_attempt_by_end")],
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
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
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
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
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
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
        },
    ),
    migrations.CreateModel(
        name="FollowUp",
        fields=[
            ("queue", ExactCharField(db_default="", max_length=255)),
            ("priority", models.SmallIntegerField(db_default=0)),
            (
                "phase",
                models.SmallIntegerField(
                    choices=[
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
                    ],
                    db_default=1,
                ),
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
            ("failures", models.IntegerField(db_default=0)),
            ("error", AnyTextField(db_default="")),
            ("refused", models.BooleanField(db_default=False)),
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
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
        options={"abstract": False, "default_permissions": (), "base_manager_name": "objects"},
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
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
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
                models.CharField(
                    choices=[
                        ("pending", "pending"),
                        ("running", "running"),
                        ("succeeded", "succeeded"),
                        ("gave_up", "gave up"),
                        ("cancelled", "cancelled"),
                        ("sent", "sent"),
                    ],
                    db_default="pending",
                    max_length=9,
                ),
            ),
            ("result", models.BinaryField(null=True)),
            ("failed_job", models.BigIntegerField(null=True)),
            ("ignored_at", InstantField(null=True)),
            ("outer_chords", AnyTextField(null=True)),
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
            "indexes": [
                models.Index(fields=["digest"], name="reliable_member_digest"),
                models.Index(fields=["chord", "state"], name="reliable_member_state"),
                SparseIndex(fields=["failed_job"], name="reliable_member_failed"),
                SparseIndex(fields=["ignored_at"], name="reliable_member_ignored"),
            ],
        },
    ),
]


class RebuildLedger(Operation):
    reduces_to_sql = False

    def describe(self):
        return "Rebuild the ledger's tables and copy their rows"

    def state_forwards(self, app_label, state):
        for name in ("overview", "attempt", "job", "breakerstate"):
            state.remove_model(app_label, name)
        for operation in MODELS:
            operation.state_forwards(app_label, state)
        state.alter_field(app_label, "schedule", "declared_digest", DIGEST, preserve_default=True)

    def database_forwards(self, app_label, editor, from_state, to_state):
        if not self.allow_migrate_model(
            editor.connection.alias, to_state.apps.get_model(APP, "Job")
        ):
            return
        if schema.has_column(editor, JOBS, "number"):
            return  # all that was left was to record the migration
        if others := schema.referring_to(editor, JOBS):
            raise CommandError(
                f"celery_reliable must rebuild {JOBS}, but there are foreign keys to it from "
                f"{', '.join(others)}. Turn them into plain columns of job ids first."
            )
        aside = {name: f"{APP}_old_{name.lower()}" for name in REBUILT}
        old = models_of(from_state, REBUILT, aside)
        new = models_of(to_state, (*REBUILT, *ADDED), {"Job": NEW_JOBS})
        for name, column in REBUILT.items():
            if schema.has_column(editor, f"{APP}_{name.lower()}", column):
                schema.rename_table(editor, f"{APP}_{name.lower()}", aside[name])
        schema.rename_column(editor, *RENAMED)
        if schema.has_table(editor, aside["Job"]):
            fill(editor, old, new)
        for table in aside.values():
            schema.drop_table(editor, table)
        schema.rename_table(editor, NEW_JOBS, JOBS)

    def database_backwards(self, app_label, editor, from_state, to_state):
        jobs, alias = from_state.apps.get_model(APP, "Job"), editor.connection.alias
        if not self.allow_migrate_model(alias, jobs):
            return
        if schema.has_table(editor, JOBS) and jobs._base_manager.using(alias).exists():
            raise IrreversibleError(
                "celery_reliable cannot take jobs back to the tables of an earlier version. "
                f"Restore a backup from before the upgrade, or delete every row of {JOBS} first."
            )
        table, old, new = RENAMED
        schema.rename_column(editor, table, new, old)
        for name in (*REBUILT, *ADDED):
            schema.drop_table(editor, f"{APP}_{name.lower()}")
        for name in REBUILT:
            editor.create_model(to_state.apps.get_model(APP, name))


def models_of(state, names, tables):
    """The models of `state` by name, some of them with other tables."""
    state = state.clone()
    for name, table in tables.items():
        migrations.AlterModelTable(name, table).state_forwards(APP, state)
    return {name: state.apps.get_model(APP, name) for name in names}


def fill(editor, old, new):
    rows = Rows(editor.connection, old, new, database_time(editor.connection))
    for model in new.values():
        schema.create_table(editor, model)
    schema.create_index(editor, old["Job"], CALL_ORDER)
    rows.copy_jobs()
    if (found := rows.old_jobs.count()) != (copied := rows.jobs.count()):
        raise CommandError(
            f"celery_reliable copied {copied} of {found} jobs, and has kept the old tables."
        )
    if copied:
        schema.analyze(editor, new["Job"])
    rows.copy_attempts()
    schema.continue_numbering(editor, new["Attempt"])
    if schema.has_table(editor, old["BreakerState"]._meta.db_table):
        rows.copy_breakers()
        # Now, because on SQLite its indexes still have the names that the new ones need.
        schema.drop_table(editor, old["BreakerState"]._meta.db_table)
    for model in new.values():
        schema.create_indexes(editor, model)
    if copied:
        for name in ("Key", "FollowUp", "Attempt"):
            schema.analyze(editor, new[name])
    rows.link_jobs()
    for name in BUSY:
        schema.vacuum_eagerly(editor, new[name])


def database_time(connection):
    query = Query(None)
    query.add_annotation(Now(), "now")
    ((now,),) = query.get_compiler(connection=connection).results_iter()
    return now


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("celery_reliable", "0003_schedules"),
    ]

    operations = [RebuildLedger()]
