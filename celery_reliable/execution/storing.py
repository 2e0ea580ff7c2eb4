"""The end of an attempt, in one transaction with the jobs that it leads to."""

from collections.abc import Sequence

from ..broker.after_commit import dispatch_next
from ..db.transactions import transaction
from ..enqueue.calls import Call
from ..enqueue.enqueuing import Batch
from ..integrations.protocols import App
from ..ledger import attempts
from ..ledger.attempts import AttemptResult, Success
from ..ledger.claims import Claim
from ..models import Job, State
from .slot import has_succeeded


def store_success(
    app: App, success: Success, further: Sequence[Call], successors: Batch | None
) -> bool:
    """False if the claim is lost."""
    if not (successors or further):
        return bool(attempts.succeed([success]))
    with transaction(savepoint=True):
        if not attempts.succeed([success]):
            return False
        Batch(list(further)).store(app)
        if successors:
            successors.store(app)
    return True


def store_success_once(
    app: App, success: Success, further: Sequence[Call], successors: Batch | None
) -> bool:
    """The same, for a call that may be made again."""
    return store_success(app, success, further, successors) or has_succeeded(success.claim)


def store_result(
    app: App, claim: Claim, result: AttemptResult, further: Sequence[Call], *, keep_claim: bool
) -> Job | None:
    with transaction():
        job = attempts.record(claim.job_id, claim.token, result, keep_claim=keep_claim)
        if job and job.state != State.CANCELLED:
            Batch(list(further)).store(app)
        return job


def store_result_and_dispatch(
    app: App, claim: Claim, result: AttemptResult, further: Sequence[Call]
) -> None:
    """One step, so that the job need not go to a pool process and back."""
    dispatch_next(app, store_result(app, claim, result, further, keep_claim=False))
