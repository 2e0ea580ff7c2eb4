from collections.abc import Collection
from copy import copy
from typing import TYPE_CHECKING, Any

import django
from django.contrib import admin
from django.contrib.admin.utils import quote
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import path, reverse
from django.utils.html import format_html
from django.utils.http import urlencode

from ..models import Errors, Job, Overview, Pause, Queues, Schedule, Tasks, Workers
from ..reports.jobs import status

ModelAdmin = admin.ModelAdmin[Any] if TYPE_CHECKING else admin.ModelAdmin

_TABS = (Overview, Job, Queues, Workers, Tasks, Errors, Pause, Schedule)


class LedgerAdmin(ModelAdmin):  # type: ignore[valid-type, misc]
    show_facets = admin.ShowFacets.NEVER
    change_list_template = "admin/celery_reliable/list.html"

    class Media:
        css = {"all": ["celery_reliable/admin.css"]}

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Only what a declared filter sends.

        Django accepts any lookup on any column, which gives a hidden value away letter by letter.
        """
        return any(lookup in _parameters(spec) for spec in self.get_list_filter(request))

    def url(self, name: str, pk: object = None, **query: object) -> str:
        args = () if pk is None else (quote(pk),)  # type: ignore[arg-type]
        page = reverse(f"{self.admin_site.name}:celery_reliable_{name}", args=args)
        return f"{page}?{urlencode(query)}" if query else page  # type: ignore[arg-type]

    def tabs(self, request: HttpRequest) -> list[tuple[str, str, bool]]:
        """The console's pages that this user may see, and which of them this is."""
        site = self.admin_site
        pages = [site.get_model_admin(model) for model in _TABS if site.is_registered(model)]
        return [
            (
                str(page.opts.verbose_name_plural).capitalize(),
                self.url(f"{page.opts.model_name}_changelist"),
                page.model is self.model,
            )
            for page in pages
            if page.has_view_permission(request)
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        context = {"tabs": self.tabs(request), **(extra_context or {})}
        return super().changelist_view(request, context)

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
        common["tabs"] = self.tabs(request)
        return TemplateResponse(request, f"admin/celery_reliable/{template}.html", common | context)


class ReportAdmin(LedgerAdmin):
    """One page, for those who may see jobs. Its model is there only for the admin's menu."""

    def get_urls(self) -> list[Any]:
        name = f"celery_reliable_{self.opts.model_name}_changelist"
        return [path("", self.admin_site.admin_view(self.changelist_view), name=name)]

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, "view_job")

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": self.has_view_permission(request)}

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if not self.has_view_permission(request):
            raise PermissionDenied
        name = str(self.opts.model_name)
        return self.page(request, name, title=name.capitalize(), **self.read(request))

    def read(self, request: HttpRequest) -> dict[str, Any]:
        """For the template that has the model's name."""
        raise NotImplementedError

    def choose(self, request: HttpRequest, name: str, labels: dict[str, str]) -> tuple[str, Any]:
        """The value of a query parameter, by default the first, and the links that choose one."""
        chosen = value if (value := request.GET.get(name, "")) in labels else next(iter(labels))
        return chosen, [(text, f"?{name}={it}", it == chosen) for it, text in labels.items()]


def _parameters(spec: Any) -> Collection[str]:
    """The query parameters of an entry of ``list_filter``."""
    if isinstance(spec, type) and issubclass(spec, admin.SimpleListFilter):
        return [str(spec.parameter_name), *getattr(spec, "inputs", ()), *getattr(spec, "also", ())]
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
    return state_badge(status(job))


def state_badge(text: str) -> str:
    return format_html('<span class="reliable-state {}">{}</span>', text.replace(" ", "_"), text)
