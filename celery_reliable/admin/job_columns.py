"""What the list of jobs shows of each."""

import re
from collections.abc import Sequence
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import Truncator

from ..db.clock import database_now
from ..models import Job, Phase
from ..reports import arguments, history, waits
from ..reports.jobs import STILL_RUNNING, duration
from ..reports.words import clock, error_text, relative, span
from .base import LedgerAdmin, badge, sees_data


def prepare(request: HttpRequest, jobs: Sequence[Any]) -> None:
    """Add what the columns show, as far as this person may see it."""
    show_data, now, kinds = sees_data(request), database_now(), waits.of_jobs(jobs)
    calls = arguments.in_lines(jobs) if show_data else {}
    for job in jobs:
        job.now, job.wait, job.call = now, kinds.get(job.number), calls.get(job.number, "")
        job.shown_error = error_text(job.error, show_data=show_data)


def _lines(*texts: object) -> str:
    return format_html_join("", "<small>{}</small>", zip(filter(None, texts)))


def _time(job: Job, label: str, moment: Any) -> str:
    if moment is None:
        return ""
    return format_html(
        '{} <time title="{}">{}</time>', label, clock(moment), relative(moment, job.now)
    )


class JobColumns(LedgerAdmin):
    def job(self, job: Job) -> str:
        parts = re.split(r"(?<=\.)", job.task)  # where a line may break
        name = format_html_join(SafeString("<wbr>"), "{}", zip(parts))
        return format_html("{}{}", name, _lines(Truncator(job.id).chars(40)))

    @admin.display(description="state")
    def state_badge(self, job: Any) -> str:
        kind = STILL_RUNNING if job.phase == Phase.STOPPING else waits.WAITS.get(job.wait)
        return format_html(
            "{}{}", badge(job), _lines(kind, history.attempt_in_words(job, job.wait))
        )

    def times(self, job: Any) -> str:
        took = duration(job)
        return _lines(
            _time(job, "Next run", waits.next_run(job, job.wait)),
            _time(job, "Ended", job.finished_at),
            took is not None and f"Took {span(took)}",
            _time(job, "Enqueued", job.enqueued_at),
            f"Queue {job.queue}",
        )

    @admin.display(description="arguments and last error")
    def call_and_error(self, job: Any) -> str:
        call = job.call and format_html("<code>{}</code>", Truncator(job.call).chars(120))
        return format_html("{}{}", call, self.last_error(job))

    def last_error(self, job: Any) -> str:
        text = Truncator(job.shown_error).chars(120)
        return text and format_html('<span class="reliable-error">{}</span>', text)
