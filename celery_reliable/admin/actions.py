"""Actions on jobs: ask about an exact set, and then change that set and nothing else.

The confirmation form carries each job's id and a digest of its condition. The list's filter is
not run again, and a job is changed only if, under its lock, its condition is still the same.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from django.conf import settings
from django.contrib import messages
from django.core import signing
from django.db import OperationalError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from .. import operations
from ..db.transactions import transaction
from ..ledger.interventions import (
    check_cancel,
    check_delete,
    check_retry,
    check_run_now,
    check_stop,
    key_conflicts,
)
from ..ledger.rows import lock, rules_or_safest
from ..models import Job
from ..operations import Refused
from ..policy.keys import digest
from ..reports import steps, waits
from ..reports.words import counted
from . import way_back
from .base import LedgerAdmin, badge, by_id, sees_data

#: One question reads all of its jobs, and its form carries them.
BULK_LIMIT = 5_000
#: Then it asks whether to go on. Web servers commonly kill a request after 30 seconds.
SECONDS_PER_REQUEST = 20
#: The form's field for the jobs. One for all, because Django limits the number of fields.
CONFIRMED = "confirmed"
_NAMED = 10


def _as_it_ended(job: Job) -> tuple[object, ...]:
    return job.revision, job.finished_at


def _as_it_waits(job: Job) -> tuple[object, ...]:
    return job.revision, job.attempts, job.due_at, job.wake_at


def _as_it_runs(job: Job) -> tuple[object, ...]:
    return job.token, job.reason


def _not_retried_since(job: Job) -> tuple[object, ...]:
    """A job may go through attempts, and `self.retry()` too changes its revision."""
    return job.finished_at, job.revision if rules_or_safest(job).retried else None


@dataclass(frozen=True)
class Action:
    #: As in the admin's ``has_retry_permission``.
    permission: str
    verb: str
    done: str
    change: Callable[..., Job]
    check: Callable[[Job], None]
    #: What must stay the same from the question to the change. The change itself alters it.
    pinned: Callable[[Job], tuple[object, ...]]
    #: The states, or kinds of pending job, in which it can succeed.
    suits: tuple[str, ...]
    #: Tells it from another action that needs the same permission.
    variant: str = ""
    #: What becomes of a job's steps, and what that means.
    steps: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        return f"{self.permission}{self.variant and '_'}{self.variant}_jobs"

    @property
    def label(self) -> str:
        return f"{self.verb} {self.variant}".strip()

    def of(self, jobs: str) -> str:
        return f"{self.verb} {jobs} {self.variant}".strip()

    def condition(self, job: Job) -> str:
        return digest(*map(str, (job.enqueued_at, *self.pinned(job))))[:12]

    def obstacles(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Why each of these would be refused, if changed in this order."""
        found = {}
        for job in jobs:
            try:
                self.check(job)
            except Refused as refusal:
                found[job.id] = str(refusal)
        if self.change in operations.RETRIES:
            found |= key_conflicts([job for job in jobs if job.id not in found])
        return found


RETRY = Action(
    *("retry", "Retry", "retried", operations.retry, check_retry, _as_it_ended),
    suits=("gave_up", "cancelled"),
    steps=(
        "kept",
        "Finished ones do not run again. A wait whose timeout ended the job starts over.",
    ),
)
RETRY_AFRESH = replace(
    RETRY,
    done="retried afresh",
    change=operations.retry_afresh,
    variant="afresh",
    steps=("forgotten", "Whatever they did, such as charging a card, is done again."),
)
RUN = Action(
    *("run", "Run now", "made due", operations.run_now, check_run_now, _as_it_waits),
    suits=("pending", "waiting", *waits.TIMED),
)
CANCEL = Action(
    *("cancel", "Cancel", "cancelled", operations.cancel, check_cancel, _not_retried_since),
    suits=("pending", *waits.WAITS, "running"),
)
STOP = Action(
    *("stop", "Stop", "stopped", operations.stop, check_stop, _as_it_runs), suits=("running",)
)
DELETE = Action(
    *("remove", "Delete", "deleted", operations.delete, check_delete, _as_it_ended),
    suits=("succeeded", "gave_up", "cancelled", "sent"),
)
ACTIONS = {action.name: action for action in (RETRY, RETRY_AFRESH, RUN, CANCEL, STOP, DELETE)}


def _salt(request: HttpRequest, action: Action) -> str:
    return f"celery_reliable.admin {action.name} {request.user.pk}"


def _sign(request: HttpRequest, action: Action, pins: Sequence[Sequence[str]]) -> str:
    return signing.dumps(pins, salt=_salt(request, action), compress=True)


def ask(
    admin: LedgerAdmin, request: HttpRequest, action: Action, selection: QuerySet[Job]
) -> HttpResponse | None:
    rows = operations.in_order(selection, action.change).select_related("follow_up", "former")
    jobs = list(rows.defer("follow_up__replacement")[: BULK_LIMIT + 1])
    advice = "Narrow the filter, or use reliable_jobs."
    if len(jobs) > BULK_LIMIT:
        admin.message_user(request, f"Over {BULK_LIMIT:,} jobs match. {advice}", messages.ERROR)
        return None
    obstacles = action.obstacles(jobs)
    chosen = [job for job in jobs if job.id not in obstacles]
    # A replaced job's record first, or it would go with its replacement and not be counted.
    in_order = sorted(chosen, key=lambda job: action is DELETE and not job.former_id)
    pins = [(job.id, action.condition(job)) for job in in_order]
    signed = _sign(request, action, pins)
    if len(signed) + 1000 > (settings.DATA_UPLOAD_MAX_MEMORY_SIZE or float("inf")):
        text = f"The ids of these jobs are over DATA_UPLOAD_MAX_MEMORY_SIZE. {advice}"
        admin.message_user(request, text, messages.ERROR)
        return None
    question = f"{action.of(counted(len(chosen), 'job'))}?"
    others = counted(len(obstacles), "other job" if chosen else "job")
    return admin.page(
        request,
        "confirm",
        title=question if chosen else f"No job can be {action.done}",
        verb=action.label if chosen else None,
        meaning=action.change.__doc__,
        fields=_fields(request, action, signed),
        **_sample(action, chosen, show_data=sees_data(request)),
        more=_more(len(chosen)),
        left_out=f"{others} cannot be {action.done}",
        obstacles=list(obstacles.items())[:_NAMED],
        more_obstacles=_more(len(obstacles)),
        list_url=_list_url(request),
        back=way_back.given(request) or request.get_full_path(),
    )


def _fields(request: HttpRequest, action: Action, signed: str) -> dict[str, str]:
    return {"action": action.name, CONFIRMED: signed, way_back.BACK: way_back.given(request) or ""}


def _list_url(request: HttpRequest) -> str:
    query = request.GET.copy()
    query.pop("p", None)  # that page may be gone
    return f"{request.path}?{query.urlencode()}".removesuffix("?")


def _sample(action: Action, jobs: Sequence[Job], *, show_data: bool) -> dict[str, object]:
    """The first of these jobs, and what becomes of the steps of all."""
    counts, about = steps.counts(jobs) if action.steps else {}, {}
    if action.steps and counts:
        (fate, meaning), total = action.steps, sum(counts.values())
        which = f"{counted(total, 'recorded step')} of {counted(len(counts), 'job')}"
        about = {"fate": fate, "about_steps": f"{which} will be {fate}. {meaning}"}
    sample = [
        (job, badge(job), steps.in_words(job, counts.get(job.number, 0), show_data=show_data))
        for job in jobs[:_NAMED]
    ]
    return {"sample": sample, **about}


def _more(count: int) -> str:
    return f"and {count - _NAMED:,} more" if count > _NAMED else ""


def apply(admin: LedgerAdmin, request: HttpRequest, action: Action) -> HttpResponse:
    came_from = way_back.given(request)
    back = came_from or _list_url(request)
    try:
        pins = signing.loads(request.POST[CONFIRMED], salt=_salt(request, action))
    except signing.BadSignature:
        text = "That confirmation is not valid, so nothing was changed. Select the jobs again."
        admin.message_user(request, text, messages.ERROR)
        return redirect(back)
    refused: dict[str, list[str]] = defaultdict(list)
    done, rest, deadline = 0, [], time.monotonic() + SECONDS_PER_REQUEST
    for index, (job_id, condition) in enumerate(pins):
        if index and time.monotonic() >= deadline:
            rest = pins[index:]
            break
        try:
            job = _change_if_same(request, action, job_id, condition)
        except Refused as refusal:
            refused[str(refusal)].append(job_id)
            continue
        except OperationalError as error:  # such as a lock that a hung body holds
            cause = str(error).partition("\n")[0]
            refused[f"the database failed ({cause})"].append(job_id)
            continue
        done += 1
        if action is DELETE:
            admin.log_deletions(request, [by_id(job)])
        else:
            admin.log_change(request, by_id(job), f"{action.done.capitalize()}.")
    if done:
        admin.message_user(request, f"{counted(done, 'job')} {action.done}.")
    _report(admin, request, action, refused)
    if rest:
        return admin.page(
            request,
            "confirm",
            title=action.of(f"the remaining {counted(len(rest), 'job')}") + "?",
            verb=action.label,
            meaning="There was not enough time in one request for all that you confirmed.",
            fields=_fields(request, action, _sign(request, action, rest)),
            list_url=_list_url(request),
            back=back,
        )
    if came_from and action is DELETE:  # only a job's own page, which is gone, sends that
        return redirect(way_back.to_list(request.path, came_from))
    return redirect(back)


def _change_if_same(request: HttpRequest, action: Action, job_id: str, condition: str) -> Job:
    with transaction(savepoint=True):
        job = lock(job_id)
        if job is None or action.condition(job) != condition:
            what = "was deleted" if job is None else "changed"
            raise Refused(f"it {what} after you were asked, perhaps by an earlier click")
        return operations.made_by(request.user.get_username(), action.change)(job_id)


def _report(
    admin: LedgerAdmin, request: HttpRequest, action: Action, refused: dict[str, list[str]]
) -> None:
    groups = list(refused.items())
    for reason, ids in groups[:_NAMED]:
        who = f"Job {ids[0]} was"
        if len(ids) > 1:
            who = f"{len(ids):,} jobs were"
            reason = f"{reason} (job {ids[0]}, and {len(ids) - 1:,} more like it)"
        admin.message_user(request, f"{who} not {action.done}: {reason}.", messages.WARNING)
    if more := sum(len(ids) for _, ids in groups[_NAMED:]):
        text = f"{counted(more, 'more job')} could not be {action.done}."
        admin.message_user(request, text, messages.WARNING)
