from typing import TYPE_CHECKING, Any

import django
from django.contrib import admin
from django.contrib.admin.utils import quote
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.html import format_html
from django.utils.http import urlencode

from ..models import Job

ModelAdmin = admin.ModelAdmin[Any] if TYPE_CHECKING else admin.ModelAdmin


class LedgerAdmin(ModelAdmin):  # type: ignore[valid-type, misc]
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["celery_reliable/admin.css"]}

    def url(self, name: str, pk: object = None, **query: object) -> str:
        args = () if pk is None else (quote(pk),)  # type: ignore[arg-type]
        path = reverse(f"{self.admin_site.name}:celery_reliable_{name}", args=args)
        return f"{path}?{urlencode(query)}" if query else path  # type: ignore[arg-type]

    def page(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        site = self.admin_site.name
        crumbs = [
            ("Home", reverse(f"{site}:index")),
            (
                self.opts.app_config.verbose_name,
                reverse(f"{site}:app_list", args=[self.opts.app_label]),
            ),
        ]
        if "list_url" in context:
            crumbs.append((self.opts.verbose_name_plural.capitalize(), context["list_url"]))
        common = self.admin_site.each_context(request)
        common.update(opts=self.opts, crumbs=crumbs, crumbs_as_list=django.VERSION >= (6, 1))
        return TemplateResponse(request, f"admin/celery_reliable/{template}.html", common | context)


def may(request: Any, permission: str) -> bool:
    return bool(request.user.has_perm(f"celery_reliable.{permission}"))


def badge(job: Job) -> str:
    return format_html(
        '<span class="reliable-state {}">{}</span>', job.status.replace(" ", "_"), job.status
    )
