from collections.abc import Callable
from functools import cached_property
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.shortcuts import redirect
from django.utils.html import format_html
from django.utils.text import Truncator

from .. import operations
from ..db.clock import database_now
from ..models import Job, Schedule
from ..reports import arguments
from ..reports import jobs as reports
from ..reports.words import clock, counted, span, when
from . import filters
from .base import LedgerAdmin, badge, may

#: The list stops counting here.
COUNT_CAP = 10_000
#: More jobs than this would outlast a web request.
BULK_LIMIT = 5_000


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    @cached_property
    def count(self) -> int:
        return int(self.object_list.order_by().values("phase")[:COUNT_CAP].count())  # type: ignore[attr-defined]


class JobList(ChangeList):
    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        return ["-enqueued_at"]  # with no tie-break, which the index could not serve


def _action(name: str, verb: str, done: str, change: Callable[[str], Job]) -> Any:
    def act(self: "JobAdmin", request: HttpRequest, jobs: QuerySet[Job]) -> Any:
        return self.confirm_then(request, jobs, act)

    act.__name__ = f"{name}_jobs"
    act.__dict__.update(verb=verb, done=done, change=change, states=operations.APPLIES_TO[change])
    return admin.action(description=f"{verb} selected jobs", permissions=[name])(act)


ACTIONS = [
    _action("retry", "Retry", "retried", operations.retry),
    _action("run", "Run now", "made due", operations.run_now),
    _action("cancel", "Cancel", "cancelled", operations.cancel),
    _action("remove", "Delete", "deleted", operations.delete),
]


class JobAdmin(LedgerAdmin):
    list_display = ("job", "state_badge", "enqueued", "last_error")
    list_filter = (
        *(filters.StateFilter, filters.TimeFilter, filters.ScheduleFilter),
        *(filters.QueueFilter, filters.TaskFilter),
    )
    search_fields = ("id",)
    search_help_text = "A whole job id, or an idempotency, ordering or breaker key."
    sortable_by = ()
    list_per_page = 50
    paginator = CappedPaginator
    show_full_result_count = False
    change_list_template = "admin/celery_reliable/job_list.html"
    actions = ACTIONS

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return JobList

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return Job.objects.defer("message", "result")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        return (reports.matching(queryset, search_term) if search_term.strip() else queryset), False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(
            request, {"title": "Jobs", "cap": COUNT_CAP, **(extra_context or {})}
        )

    def job(self, job: Job) -> str:
        return format_html("{}<br><small>{}</small>", job.task, Truncator(job.id).chars(40))

    @admin.display(description="state")
    def state_badge(self, job: Job) -> str:
        attempts = counted(job.attempts, "attempt")
        return format_html("{}<br><small>{}</small>", badge(job), attempts)

    def enqueued(self, job: Job) -> str:
        return format_html("<small>{}<br>on {}</small>", clock(job.enqueued_at), job.queue)

    def last_error(self, job: Job) -> str:
        return Truncator(job.error).chars(70)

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
        now = database_now()
        explanation = reports.explain(job, now)
        times = {"Enqueued": job.enqueued_at, "Occurrence": job.scheduled_for}
        times |= {"Expires": job.expires_at, "Ended": job.finished_at}
        facts = {
            "Queue": job.queue + (f", priority {job.priority}" if job.priority else ""),
            "Attempts": str(job.attempts),
            **{label: time and when(time, now) for label, time in times.items()},
            "Tenant": reports.tenant(job),
            "Idempotency key": job.idempotency_key,
            "Ordering key": job.ordering_key,
            "Breaker": job.breaker_key,
            "Last error": job.error,
            "Give-up hook": reports.hook_state(job),
            "Follow-up error": job.continuation_owed and job.follow_up_error,
        }
        schedule = Schedule.objects.filter(pk=job.schedule_id).only("name").first()
        allowed = [
            a
            for a in ACTIONS
            if getattr(self, f"has_{a.allowed_permissions[0]}_permission")(request)
        ]
        return self.page(
            request,
            "job",
            title=job.task,
            job=job,
            badge=badge(job),
            explanation=explanation.text,
            other=explanation.other and self.url("job_change", explanation.other),
            arguments=arguments.of_job(job),
            facts={label: value for label, value in facts.items() if value},
            schedule=schedule and (schedule.name, self.url("schedule_change", schedule.pk)),
            history=[
                (
                    each,
                    each.started_at and clock(each.started_at),
                    None if each.duration is None else span(each.duration),
                )
                for each in job.history
            ],
            buttons=[
                (action.__name__, action.verb) for action in allowed if job.state in action.states
            ],
            list_url=self.url("job_changelist"),
        )

    def confirm_then(self, request: HttpRequest, jobs: QuerySet[Job], action: Any) -> Any:
        count = jobs.order_by().values("phase")[: BULK_LIMIT + 1].count()
        if count > BULK_LIMIT:
            text = f"Over {BULK_LIMIT:,} jobs match. Narrow the filter, or use reliable_jobs."
            self.message_user(request, text, messages.ERROR)
            return None
        if "confirmed_at" not in request.POST:
            return self.page(
                request,
                "confirm",
                title=f"{action.verb} {counted(count, 'job')}?",
                action=action.__name__,
                verb=action.verb,
                meaning=action.change.__doc__,
                sample=[(job, badge(job)) for job in jobs[:10]],
                more=max(count - 10, 0),
                selected=request.POST.getlist(ACTION_CHECKBOX_NAME),
                select_across=request.POST.get("select_across", "0"),
                now=database_now().isoformat(),
                list_url=request.get_full_path(),
            )
        # Only what the person saw: a filter may match more by now.
        self._apply(request, jobs.filter(enqueued_at__lte=request.POST["confirmed_at"]), action)
        single = count == 1 and request.POST.get("select_across") != "1" and jobs.first()
        return redirect(self.url("job_change", single.pk)) if single else None

    def _apply(self, request: HttpRequest, jobs: QuerySet[Job], action: Any) -> None:
        def change_and_log(job_id: str) -> None:
            job = action.change(job_id)
            if action.change is operations.delete:
                self.log_deletions(request, [job])
            else:
                self.log_change(request, job, f"{action.done.capitalize()}.")

        summary = operations.for_each(change_and_log, jobs)
        if summary.done:
            self.message_user(request, f"{counted(summary.done, 'job')} {action.done}.")
        for job_id, reason in summary.reasons.items():
            self.message_user(
                request, f"Job {job_id} was not {action.done}: {reason}.", messages.WARNING
            )
        if more := summary.refused - len(summary.reasons):
            self.message_user(request, f"{more:,} more were not {action.done}.", messages.WARNING)
