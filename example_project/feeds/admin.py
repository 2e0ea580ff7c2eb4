from django.contrib import admin

from .models import Feed

admin.site.register(Feed, list_display=("url", "next_poll_at", "failures", "last_error"))
