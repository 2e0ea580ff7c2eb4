"""What a succeeded job stops storing once nothing needs it. Each runs in the caller's transaction.

A job that gave up or was cancelled keeps everything, so that it can be retried.
"""

from collections.abc import Callable
from dataclasses import replace

from ..models import Job, Kind, Phase, Report, State, Step
from ..policy.envelope import emptied
from .gates.original import awaited
from .rows import lock, rules_or_safest, without_payload

_NOTHING = b"application/json utf-8\nnull"


def erase_message(number: int) -> None:
    """Of a locked job that has secrets, which may also be in what its body has recorded."""
    row = Job.objects.filter(number=number)
    row.update(message=emptied(row.values_list("message", flat=True).get()))
    Step.objects.filter(job=number, stored_value__isnull=False).update(stored_value=_NOTHING)
    Report.objects.filter(job=number, stored_meta__isnull=False).update(stored_meta=None)


def trim_canvas(number: int, trimmed: Callable[[bytes], tuple[bytes, str | None]]) -> None:
    """Each step's message has the rest of its chain, so keeping them all would take its square.

    `trimmed` gives the message without its canvas, and the `Rules.place` that stands for that.
    """
    job = Job.objects.defer("stored_result").get(number=number)
    if not job.rules.secrets:
        message, place = trimmed(bytes(job.message))
        rules = replace(job.rules, place=place).stored
        Job.objects.filter(number=number).update(message=message, stored_rules=rules)


def after_follow_up(job: Job) -> None:
    """A locked job owes nothing more."""
    rules = rules_or_safest(job)
    if job.state == State.SUCCEEDED and rules.secrets:
        erase_message(job.number)
    _drop_brief_result(job)
    # A duplicate may have been the last to wait for the value of its original.
    if key := job.key(Kind.ORIGINAL):
        found = without_payload().filter(number=key.original).first()
        if found and rules_or_safest(found).brief_result:
            _drop_brief_result(lock(found.number))  # which may be ending its own follow-up


def _drop_brief_result(job: Job | None) -> None:
    if (
        job
        and job.phase == Phase.SUCCEEDED
        and rules_or_safest(job).brief_result
        and not (job.owed or awaited([job.number]))
    ):
        Job.objects.filter(number=job.number).update(stored_result=None)
