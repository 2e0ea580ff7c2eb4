"""What a message says of where it comes from: its tenant, and the keyed job whose body made it.

Both pass from step to step of a canvas, also through plain tasks and ``send_task``.
"""

from typing import Any

from celery import signals

from ..broker.message import CALLER, SCOPE
from ..integrations.state import get_current_task
from . import next_steps, scopes
from .next_steps import running_attempt


def stamp_messages() -> None:
    """For a process that runs tasks or has tenants. Others need not pay for a receiver."""
    signals.before_task_publish.connect(_stamp)


def _stamp(sender: str, headers: dict[str, Any], **_: Any) -> None:
    if "id" not in headers:  # protocol 1
        return
    before = next_steps.predecessor(sender, headers["id"], headers.get("parent_id"))
    if before is None and (task := get_current_task()) and task.request.id == headers["id"]:
        before = task.request  # a retry
    attempt = running_attempt.get()
    if before is not None:
        if caller := before.get(CALLER):
            headers[CALLER] = caller
    elif attempt and attempt.claim.holds_key:
        headers[CALLER] = attempt.claim.job_id
    if SCOPE not in headers and (scope := scopes.of_call(before)) is not None:
        headers[SCOPE] = scope
