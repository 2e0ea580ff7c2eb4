"""``self.replace()``."""

from functools import partial
from typing import Any

from celery.canvas import Signature

from ..calls.canvas import keep_place, with_ids
from ..calls.chords import ACCUMULATE
from ..db.retries import retry_while_down
from ..enqueue import calls
from ..integrations.chords import append_to_groups
from ..integrations.protocols import Task
from ..ledger.claims import Claim
from ..ledger.rows import column_of
from ..models import Kind
from .retrying import key_under


def prepare_replacement(task: Task, claim: Claim, seed: str, signature: Any) -> Any:
    """Before Celery adds the job's links and the rest of its chain."""
    app, request = task.app, task.request
    # A plain replacement takes the links over, and may be sent twice.
    request.callbacks = [
        with_ids(app, link, f"{seed} link {index}")
        for index, link in enumerate(request.callbacks or ())
    ] or None
    if (key := key_under(claim, Kind.ORDERING)) and key.position is not None:
        keep_place(signature, key.gate, key.position)
    if signature.get("subtask_type") not in ("group", "chain"):
        return signature
    options = {"queue": retry_while_down(partial(column_of, claim.number, "queue"))}
    options["ignore_result"] = calls.ignores(task, request.ignore_result)
    return append_to_groups(signature, Signature(ACCUMULATE, options=options, app=app))
