"""A call made before the ledger's tables exist, as from a migration."""

from django.db import DatabaseError
from django.db.migrations.loader import MigrationLoader

from ..conf import settings
from .statements import dialect


def remedy(error: DatabaseError) -> str | None:
    """What to do about `error`, if it says that one of our tables is missing."""
    if not (dialect().is_missing_table(error) and "celery_reliable_" in str(error)):
        return None
    alias = settings().database
    option = "" if alias == "default" else f" --database {alias}"
    (newest,) = MigrationLoader(None).graph.leaf_nodes("celery_reliable") or [None]
    return (
        f"celery_reliable's tables do not exist yet. In a migration, add {newest} to its "
        "dependencies. From post_migrate or anywhere else, first run: "
        f"python manage.py migrate celery_reliable{option}"
    )
