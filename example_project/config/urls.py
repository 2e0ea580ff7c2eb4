from django.contrib import admin
from django.urls import path
from django.views.generic import RedirectView
from exports import views as exports

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:celery_reliable_overview_changelist")),
    path("exports/", exports.index, name="exports"),
    path("exports/<uuid:job_id>.zip", exports.download, name="export-download"),
    path("admin/", admin.site.urls),
]
