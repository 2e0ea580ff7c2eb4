from typing import Any

from django.contrib import admin

from . import changes
from .models import Activity, Document, SearchEntry

admin.site.register(Activity, list_display=("document_id", "verb", "title"))
admin.site.register(
    SearchEntry, list_display=("document_id", "times_built"), search_fields=("words",)
)


@admin.register(Document)
class DocumentAdmin(admin.ModelAdmin):
    list_display = ("title", "published")
    actions = ("publish",)

    def get_readonly_fields(self, request: Any, obj: Document | None = None) -> tuple[str, ...]:
        return ("title", "body") if obj and obj.published else ()

    def save_model(self, request: Any, obj: Document, form: Any, change: bool) -> None:
        if change:
            changes.edit(obj, **{name: form.cleaned_data[name] for name in form.changed_data})
        else:
            changes.create(obj)

    def delete_model(self, request: Any, obj: Document) -> None:
        changes.delete(obj)

    def delete_queryset(self, request: Any, queryset: Any) -> None:
        for document in queryset:
            changes.delete(document)

    @admin.action(permissions=["change"])
    def publish(self, request: Any, queryset: Any) -> None:
        for document in queryset:
            changes.publish(document)
