from datetime import datetime
from functools import cached_property
from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import Truncator

from .. import operations
from ..db.clock import database_now
from ..models import Job, Schedule
from ..reports import arguments, waits
from ..reports import jobs as reports
from ..reports.words import clock, counted, error_class, error_text, span, when
from . import actions, filters, gate_links, job_steps
from .actions import ACTIONS, RETRY_AFRESH, Action
from .base import LedgerAdmin, badge, by_id, may, sees_data

#: The list stops counting here.
COUNT_CAP = 10_000
#: `delay_many` gives many jobs one time, and pages overlap unless the order is total.
_ORDER = ("-enqueued_at", "-number")


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    @cached_property
    def count(self) -> int:
        return int(self.object_list.order_by().values("phase")[:COUNT_CAP].count())  # type: ignore[attr-defined]


class JobList(ChangeList):
    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        return list(_ORDER)  # whatever ?o= says

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        found = waits.of_jobs(list(self.result_list))
        for job in self.result_list:
            job.wait = found.get(job.number)

    def url_for_result(self, result: Any) -> str:
        return super().url_for_result(by_id(result))


def _in_menu(action: Action) -> Any:
    def ask(self: LedgerAdmin, request: HttpRequest, jobs: QuerySet[Job]) -> Any:
        return actions.ask(self, request, action, jobs)

    ask.__name__ = action.name
    description = action.of("selected jobs")
    return admin.action(description=description, permissions=[action.permission])(ask)


class JobAdmin(LedgerAdmin):
    list_display = ("job", "state_badge", "enqueued", "last_error_class")
    list_filter = (
        *(filters.StateFilter, filters.HeldFilter, filters.ScheduleFilter),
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
        whole = {"last_error_class": "last_error"} if sees_data(request) else {}
        return [whole.get(name, name) for name in names]

    def get_list_filter(self, request: HttpRequest) -> Any:
        by_data = [filters.TagFilter] if request and sees_data(request) else []
        return [*super().get_list_filter(request), *by_data]

    def get_paginator(self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        # The history page comes here too, with log entries.
        kind = CappedPaginator if issubclass(queryset.model, Job) else Paginator
        return kind(queryset, *args, **kwargs)

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        found = super().get_changelist_instance(request)
        keys = f", or {reports.ANY_KEY}" if sees_data(request) else ""
        found.search_help_text = f"A whole job id{keys}."
        return found

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return JobList

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return Job.objects.defer("message", "stored_result").order_by(*_ORDER)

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
            queryset = reports.matching(queryset, search_term, show_data=sees_data(request))
        return queryset, False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if actions.CONFIRMED in request.POST:  # before Django runs the list's filter again
            action = ACTIONS.get(request.POST.get("action", ""))
            if not (action and self.has_view_permission(request) and self._may(request, action)):
                raise PermissionDenied
            return actions.apply(self, request, action)
        return super().changelist_view(
            request, {"title": "Jobs", "cap": COUNT_CAP, **(extra_context or {})}
        )

    def _may(self, request: HttpRequest, action: Action) -> bool:
        return bool(getattr(self, f"has_{action.permission}_permission")(request))

    def job(self, job: Job) -> str:
        return format_html("{}<br><small>{}</small>", job.task, Truncator(job.id).chars(40))

    @admin.display(description="state")
    def state_badge(self, job: Job) -> str:
        wait, text = getattr(job, "wait", None), counted(job.attempts, "attempt")
        if wait:
            text = waits.label(wait) + (f" after {text}" if wait == "retrying" else "")
        return format_html("{}<br><small>{}</small>", badge(job), text)

    @admin.display(description="times")
    def enqueued(self, job: Job) -> str:
        text = format_html("Enqueued {}<br>on {}", clock(job.enqueued_at), job.queue)
        ended = format_html("<br>Ended {}", clock(job.finished_at)) if job.finished_at else ""
        return format_html("<small>{}{}</small>", text, ended)

    def last_error(self, job: Job) -> str:
        return Truncator(job.error).chars(70)

    @admin.display(description="last error")
    def last_error_class(self, job: Job) -> str:
        return error_class(job.error)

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

    def has_remove_permission(self, request: HttpRequest) -> bool:
        return may(request, "delete_job")

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if not self.has_view_permission(request):
            raise PermissionDenied
        job = self.get_object(request, unquote(object_id))
        if job is None:
            return self._get_obj_does_not_exist_redirect(request, self.opts, object_id)
        now, show_data = database_now(), sees_data(request)
        explanation = reports.explain(job, now, show_data=show_data)
        schedule = Schedule.objects.filter(pk=job.schedule_id).only("name", "declared").first()
        recorded = job_steps.context(self, request, job, now)
        offers = [
            (action, action.obstacles([job]).get(job.id))
            for action in ACTIONS.values()
            if job.state in operations.APPLIES_TO[action.change] and self._may(request, action)
            if action is not RETRY_AFRESH or recorded["step_count"]  # or it is a plain retry
        ]
        history = reports.attempts(job, show_data=show_data)
        for row in history:
            row.update(
                label=row["outcome"].replace("_", " "),
                started=row["started_at"] and clock(row["started_at"]),
                took=None if row["duration"] is None else span(row["duration"]),
            )
        return self.page(
            request,
            "job",
            title=job.task,
            job_id=job.id,
            badge=badge(job),
            explanation=explanation.text,
            other=explanation.other and self.url("job_change", explanation.other),
            arguments=arguments.of_job(job) if show_data else None,
            facts=_facts(job, now, show_data),
            schedule=schedule and (str(schedule), self.url("schedule_change", schedule.pk)),
            relatives=self._relatives(job),
            history=history,
            show_data=show_data,
            **recorded,
            buttons=[action for action, obstacle in offers if not obstacle],
            obstacles=[(a.done, why) for a, why in offers if why and a is not RETRY_AFRESH],
            pause_link=self._pause_link(job) if may(request, "pause_jobs") else None,
            history_url=self.url("job_history", job.id),
            list_url=self.url("job_changelist"),
        )

    def _pause_link(self, job: Job) -> tuple[str, str]:
        if pause := reports.pause_of(job):
            return f"Resume its {pause.kind}", self.url("pause_resume", gate_links.name(pause.id))
        return "Pause its task", self.url("pause_add", task=job.task)

    def _relatives(self, job: Job) -> list[tuple[str, str, str | None]]:
        """Without a link if it is a plain task, or has been purged."""
        return [
            (name.title(), its_id, self.url("job_change", its_id) if is_kept else None)
            for name, its_id, is_kept in reports.relatives(job)
            if its_id
        ]


def _facts(job: Job, now: datetime, show_data: bool) -> dict[str, object]:
    times = {"Enqueued": job.enqueued_at, "Occurrence": job.scheduled_for}
    times |= {"Expires": job.expires_at, "Ended": job.finished_at}
    owed = job.owed
    follow_up_error = owed.error if owed and (owed.next_owed or owed.outcome_owed) else ""
    facts = {
        "Queue": job.queue + (f", priority {job.priority}" if job.priority else ""),
        "Attempts": str(job.attempts),
        **{label: time and when(time, now) for label, time in times.items()},
        "Tenant": reports.tenant(job),
        "Idempotency key": reports.key_text(job.idempotency_key, show_data=show_data),
        "Ordering key": reports.key_text(job.ordering_key, show_data=show_data),
        "Breaker": reports.key_text(job.breaker_key, show_data=show_data),
        "Debounce key": reports.key_text(job.debounce_key, show_data=show_data),
        "Limit keys": reports.key_text(", ".join(job.limit_keys), show_data=show_data),
        "Last error": error_text(job.error, show_data=show_data),
        "Give-up hook": reports.hook_state(job, show_data=show_data),
        "Follow-up error": error_text(follow_up_error, show_data=show_data),
    }
    return {label: value for label, value in facts.items() if value}
