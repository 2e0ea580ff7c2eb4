from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

from ..ledger.rows import PAYLOAD
from ..ledger.states import CLAIMED
from ..models import Job
from ..reports import jobs as reports
from ..reports import search
from . import actions, filters, job_page
from .actions import ACTIONS, Action
from .base import LedgerAdmin, by_id, may, sees_data
from .job_columns import JobColumns, prepare

#: The list stops counting here.
COUNT_CAP = 10_000
#: Where a request keeps what its search has left unread.
_NOTES = "reliable_search_notes"


class JobPaginator(Paginator):  # type: ignore[type-arg]
    """One query counts and orders. Asked for less, a planner bets on finding matches early."""

    def __init__(self, jobs: QuerySet[Job], *args: Any, **kwargs: Any) -> None:
        super().__init__(list(jobs.values_list("number", flat=True)[:COUNT_CAP]), *args, **kwargs)

    def page(self, number: int | str) -> Any:
        page = super().page(number)
        page.object_list = _load(page.object_list)
        return page


def _load(numbers: Any) -> list[Job]:
    jobs = _without_payload().in_bulk(numbers)
    return [jobs[number] for number in numbers if number in jobs]


def _without_payload() -> QuerySet[Job]:
    return Job.objects.defer(*PAYLOAD)


class JobList(ChangeList):
    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        return list(reports.order_for(request.GET.get("state")))  # whatever ?o= says

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        if isinstance(self.result_list, QuerySet):  # all on one page, which would ask again
            self.result_list = _load(self.paginator.object_list)
        prepare(request, self.result_list)

    def views(self) -> list[tuple[str, str, bool]]:
        """Each keeps the other filters."""
        chosen = self.params.get("state")
        return [
            (label.capitalize(), self.get_query_string({"state": state}), state == chosen)
            for state, label in [(None, "all"), *reports.STATES.items()]
            if state not in ("pending", "sent") or state == chosen
        ]

    def kinds(self) -> set[str]:
        """The states, or kinds of pending job, that a selection from it may have."""
        if self.multi_page:
            state = self.params.get("state")
            return {str(state)} if state else set(reports.STATES)
        jobs = self.result_list
        stopping = {"running" for job in jobs if job.phase in CLAIMED}
        return {job.wait or job.state for job in jobs} | stopping

    def url_for_result(self, result: Any) -> str:
        return super().url_for_result(by_id(result))


def _in_menu(action: Action) -> Any:
    def ask(self: LedgerAdmin, request: HttpRequest, jobs: QuerySet[Job]) -> Any:
        return actions.ask(self, request, action, jobs)

    ask.__name__ = action.name
    description = action.of("selected jobs")
    return admin.action(description=description, permissions=[action.permission])(ask)


def _offer_what_suits(menu: Any, kinds: set[str]) -> None:
    unsuited = {name for name, action in ACTIONS.items() if kinds.isdisjoint(action.suits)}
    menu.choices = [choice for choice in menu.choices if choice[0] not in unsuited]


class JobAdmin(JobColumns):
    list_display = ("job", "state_badge", "times", "last_error")
    list_filter = (
        *(filters.StateFilter, filters.HeldFilter, filters.ScheduleFilter),
        *(filters.WorkerFilter, filters.ErrorFilter),
        *(filters.EndedFilter, filters.EnqueuedFilter, filters.QueueFilter, filters.TaskFilter),
    )
    search_fields = ("id",)
    sortable_by = ()
    list_per_page = 50
    show_full_result_count = False
    change_list_template = "admin/celery_reliable/job_list.html"
    object_history_template = "admin/celery_reliable/job_history.html"
    actions = [_in_menu(action) for action in ACTIONS.values()]

    def get_list_display(self, request: HttpRequest) -> Any:
        names = super().get_list_display(request)
        whole = {"last_error": "call_and_error"} if sees_data(request) else {}
        return [whole.get(name, name) for name in names]

    def get_list_filter(self, request: HttpRequest) -> Any:
        by_data = [filters.KeyFilter, filters.TagFilter] if request and sees_data(request) else []
        return [*super().get_list_filter(request), *by_data]

    def get_paginator(self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        # The history page comes here too, with log entries.
        kind = JobPaginator if issubclass(queryset.model, Job) else Paginator
        return kind(queryset, *args, **kwargs)

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        found = super().get_changelist_instance(request)
        found.search_help_text = search.help_text(show_data=sees_data(request))
        return found

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return JobList

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return _without_payload().order_by(*reports.order_for(None))

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        # PostgreSQL refuses even to compare with such text.
        return None if "\0" in object_id else super().get_object(request, object_id, "id")

    def action_checkbox(self, obj: Job) -> Any:
        return super().action_checkbox(by_id(obj))

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        response = super().history_view(request, object_id, extra_context)
        if context := getattr(response, "context_data", None):
            context["object"] = by_id(context["object"])
        return response

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        if search_term.strip():
            queryset, notes = search.search(queryset, search_term, show_data=sees_data(request))
            vars(request)[_NOTES] = notes
        return queryset, False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if actions.CONFIRMED in request.POST:  # before Django runs the list's filter again
            action = ACTIONS.get(request.POST.get("action", ""))
            if not (action and self.has_view_permission(request) and self._may(request, action)):
                raise PermissionDenied
            return actions.apply(self, request, action)
        context = {"title": "Jobs", "cap": COUNT_CAP, **(extra_context or {})}
        response = super().changelist_view(request, context)
        if "cl" in (shown := getattr(response, "context_data", None) or {}):
            shown["search_notes"] = vars(request).get(_NOTES)
            if form := shown["action_form"]:
                _offer_what_suits(form.fields["action"], shown["cl"].kinds())
        return response

    def _may(self, request: HttpRequest, action: Action) -> bool:
        return bool(getattr(self, f"has_{action.permission}_permission")(request))

    # Django's own forms would write to a job behind the ledger's back.
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return may(request, "retry_job")

    def has_run_permission(self, request: HttpRequest) -> bool:
        return may(request, "run_job")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return may(request, "cancel_job")

    def has_stop_permission(self, request: HttpRequest) -> bool:
        return may(request, "stop_job")

    def has_remove_permission(self, request: HttpRequest) -> bool:
        return may(request, "delete_job")

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if not self.has_view_permission(request):
            raise PermissionDenied
        job = self.get_object(request, unquote(object_id))
        if job is None:
            return self._get_obj_does_not_exist_redirect(request, self.opts, object_id)
        allowed = [action for action in ACTIONS.values() if self._may(request, action)]
        return self.page(request, "job", **job_page.context(self, request, job, allowed))
