"""Fills the console's columns, and indexes them. If it is interrupted, run it again."""

from collections import defaultdict

from django.db import migrations, models

from celery_reliable.db import schema_changes as schema
from celery_reliable.db.columns import SparseIndex
from celery_reliable.policy.errors import kind_of

BATCH = 500
INDEXES = {
    "attempt": SparseIndex(
        fields=["finished_at", "task", "error_class", "place", "job", "id"],
        name="reliable_attempt_failures",
        where=models.Q(("error_class__isnull", False)),
    ),
    "job": SparseIndex(fields=["family", "number"], name="reliable_job_by_family"),
}


def _batches(rows, *columns):
    rows, last = rows.order_by("pk").values_list("pk", *columns), -1
    while batch := list(rows.filter(pk__gt=last)[:BATCH]):
        yield batch
        last = batch[-1][0]


def fill(apps, editor):
    if editor.collect_sql:  # sqlmigrate, which must change nothing
        for name, index in INDEXES.items():
            editor.add_index(apps.get_model("celery_reliable", name), index)
        return
    attempts, jobs = (
        apps.get_model("celery_reliable", name)._base_manager.using(editor.connection.alias)
        for name in ("attempt", "job")
    )
    for batch in _batches(attempts.filter(place=None), "outcome", "error", "traceback"):
        alike = defaultdict(list)
        for pk, *texts in batch:
            alike[kind_of(*texts)].append(pk)
        for (error_class, place), ids in alike.items():
            attempts.filter(pk__in=ids).update(error_class=error_class, place=place)
    for batch in _batches(jobs.filter(root_id__isnull=False, family=None)):
        jobs.filter(pk__in=[pk for (pk,) in batch]).update(family=models.F("root_id"))
    for name, index in INDEXES.items():
        schema.create_index(editor, apps.get_model("celery_reliable", name), index)


def drop_indexes(apps, editor):
    for name, index in INDEXES.items():
        editor.remove_index(apps.get_model("celery_reliable", name), index)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("celery_reliable", "0008_console"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            [migrations.RunPython(fill, drop_indexes, hints={"model_name": "job"})],
            [migrations.AddIndex(name, index) for name, index in INDEXES.items()],
        ),
    ]
