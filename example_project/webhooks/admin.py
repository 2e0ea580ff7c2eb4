from typing import Any

from django.contrib import admin

from .models import Delivery, Endpoint, Event, Send
from .tasks import emit


@admin.register(Endpoint)
class EndpointAdmin(admin.ModelAdmin):
    list_display = ("__str__", "url", "owner_email", "enabled")
    actions = ("rotate_secrets",)

    @admin.action(permissions=["change"])
    def rotate_secrets(self, request: Any, endpoints: Any) -> None:
        for endpoint in endpoints:
            endpoint.rotate_secret()


@admin.register(Event)
class EventAdmin(admin.ModelAdmin):
    list_display = ("type", "created_at")

    def save_model(self, request: Any, obj: Event, form: Any, change: bool) -> None:
        emit(obj)


class SendInline(admin.TabularInline):
    model = Send
    readonly_fields = ("sent_at", "status", "seconds", "response", "request_headers")
    max_num, can_delete = 0, False


@admin.register(Delivery)
class DeliveryAdmin(admin.ModelAdmin):
    list_display = readonly_fields = ("event", "endpoint", "owner_email", "status")
    list_filter = ("status",)
    inlines = (SendInline,)

    def has_add_permission(self, request: Any) -> bool:
        return False
