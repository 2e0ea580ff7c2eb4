"""What a succeeded job stops storing once nothing needs it. Each runs in the caller's transaction.

A job that gave up or was cancelled keeps everything, so that it can be retried.
"""

from ..models import Job, Phase, State
from ..policy.envelope import emptied
from .rows import UNFINISHED, light, lock, rules_or_safest


def erase_message(job_id: str) -> None:
    """Of a locked job that has secrets."""
    row = Job.objects.filter(pk=job_id)
    row.update(message=emptied(row.values_list("message", flat=True).get()))


def after_follow_up(job: Job) -> None:
    """A locked job owes nothing more."""
    rules = rules_or_safest(job)
    if job.state == State.SUCCEEDED and rules.secrets:
        erase_message(job.pk)
    _drop_brief_result(job)
    # A duplicate may have been the last to wait for the value of the job that it follows.
    if job.duplicate_of and rules.brief_result:
        _drop_brief_result(lock(job.duplicate_of))  # which may be ending its own follow-up
    elif job.duplicate_of and job.state == State.CANCELLED:
        _drop_brief_result(light().filter(pk=job.duplicate_of).first())


def _drop_brief_result(job: Job | None) -> None:
    if job and job.phase == Phase.SUCCEEDED and rules_or_safest(job).brief_result:
        waiting = Job.objects.filter(duplicate_of=job.pk, state__in=UNFINISHED)
        if not waiting.exists():
            Job.objects.filter(pk=job.pk).update(result=None)
