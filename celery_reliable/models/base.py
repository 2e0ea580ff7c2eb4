from typing import Any, ClassVar, Self, TypeVar

from django.db import models

from ..db.clock import InstantField
from ..db.connections import alias

M = TypeVar("M", bound=models.Model)


class LedgerQuerySet(models.QuerySet[M]):
    def order_by(self, *names: Any) -> Self:
        """Django would order by the selected form of an `InstantField`, which no index has."""
        times = {f.name for f in self.model._meta.concrete_fields if isinstance(f, InstantField)}
        return super().order_by(
            *(
                models.OrderBy(models.F(name.lstrip("-")), descending=name.startswith("-"))
                if isinstance(name, str) and name.lstrip("-") in times
                else name
                for name in names
            )
        )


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
