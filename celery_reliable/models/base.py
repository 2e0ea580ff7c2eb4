from typing import Any, ClassVar, Self, TypeVar

from django.db import models

from ..db.connections import alias

M = TypeVar("M", bound=models.Model)


class LedgerManager(models.Manager[M]):
    """Always the ledger's database, so that no router sends a read to a replica."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or alias())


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
