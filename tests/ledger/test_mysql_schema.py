"""The DDL that Django makes for MySQL proper, of which the tests have no server."""

import re
from importlib import import_module

import pytest
from django.db import migrations
from django.db.migrations.loader import MigrationLoader
from django.db.utils import ConnectionHandler

from celery_reliable.db.columns import AnyTextField

ledger = import_module("celery_reliable.migrations.0003_ledger")

MYSQL, MARIADB = "8.4.3", "10.11.6-MariaDB"


def statements(version, *later_operations):
    """All of our migrations as SQL, as if a server of this version had answered."""
    config = {"ENGINE": "django.db.backends.mysql", "HOST": "/no/such/socket"}
    connection = ConnectionHandler({"default": config})["default"]
    connection.mysql_server_data = {"version": version, "default_storage_engine": "InnoDB"}
    connection.cursor = lambda: None  # asked for only to look up the storage engine
    connection.introspection.get_storage_engine = lambda cursor, table: "InnoDB"
    loader = MigrationLoader(None)
    (last,) = loader.graph.leaf_nodes("celery_reliable")
    plan = loader.graph.forwards_plan(last)
    later = migrations.Migration("later", "celery_reliable")
    later.operations = later_operations
    state = loader.project_state(plan[0], at_end=False)
    with connection.schema_editor(collect_sql=True, atomic=False) as editor:
        editor.quote_value = repr
        for migration in (*(loader.graph.nodes[key] for key in plan), later):
            state = migration.apply(state, editor, collect_sql=True)
            if migration.name == "0003_ledger":  # whose steps depend on what a server answers
                state = migration.mutate_state(state)
                for name in (*ledger.REBUILT, *ledger.ADDED):
                    editor.create_model(state.apps.get_model("celery_reliable", name))
    return [sql for sql in editor.collected_sql if not sql.startswith("--")]


def columns(version):
    """Each column's definition, by table and name."""
    found = {}
    for sql in statements(version):
        if made := re.match(r"(?:CREATE|ALTER) TABLE `(\w+)` (?:\(|ADD COLUMN )(`.*);", sql):
            for column in re.split(r", (?=`\w+` [a-z])", made[2]):
                name, definition = column.split(" ", 1)
                found[made[1], name.strip("`")] = definition
    return found


def defined_with(pattern, version=MYSQL):
    found = [text for text in columns(version).values() if re.search(pattern, text)]
    assert found, pattern
    return found


def test_the_rebuilt_tables_are_among_them():
    assert {("celery_reliable_job", "stored_rules"), ("celery_reliable_key", "gate")} <= set(
        columns(MYSQL)
    )


def test_checks_leave_numbering_alone_and_have_names_of_their_own():
    checks = re.findall(
        r"CONSTRAINT `(\w+)` CHECK (.*?)(?=CONSTRAINT|$)", "\n".join(statements(MYSQL)), re.M
    )
    assert len(checks) == len(dict(checks)) >= 7
    assert not any(re.search("`(number|id)`", condition) for _, condition in checks)


def test_defaults_of_text_blob_and_json_are_expressions():
    for definition in defined_with(r"^(longtext|longblob|json).* DEFAULT "):
        assert " DEFAULT (" in definition


def test_a_later_migration_can_add_text_with_a_default():
    field = AnyTextField(default="none")
    added = statements(MYSQL, migrations.AddField("job", "later", field))
    (sql,) = [sql for sql in added if "ADD COLUMN `later`" in sql]
    assert "longtext CHARACTER SET utf8mb4 DEFAULT ('none') NOT NULL" in sql


@pytest.mark.parametrize("version", [MYSQL, MARIADB])
def test_text_names_its_character_set(version):
    for definition in defined_with("^(longtext|character varying)", version):
        assert " CHARACTER SET utf8mb4 " in definition


def test_defaults_of_times_are_expressions_in_utc():
    for definition in defined_with("^datetime.* DEFAULT "):
        assert definition.startswith("datetime(6) DEFAULT (UTC_TIMESTAMP(6))")


@pytest.mark.parametrize(
    ("version", "collation"), [(MYSQL, "utf8mb4_0900_bin"), (MARIADB, "utf8mb4_nopad_bin")]
)
def test_each_server_gets_a_collation_that_it_has(version, collation):
    assert set(re.findall(r"COLLATE (\w+)", "".join(statements(version)))) == {collation}


def test_generated_columns_use_only_deterministic_functions():
    for definition in defined_with("GENERATED ALWAYS"):
        functions = set(re.findall(r"(\w+)\(", definition.partition("GENERATED ALWAYS")[2]))
        assert functions <= {"SHA2", "CONCAT_WS", "COALESCE", "CAST"}
        assert definition.endswith(") STORED")
        assert "DEFAULT" not in definition and "`id`" not in definition  # nor an AUTO_INCREMENT


def test_indexes_fit_innodb():
    definitions = columns(MYSQL)
    keys = [[column] for column, text in definitions.items() if re.search("PRIMARY|UNIQUE", text)]
    for sql in statements(MYSQL):
        if index := re.match(r"CREATE (?:UNIQUE )?INDEX `\w+` ON `(\w+)` (.*)", sql):
            assert " WHERE " not in sql
            keys.append([(index[1], name) for name in re.findall(r"`(\w+)`", index[2])])
    assert len(keys) > 10
    for key in keys:
        types = [definitions[column] for column in key]
        assert not any(text.startswith(("longtext", "longblob", "json")) for text in types), key
        lengths = [re.match(r"(?:varchar|character varying)\((\d+)", text) for text in types]
        assert sum(4 * int(length[1]) if length else 8 for length in lengths) <= 3072, key


def test_mariadb_keeps_the_columns_that_were_released():
    for definition in defined_with("^longtext.* DEFAULT ", MARIADB):
        assert definition.startswith("longtext CHARACTER SET utf8mb4 DEFAULT '' NOT NULL")
