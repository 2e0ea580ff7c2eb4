"""Jobs get numbers, and their keys, follow-ups, limits and steps get tables of their own.

The rows are copied to new tables. From the first step to the last no table has the name of the
job table, so no process of either version can write a job meanwhile. Each step looks at what is
there, so an interrupted run is finished by running it again.
"""

from django.core.management.base import CommandError
from django.db import migrations, models
from django.db.migrations.exceptions import IrreversibleError
from django.db.migrations.operations.base import Operation
from django.db.models.sql import Query

from celery_reliable.db import schema_changes as schema
from celery_reliable.db.clock import Now

from ._ledger_rows import Rows
from ._ledger_tables import MODELS

APP = "celery_reliable"
JOBS, NEW_JOBS = "celery_reliable_job", "celery_reliable_new_job"
#: Each model that is rebuilt, with a column that only its old table has. Jobs come first.
REBUILT = {"Job": "policy", "Attempt": "job_id", "BreakerState": "probe"}
ADDED = [each.name for each in MODELS if each.fields and each.name not in REBUILT]
BUSY = ("Job", "Key", "FollowUp", "Member", "Limit", "Lane", "Place", "Step", "Report", "Inbox")
CALL_ORDER = models.Index(fields=["enqueued_at", "position", "id"], name="reliable_old_job_order")
#: A beat of version 0.1.0 reads this column before it writes any schedule, and so fails there.
RENAMED = (f"{APP}_schedule", "declared_digest", "digest")
DIGEST = models.CharField(max_length=32, null=True, editable=False, db_column="digest")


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
    rows.classify_attempts()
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
    schema.compress_quickly(editor, new["Job"], "message", "stored_result")


def database_time(connection):
    query = Query(None)
    query.add_annotation(Now(), "now")
    ((now,),) = query.get_compiler(connection=connection).results_iter()
    return now


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("celery_reliable", "0002_schedules"),
    ]

    operations = [RebuildLedger()]
