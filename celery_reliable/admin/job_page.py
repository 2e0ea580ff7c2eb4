"""A job's own page."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.http import HttpRequest

from .. import operations
from ..db.clock import database_now
from ..models import Job, Key, Kind, Schedule
from ..reports import arguments, canvas, history, waiting, waits
from ..reports import jobs as reports
from ..reports.words import clock, error_text, span, when
from . import gate_links, job_steps, way_back
from .actions import RETRY_AFRESH, Action
from .base import LedgerAdmin, badge, may, sees_data, state_badge

_KEYS = {Kind.IDEMPOTENCY: "idempotency key", **waiting.NAMES}
#: The style sheet indents so many levels of a canvas.
_DEEPEST = 6


def context(
    admin: LedgerAdmin, request: HttpRequest, job: Job, allowed: Sequence[Action]
) -> dict[str, Any]:
    now, show_data, here = database_now(), sees_data(request), request.get_full_path()
    explanation = reports.explain(job, now, show_data=show_data)
    schedule = Schedule.objects.filter(pk=job.schedule_id).only("name", "declared").first()
    recorded = job_steps.context(admin, request, job, now)
    offers = [
        (action, action.obstacles([job]).get(job.id))
        for action in allowed
        if job.phase in operations.APPLIES_TO[action.change]
        if action is not RETRY_AFRESH or recorded["step_count"]  # or it is a plain retry
    ]
    wait = waits.of_jobs([job]).get(job.number)
    return {
        "title": job.task,
        "job_id": job.id,
        "badge": badge(job),
        "wait": waits.WAITS.get(wait or ""),
        "attempt": history.attempt_in_words(job, wait),
        "explanation": explanation.text,
        "other": explanation.other and admin.url("job_change", explanation.other),
        "arguments": arguments.by_name(job) if show_data else None,
        "facts": _facts(job, now, show_data),
        "keys": _keys(admin, job, show_data),
        "schedule": schedule and (str(schedule), admin.url("schedule_change", schedule.pk)),
        "relatives": _relatives(admin, job),
        "canvas": _canvas(admin, job),
        "timeline": _timeline(job, show_data),
        "show_data": show_data,
        **recorded,
        "buttons": [action for action, obstacle in offers if not obstacle],
        "obstacles": [(a.done, why) for a, why in offers if why and a is not RETRY_AFRESH],
        "pause_link": _pause_link(admin, job, here) if may(request, "pause_jobs") else None,
        "history_url": admin.url("job_history", job.id),
        "action_url": admin.url("job_changelist"),
        "list_url": way_back.to_list(admin.url("job_changelist"), here),
        "here": here,
    }


def _pause_link(admin: LedgerAdmin, job: Job, here: str) -> tuple[str, str]:
    if pause := reports.pause_of(job):
        link_name = gate_links.name(pause.id)
        return f"Resume its {pause.kind}", admin.url("pause_resume", link_name, back=here)
    return "Pause its task", admin.url("pause_add", task=job.task, back=here)


def _relatives(admin: LedgerAdmin, job: Job) -> list[tuple[str, str, str | None]]:
    """Without a link if it is a plain task, or has been purged."""
    return [
        (name.title(), its_id, admin.url("job_change", its_id) if is_kept else None)
        for name, its_id, is_kept in reports.relatives(job)
        if its_id
    ]


def _keys(admin: LedgerAdmin, job: Job, show_data: bool) -> list[tuple[str, str, str | None]]:
    """Which jobs share a key is data too."""
    keys = sorted(Key.objects.filter(job=job.number).defer("terms"), key=lambda key: key.kind)
    return [
        (
            _KEYS[Kind(key.kind)].capitalize(),
            reports.key_text(key.text, show_data=show_data),
            admin.url("job_changelist", key=gate_links.key_name(key.id)) if show_data else None,
        )
        for key in keys
        if key.kind in _KEYS
    ]


def _canvas(admin: LedgerAdmin, job: Job) -> dict[str, Any]:
    tree = canvas.tree(job)
    for row in tree["rows"]:
        row.update(
            url=row["id"] and admin.url("job_change", row["id"]),
            badge=row["status"] and state_badge(row["status"]),
            depth=min(row["depth"], _DEEPEST),
        )
    return tree


def _timeline(job: Job, show_data: bool) -> list[dict[str, Any]]:
    tried, changed = history.attempts(job, show_data=show_data), history.changes(job)
    for row in tried:
        row.update(
            badge=state_badge(row["outcome"].replace("_", " ")),
            started=row["started_at"] and clock(row["started_at"]),
            took=None if row["duration"] is None else span(row["duration"]),
            is_open=row is tried[-1],
        )
    for row in changed:
        row.update(text=history.change_in_words(row), time=clock(row["at"]))
    return history.timeline(tried, changed)


def _facts(job: Job, now: datetime, show_data: bool) -> dict[str, object]:
    times = {"Enqueued": job.enqueued_at, "Occurrence": job.scheduled_for}
    times |= {"Expires": job.expires_at, "Ended": job.finished_at}
    owed, took = job.owed, reports.duration(job)
    follow_up_error = owed.error if owed and (owed.next_owed or owed.outcome_owed) else ""
    facts = {
        "Queue": job.queue + (f", priority {job.priority}" if job.priority else ""),
        **{label: time and when(time, now) for label, time in times.items()},
        "Took": None if took is None else span(took),
        "Tenant": reports.tenant(job),
        "Last error": error_text(job.error, show_data=show_data),
        "Give-up hook": reports.hook_state(job, show_data=show_data),
        "Follow-up error": error_text(follow_up_error, show_data=show_data),
    }
    return {label: value for label, value in facts.items() if value}
