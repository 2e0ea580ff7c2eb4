"""Columns and indexes that behave alike on every database."""

from typing import TYPE_CHECKING, Any

from django.db import models

from .support import dialect_of

if TYPE_CHECKING:
    _TextField = models.TextField[Any, str]
else:
    _TextField = models.TextField


class ExactCharField(models.CharField):
    """Text that equals only itself, whatever the database's collation says of case and spaces."""

    def db_type(self, connection: Any) -> str:
        return dialect_of(connection).exact_text(connection, self.max_length)


class AnyTextField(_TextField):
    """Text in any script, whatever MySQL's default character set."""

    def db_type(self, connection: Any) -> str:
        return dialect_of(connection).any_text()[0]

    def db_parameters(self, connection: Any) -> Any:
        parameters = super().db_parameters(connection)  # from which the column is defined
        parameters["type"] = dialect_of(connection).any_text()[1]
        return parameters


class ComputedField(models.GeneratedField):
    def _check_supported(self, databases: Any) -> list[Any]:
        return []  # all of ours do, and asking would stop a worker from starting during an outage

    def _check_persistence(self, databases: Any) -> list[Any]:
        return []  # likewise, and Django 6.1 would ask even a project that has no database


class SparseIndex(models.Index):
    """Indexes only the rows that match `where`, by default those whose first field is set.

    MySQL has no partial indexes and indexes every row, which gives the same answers.
    """

    def __init__(
        self, *, fields: list[str], name: str, unique: bool = False, where: models.Q | None = None
    ) -> None:
        super().__init__(fields=fields, name=name)
        self.unique, self.where = unique, where

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        own = {"unique": self.unique, "where": self.where}
        return path, args, kwargs | {name: value for name, value in own.items() if value}

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        condition = None
        if schema_editor.connection.features.supports_partial_indexes:
            condition = self.where or models.Q(**{f"{self.fields[0]}__isnull": False})
        index = models.Index(fields=self.fields, name=self.name, condition=condition)
        statement = index.create_sql(model, schema_editor, using, **kwargs)
        if self.unique:
            statement.template = statement.template.replace("CREATE INDEX", "CREATE UNIQUE INDEX")
        return statement


class Snapshot(models.Func):
    """Several columns as one text that changes when any of them does."""

    output_field = models.TextField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        columns = self.get_source_expressions()
        parts = [(compiler.compile(column)[0], column.output_field) for column in columns]
        return dialect_of(connection).snapshot(parts), ()


class IsNth(models.Func):
    """For a constraint: the first column has the one of `words` that the second counts to."""

    output_field = models.BooleanField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        (column, _), (place, _) = map(compiler.compile, self.get_source_expressions())
        return dialect_of(connection).is_nth(column, place, self.extra["words"]), ()
