from collections.abc import Collection
from copy import copy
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
from ..reports.jobs import status

ModelAdmin = admin.ModelAdmin[Any] if TYPE_CHECKING else admin.ModelAdmin


class LedgerAdmin(ModelAdmin):  # type: ignore[valid-type, misc]
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["celery_reliable/admin.css"]}

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Only what a declared filter sends.

        Django accepts any lookup on any column, which gives a hidden value away letter by letter.
        """
        return any(lookup in _parameters(spec) for spec in self.get_list_filter(request))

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


def _parameters(spec: Any) -> Collection[str]:
    """The query parameters of an entry of ``list_filter``."""
    if isinstance(spec, type) and issubclass(spec, admin.SimpleListFilter):
        return [str(spec.parameter_name), *getattr(spec, "inputs", ())]
    field = spec if isinstance(spec, str) else spec[0]
    return [field, f"{field}__exact", f"{field}__isnull"]


def may(request: HttpRequest, permission: str) -> bool:
    user: Any = request.user  # any user model that the admin accepts has this method
    return bool(user.has_perm(f"celery_reliable.{permission}"))


def sees_data(request: HttpRequest) -> bool:
    """Whether arguments, results, keys, error messages and tracebacks may be shown."""
    return may(request, "view_job_data")


def by_id(job: Job) -> Job:
    """A copy for the parts of Django that show or store `pk`. People know a job by Celery's id."""
    shown = copy(job)
    shown.pk = job.id
    return shown


def badge(job: Job) -> str:
    text = status(job)
    return format_html('<span class="reliable-state {}">{}</span>', text.replace(" ", "_"), text)
