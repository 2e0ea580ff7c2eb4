from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..models import Schedule


class HealthFilter(admin.SimpleListFilter):
    title = parameter_name = "health"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("broken", "broken"), ("unknown", "unknown task"), ("sound", "sound")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Schedule]) -> QuerySet[Schedule]:
        known = Q(task__in=list(load_tasks(get_current_app())))
        choices = {
            "unknown": queryset.exclude(known),
            "broken": queryset.exclude(last_error=""),
            "sound": queryset.filter(known, last_error=""),
        }
        return choices.get(self.value() or "", queryset)


class OriginFilter(admin.SimpleListFilter):
    title = parameter_name = "origin"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("code", "from code"), ("hand", "made by hand")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Schedule]) -> QuerySet[Schedule]:
        return (
            queryset.filter(declared__isnull=self.value() == "hand") if self.value() else queryset
        )
