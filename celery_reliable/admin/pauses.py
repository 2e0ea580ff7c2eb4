from datetime import datetime
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import path

from .. import operations
from ..db.clock import database_now
from ..ledger.pauses import remove
from ..models import Pause
from ..reports import names, pauses
from ..reports.words import HIDDEN, capped, clock, relative
from . import gate_links, way_back
from .base import LedgerAdmin, may, sees_data
from .pause_form import PauseForm, ReasonForm

#: Rows of the list.
_LISTED = 2_000


def for_table(
    admin: LedgerAdmin, request: HttpRequest, rows: list[dict[str, Any]], now: datetime
) -> list[dict[str, Any]]:
    """Rows of `pauses.rows`, with their words and the links that this user may follow."""
    here = request.get_full_path()
    for row in rows:
        link_name = gate_links.name(row.pop("id"))
        row.update(
            held=capped(row["held"], pauses.MOST_HELD),
            at=clock(row["paused_at"]),
            ago=relative(row["paused_at"], now),
            jobs=may(request, "view_job") and admin.url("job_changelist", held_by=link_name),
            resume=may(request, "pause_jobs") and admin.url("pause_resume", link_name, back=here),
        )
    return rows


class PauseAdmin(LedgerAdmin):
    """Has none of Django's own pages, whose addresses would have a pause's id in them."""

    def get_urls(self) -> list[Any]:
        view = self.admin_site.admin_view
        return [
            path("", view(self.changelist_view), name="celery_reliable_pause_changelist"),
            path("add/", view(self.add_view), name="celery_reliable_pause_add"),
            path(
                "<slug:link_name>/resume/",
                view(self.resume_view),
                name="celery_reliable_pause_resume",
            ),
        ]

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, "view_job") or may(request, "pause_jobs")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return may(request, "pause_jobs")

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": self.has_view_permission(request), "add": self.has_add_permission(request)}

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if not self.has_view_permission(request):
            raise PermissionDenied
        rows = pauses.rows(_LISTED, show_data=sees_data(request))
        more = Pause.objects.count() - _LISTED
        return self.page(
            request,
            "pauses",
            title="Pauses",
            pauses=for_table(self, request, rows, database_now()),
            note={"text": f"and {more:,} more" if more > 0 else ""},
            pause_url=self.has_add_permission(request) and self.url("pause_add"),
        )

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> Any:
        if not self.has_add_permission(request):
            raise PermissionDenied
        # Not a key, which would then be in an address, and so in the web server's log.
        linked = next((kind for kind in ("task", "queue") if kind in request.GET), None)
        form = PauseForm(
            request.POST if request.method == "POST" else None,
            initial={"kind": linked, "name": request.GET[linked]} if linked else {},
            show_data=sees_data(request),
        )
        if form.is_valid() and form.match:
            return self._pause(request, form.match, form.cleaned_data["reason"])
        return self.page(
            request,
            "pause_form",
            title="Pause jobs",
            meaning=operations.pause.__doc__,
            form=form,
            verb="Pause",
            list_url=self.url("pause_changelist"),
            back=self._back(request),
        )

    def _pause(self, request: HttpRequest, match: names.Match, reason: str) -> HttpResponse:
        (kind, name), show_data = match.target, sees_data(request)
        before = Pause.objects.filter(pk=match.target.id).first()
        pause = operations.pause(**{kind: name}, reason=reason, by=request.user.get_username())
        title = pauses.title(pause, show_data=show_data)
        if before:
            text = pauses.already(before, reason, database_now(), show_data=show_data)
            self.message_user(request, text, messages.WARNING)
        else:
            self.message_user(request, f"The {title} is paused.")
        if reason or not before:
            log = self.log_change if before else self.log_addition
            log(request, *_log_entry(pause, "Paused", reason))
        if note := names.not_covered(match.target):
            self.message_user(request, note, messages.WARNING)
        return redirect(self._back(request))

    def _back(self, request: HttpRequest) -> str:
        return way_back.given(request) or self.url("pause_changelist")

    def resume_view(self, request: HttpRequest, link_name: str) -> Any:
        if not may(request, "pause_jobs"):
            raise PermissionDenied
        back, show_data = self._back(request), sees_data(request)
        pause = gate_links.find_pause(link_name)
        form = ReasonForm(request.POST if request.method == "POST" else None)
        if pause and not form.is_valid():
            since = pauses.history(pause, database_now(), show_data=show_data)
            return self.page(
                request,
                "pause_form",
                title=f"Resume the {pauses.title(pause, show_data=show_data)}?",
                meaning=f"It was paused {since}. It holds {pauses.held_in_words(pause)}.",
                form=form,
                verb="Resume",
                list_url=self.url("pause_changelist"),
                back=back,
            )
        if pause and remove(pause.id):
            self.log_change(request, *_log_entry(pause, "Resumed", form.cleaned_data["reason"]))
            title = pauses.title(pause, show_data=show_data)
            self.message_user(request, f"The {title} is resumed.")
        else:
            self.message_user(request, "That pause has ended already.", messages.WARNING)
        return redirect(back)


def _log_entry(pause: Pause, done: str, reason: str) -> tuple[Pause, str]:
    """Never with a key or its digest, whoever acts: the log has readers of its own."""
    key = HIDDEN if pause.kind == "key" else None
    shown = Pause(id=gate_links.name(pause.id), task=pause.task, queue=pause.queue, key=key)
    return shown, f"{done}: {pauses.without_key(reason, pause)}" if reason else f"{done}."
