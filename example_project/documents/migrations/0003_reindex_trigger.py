"""Any change of a document's text asks for its reindexing, also one that is made in SQL.

On SQLite, a later migration that rebuilds the documents' table drops the trigger with it.
"""

from django.db import migrations

ENQUEUE = "INSERT INTO celery_reliable_inbox (task, args) VALUES ('documents.tasks.reindex', {});"
CREATE = {
    "sqlite": [
        f"""CREATE TRIGGER reindex_document AFTER UPDATE ON documents_document
        WHEN NEW.title <> OLD.title OR NEW.body <> OLD.body
        BEGIN {ENQUEUE.format("json_array(NEW.id)")} END""",
    ],
    "postgresql": [
        f"""CREATE FUNCTION reindex_document() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN {ENQUEUE.format("json_build_array(NEW.id)::text")} RETURN NULL; END $$""",
        """CREATE TRIGGER reindex_document AFTER UPDATE ON documents_document FOR EACH ROW
        WHEN (NEW.title <> OLD.title OR NEW.body <> OLD.body)
        EXECUTE FUNCTION reindex_document()""",
    ],
    "mysql": [
        f"""CREATE TRIGGER reindex_document AFTER UPDATE ON documents_document FOR EACH ROW
        IF BINARY NEW.title <> OLD.title OR BINARY NEW.body <> OLD.body
        THEN {ENQUEUE.format("JSON_ARRAY(NEW.id)")} END IF""",
    ],
}


def create(apps, editor):
    for statement in CREATE[editor.connection.vendor]:
        editor.execute(statement)


def drop(apps, editor):
    if editor.connection.vendor == "postgresql":
        editor.execute("DROP FUNCTION reindex_document CASCADE")
    else:
        editor.execute("DROP TRIGGER reindex_document")


class Migration(migrations.Migration):
    dependencies = [("documents", "0002_search_entry"), ("celery_reliable", "0003_ledger")]

    operations = [migrations.RunPython(create, drop, atomic=False)]
