"""What a success stores: its value, the next steps that commit with it, and its follow-up."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db.transaction import atomic

from ..calls.canvas import as_data
from ..db.connections import alias
from ..db.retries import retry_while_down
from ..enqueue import calls
from ..enqueue.enqueuing import Batch
from ..follow_ups.results import dump_result, outline
from ..follow_ups.running import has_long_canvas, seed_of
from ..follow_ups.successors import Successors
from ..integrations.protocols import Request, Task
from ..ledger import endings
from ..ledger.attempts import Success
from ..ledger.claims import Claim
from ..ledger.gates.ordering import has_anothers_place
from ..models import FollowUp, Kind, Reason
from .kept_results import keep

logger = logging.getLogger("celery_reliable")


@dataclass
class Plan:
    value: Any
    record: Success
    #: The reliable steps that follow it, which commit with it.
    successors: Batch | None = None
    for_backend: bool = False


def returned(task: Task, claim: Claim, request: Request, value: Any) -> Plan:
    stores = calls.stores(task, request.ignore_result)
    kept, rules = keep(task, request, claim, value, wanted=stores), claim.rules
    followed, batch = bool(request.callbacks or request.chain), None
    if followed:
        batch = _as_jobs(task, claim, request, task.backend.prepare_value(value), None)
    unsent = followed and batch is None
    # A follow-up may be replayed with the call's arguments, so it is what erases them.
    erases = rules.secrets and (stores or rules.watched)
    owes = unsent or erases or request.chord or (followed and (stores or has_long_canvas(request)))
    owed = endings.follow_up(claim.token, next_owed=unsent) if owes else None
    return Plan(value, Success(claim, kept.stored, "", owed, kept.brief), batch, stores)


def replaced(task: Task, claim: Claim, request: Request, signature: Any) -> Plan:
    owed = None
    if (batch := _as_jobs(task, claim, request, None, signature)) is None:
        owed = sending_later(task, claim, signature)
    elif has_long_canvas(request):
        owed = endings.follow_up(claim.token)
    result = outline(signature, claim.job_id)
    return Plan(None, Success(claim, result, Reason.REPLACED, owed), batch)


def _as_jobs(
    task: Task, claim: Claim, request: Request, value: Any, replacement: Any
) -> Batch | None:
    """Nothing that goes wrong here is the body's failure. The follow-up tries again."""
    seed = seed_of(claim.job_id, claim.revision)
    following = Successors(task.app, request, seed, value, replacement)
    try:
        with atomic(alias()) if task.runs_atomically else nullcontext():
            return following.as_jobs()
    except Exception:
        logger.debug("Job %r leaves its next steps to its follow-up", claim.job_id)
        return None


def sending_later(task: Task, claim: Claim, replacement: Any) -> FollowUp:
    stored = None if replacement is None else dump_result(as_data(replacement), task.serializer)
    return endings.follow_up(claim.token, next_owed=True, replacement=stored)


def with_place(plan: Plan, request: Request, replacement: Any) -> Plan:
    """A job keeps its place at its ordering key while its follow-up has one to pass it to."""
    claim, owed = plan.record.claim, plan.record.follow_up
    if not (owed and claim.kinds & Kind.ORDERING and (owed.next_owed or request.chord)):
        return plan
    if replacement is not None or retry_while_down(partial(has_anothers_place, claim.number)):
        plan.record = plan.record._replace(keeps_place=True)
    return plan
