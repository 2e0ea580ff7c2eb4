from typing import Any

from django.contrib import admin
from django.db.models import QuerySet

from ..models import Schedule


class HealthFilter(admin.SimpleListFilter):
    title = parameter_name = "health"

    def lookups(self, request: Any, model_admin: Any) -> list[tuple[str, str]]:
        return [("broken", "broken"), ("sound", "sound")]

    def queryset(self, request: Any, queryset: QuerySet[Schedule]) -> QuerySet[Schedule]:
        choices = {
            "broken": queryset.exclude(last_error=""),
            "sound": queryset.filter(last_error=""),
        }
        return choices.get(self.value() or "", queryset)


class OriginFilter(admin.SimpleListFilter):
    title = parameter_name = "origin"

    def lookups(self, request: Any, model_admin: Any) -> list[tuple[str, str]]:
        return [("code", "from code"), ("hand", "made by hand")]

    def queryset(self, request: Any, queryset: QuerySet[Schedule]) -> QuerySet[Schedule]:
        return (
            queryset.filter(declared__isnull=self.value() == "hand") if self.value() else queryset
        )
