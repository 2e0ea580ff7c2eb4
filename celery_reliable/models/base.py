from typing import Any, ClassVar, Self, TypeVar

from django.db import models

from ..db.clock import InstantField
from ..db.connections import PRIVATE_ALIAS, alias

M = TypeVar("M", bound=models.Model)

MAX_ID = 512
MAX_NAME = 255


def digest_field() -> "models.CharField[str | None, str | None]":
    return models.CharField(max_length=32, null=True)


def unindexed_id() -> models.Expression:
    """To order one job's rows by. For the id itself, a planner may walk those of all jobs."""
    return models.F("id") + 0


class LedgerQuerySet(models.QuerySet[M]):
    def order_by(self, *names: Any) -> Self:
        """Django would order by the selected form of an `InstantField`, which no index has."""
        times = {f.name for f in self.model._meta.concrete_fields if isinstance(f, InstantField)}

        def by_column(name: Any) -> Any:
            if not (isinstance(name, str) and name.lstrip("-") in times):
                return name
            column = models.ExpressionWrapper(models.F(name.lstrip("-")), InstantField())
            return column.desc() if name.startswith("-") else column.asc()

        return super().order_by(*map(by_column, names))

    def first(self) -> M | None:
        """Our own sessions avoid sorting, so Django's order by key would walk the whole table."""
        if self.db == PRIVATE_ALIAS and not self.ordered:
            return next(iter(self[:1]), None)
        return super().first()


class LedgerManager(models.Manager[M]):
    """Always the ledger's database, so that no router sends a read to a replica."""

    def get_queryset(self) -> models.QuerySet[M]:
        return LedgerQuerySet(self.model, using=self._db or alias())


class LedgerModel(models.Model):
    objects: ClassVar[LedgerManager[Self]] = LedgerManager()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions: tuple[str, ...] = ()

    def save(self, **kwargs: Any) -> None:
        kwargs["using"] = kwargs.get("using") or alias()
        super().save(**kwargs)

    def delete(self, using: Any = None, keep_parents: bool = False) -> Any:
        return super().delete(using or alias(), keep_parents)
