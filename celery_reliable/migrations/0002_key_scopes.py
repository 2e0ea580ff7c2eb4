import hashlib
import json
from contextlib import suppress

from django.conf import settings
from django.db import migrations, models


def scope_keys_by_schema(apps, schema_editor):
    """With django-tenants, a key that is held now must still stop its own tenant's repeats."""
    if not hasattr(settings, "TENANT_APPS") or hasattr(settings, "CELERY_RELIABLE_KEY_SCOPE"):
        return
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    jobs = apps.get_model("celery_reliable", "Job")._base_manager.using(
        schema_editor.connection.alias
    )
    keyed = jobs.filter(key_digest__isnull=False).exclude(state="succeeded", held_key=None)
    rows = keyed.values_list("pk", "task", "key_digest", "policy", "message")
    for pk, task, key_digest, policy, message in rows.iterator(100):
        with suppress(ValueError, LookupError):  # a damaged row stays as it is
            schema = json.loads(bytes(message).split(b"\n", 2)[1])["headers"].get("_schema_name")
            if schema not in (None, public):
                rules = json.dumps(json.loads(policy) | {"scope": schema}, separators=(",", ":"))
                key = hashlib.sha256(json.dumps([task, key_digest, schema]).encode()).hexdigest()
                jobs.filter(pk=pk).update(policy=rules)
                jobs.filter(pk=pk, held_key__isnull=False).update(held_key=key[:32])


class Migration(migrations.Migration):
    dependencies = [
        ("celery_reliable", "0001_initial"),
    ]

    operations = [
        migrations.AlterField(
            model_name="job",
            name="reason",
            field=models.CharField(
                choices=[
                    ("exhausted", "its attempts were spent"),
                    ("crashed", "its last attempt crashed"),
                    ("not_retryable", "its error is not one to retry"),
                    ("requested", "its body gave up"),
                    ("breaker_open", "its breaker stayed open"),
                    ("unknown_task", "no worker knew it"),
                    ("undeliverable", "the broker refused its message"),
                    ("corrupt", "its row is corrupt"),
                    ("bad_call", "its call could not be made"),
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
                ),
            },
        ),
        migrations.RunPython(scope_keys_by_schema, migrations.RunPython.noop),
    ]
