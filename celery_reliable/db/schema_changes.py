"""Changes to tables that can be repeated after an interruption, even where DDL commits itself.

Released migrations call these, so what each does must stay as it is.
"""

from typing import Any

from django.core.management.color import no_style
from django.db.transaction import atomic

# Indexes and sequences that are named after a table.
_NAMESAKES = """
    SELECT relname, relkind FROM pg_class WHERE starts_with(relname::text, %s) AND (
        oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = %s::regclass)
        OR relkind = 'S' AND oid IN (SELECT objid FROM pg_depend WHERE refobjid = %s::regclass)
    )
"""
_REFERRING = {
    "postgresql": "SELECT conrelid::regclass::text FROM pg_constraint "
    "WHERE confrelid = to_regclass(%s)",
    "mysql": "SELECT table_name FROM information_schema.referential_constraints "
    "WHERE constraint_schema = DATABASE() AND referenced_table_name = %s",
    "sqlite": "SELECT m.name FROM sqlite_master m, pragma_foreign_key_list(m.name) k "
    "WHERE m.type = 'table' AND k.\"table\" = %s",
}
# By default a table is vacuumed once a fifth of it is dead. Most of ours is history, so by then
# the few rows in use are buried under their own earlier versions.
_VACUUM = {"autovacuum_vacuum_scale_factor": 0.01, "autovacuum_vacuum_cost_delay": 1}
_HAS_LZ4 = """
    SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)
"""


def has_table(editor: Any, table: str) -> bool:
    return table in editor.connection.introspection.table_names()


def has_column(editor: Any, table: str, column: str) -> bool:
    if not has_table(editor, table):
        return False
    with editor.connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {editor.quote_name(table)} WHERE 1 = 0")
        return column in [description[0] for description in cursor.description]


def referring_to(editor: Any, table: str) -> list[str]:
    """The tables that have a foreign key to `table`."""
    with editor.connection.cursor() as cursor:
        cursor.execute(_REFERRING[editor.connection.vendor], [table])
        return sorted({name for (name,) in cursor.fetchall()})


def create_table(editor: Any, model: Any) -> None:
    """Without the indexes of `create_indexes`, which are cheaper to build once it is filled."""
    waiting = len(editor.deferred_sql)
    sql, params = editor.table_sql(model)
    checks, editor.deferred_sql[waiting:] = editor.deferred_sql[waiting:], []
    if not has_table(editor, model._meta.db_table):
        editor.execute(sql, params or None)
    _create_missing(editor, model, checks)


def create_indexes(editor: Any, model: Any) -> None:
    _create_missing(editor, model, editor._model_indexes_sql(model))


def create_index(editor: Any, model: Any, index: Any) -> None:
    _create_missing(editor, model, [index.create_sql(model, editor)])


def _create_missing(editor: Any, model: Any, statements: list[Any]) -> None:
    found = _index_and_check_names(editor.connection, model._meta.db_table) if statements else []
    for statement in statements:
        if str(statement.parts["name"]) not in map(editor.quote_name, found):
            editor.execute(statement, None)


def _index_and_check_names(connection: Any, table: str) -> list[str]:
    with connection.cursor() as cursor:
        if connection.vendor != "sqlite":
            return list(connection.introspection.get_constraints(cursor, table))
        # Django fails to parse some CHECKs, which here are always made with their table.
        cursor.execute("SELECT name FROM sqlite_master WHERE tbl_name = %s", [table])
        return [name for (name,) in cursor.fetchall()]


def drop_table(editor: Any, table: str) -> None:
    editor.execute(f"DROP TABLE IF EXISTS {editor.quote_name(table)}")


def rename_table(editor: Any, old: str, new: str) -> None:
    quote = editor.quote_name
    rename = f"ALTER TABLE {quote(old)} RENAME TO {quote(new)}"
    if editor.connection.vendor != "postgresql":
        editor.execute(rename)
        return
    with atomic(editor.connection.alias), editor.connection.cursor() as cursor:
        editor.execute(rename)
        cursor.execute(_NAMESAKES, [old, new, new])
        for name, kind in cursor.fetchall():
            what = "SEQUENCE" if kind == "S" else "INDEX"
            editor.execute(f"ALTER {what} {quote(name)} RENAME TO {quote(new + name[len(old) :])}")


def rename_column(editor: Any, table: str, old: str, new: str) -> None:
    if has_column(editor, table, old):
        table, old, new = map(editor.quote_name, (table, old, new))
        editor.execute(f"ALTER TABLE {table} RENAME COLUMN {old} TO {new}")


def continue_numbering(editor: Any, model: Any) -> None:
    """After rows were inserted with ids of their own."""
    for sql in editor.connection.ops.sequence_reset_sql(no_style(), [model]):
        editor.execute(sql)


def analyze(editor: Any, model: Any) -> None:
    """Only PostgreSQL would go on planning for a table that was just filled as if it were empty."""
    if editor.connection.vendor == "postgresql":
        editor.execute(f"ANALYZE {editor.quote_name(model._meta.db_table)}")


def vacuum_eagerly(editor: Any, model: Any) -> None:
    if editor.connection.vendor == "postgresql":
        options = ", ".join(
            f"{part}{name} = {value}" for part in ("", "toast.") for name, value in _VACUUM.items()
        )
        editor.execute(f"ALTER TABLE {editor.quote_name(model._meta.db_table)} SET ({options})")


def compress_quickly(editor: Any, model: Any, *columns: str) -> None:
    """PostgreSQL's default method is most of the time that a large insert takes."""
    if editor.connection.vendor != "postgresql":
        return
    with editor.connection.cursor() as cursor:
        cursor.execute(_HAS_LZ4)
        if cursor.fetchone():
            changes = ", ".join(f"ALTER {name} SET COMPRESSION lz4" for name in columns)
            editor.execute(f"ALTER TABLE {editor.quote_name(model._meta.db_table)} {changes}")
