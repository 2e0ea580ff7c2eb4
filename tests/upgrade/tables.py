"""Whole tables, read and written without a model."""

from django.core.management import call_command
from django.db import connection

PREFIX = "celery_reliable_"


def migrate(*target):
    call_command("migrate", "celery_reliable", *target, verbosity=0, skip_checks=True)


def names():
    tables = connection.introspection.table_names()
    return sorted(name.removeprefix(PREFIX) for name in tables if name.startswith(PREFIX))


def read(table):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {PREFIX}{table}")
        columns = [column[0] for column in cursor.description]
        rows = [dict(zip(columns, map(_plain, row), strict=True)) for row in cursor.fetchall()]
    return sorted(rows, key=lambda row: row.get("number" if table == "job" else "", 0) or _id(row))


def _id(row):
    return next(row[name] for name in ("id", "job", "token", "name") if name in row)


def _plain(value):
    return bytes(value) if isinstance(value, memoryview) else value


def everything():
    return {table: read(table) for table in names()}


def write(table, rows):
    columns = ", ".join(map(connection.ops.quote_name, rows[0]))
    insert = f"INSERT INTO {PREFIX}{table} ({columns}) VALUES ({', '.join(['%s'] * len(rows[0]))})"
    with connection.cursor() as cursor:
        cursor.executemany(insert, [list(row.values()) for row in rows])


def empty(table):
    with connection.cursor() as cursor:
        cursor.execute(f"DELETE FROM {PREFIX}{table}")
