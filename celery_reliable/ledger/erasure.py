"""What a succeeded job stops storing once nothing needs it. Each runs in the caller's transaction.

A job that gave up or was cancelled keeps everything, so that it can be retried.
"""

from collections.abc import Callable
from dataclasses import replace

from ..db.statements import execute
from ..models import Job, Kind, Phase, State
from ..policy.envelope import emptied
from .gates.original import awaited
from .rows import column_of, lock, rules_or_safest, without_payload

_NOTHING = b"application/json utf-8\nnull"
_SET_MESSAGE = "UPDATE celery_reliable_job SET message = %s WHERE number = %s"
_EMPTY_STEPS = """
    UPDATE celery_reliable_step SET stored_value = %s WHERE job = %s AND stored_value IS NOT NULL
"""
_EMPTY_REPORT = """
    UPDATE celery_reliable_report SET stored_meta = NULL WHERE job = %s AND stored_meta IS NOT NULL
"""


def erase_message(number: int) -> None:
    """Of a locked job that has secrets, which may also be in what its body has recorded."""
    execute(_SET_MESSAGE, [emptied(column_of(number, "message")), number], hot=True)
    execute(_EMPTY_STEPS, [_NOTHING, number], hot=True)
    execute(_EMPTY_REPORT, [number], hot=True)


def trim_canvas(trimmed: Callable[[bytes], tuple[bytes, str | None]], job: Job) -> None:
    """Each step's message has the rest of its chain, so keeping them all would take its square.

    `trimmed` gives the message without its canvas, and the `Rules.place` that stands for that.
    """
    if not job.rules.secrets:
        message, place = trimmed(bytes(column_of(job.number, "message")))
        sql = "UPDATE celery_reliable_job SET message = %s, stored_rules = %s WHERE number = %s"
        execute(sql, [message, replace(job.rules, place=place).stored, job.number], hot=True)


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
