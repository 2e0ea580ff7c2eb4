"""Whether a job's row keeps its return value, and for how long."""

from typing import Any, NamedTuple

from celery.backends.rpc import RPCBackend
from kombu.exceptions import EncodeError

from ..calls import redaction, secrets
from ..db.connections import retry_while_down
from ..enqueue import calls
from ..exceptions import MessageTooLarge
from ..follow_ups.continuations import takes_value
from ..follow_ups.results import dump_result
from ..integrations.protocols import Request, Task
from ..ledger.claims import Claim
from ..models import Job, Reason
from .verdicts import mark_final


class Kept(NamedTuple):
    stored: bytes | None = None
    #: A follow-up comes after the success.
    owed: bool = False
    #: The value goes once its follow-up is done and no duplicate waits for it.
    brief: bool = False


def keep(task: Task, request: Request, claim: Claim, value: Any) -> Kept:
    backend, wanted = task.backend, calls.stores(task, request.ignore_result)
    followed = bool(request.callbacks or request.chain or request.chord)
    # A follow-up may be replayed with the call's arguments, so it is what erases them.
    owed = followed or (claim.rules.secrets and (wanted or claim.rules.watched))
    if not (wanted or followed or claim.key):
        return Kept(owed=owed)
    try:
        prepared = backend.prepare_value(value)
        stored = dump_result(prepared, backend.serializer if wanted else task.serializer)
    except (EncodeError, MessageTooLarge) as error:
        needed = followed and (wanted or takes_value(request))
        if needed or (wanted and isinstance(error, EncodeError)):
            mark_final(error, Reason.NOT_RETRYABLE)
            raise
        return Kept(owed=followed)
    if claim.key and calls.ignores(task, request.ignore_result):
        return Kept(stored, owed, brief=value is not None)
    if not (claim.rules.secrets and secrets.is_in(redaction.hidden(), prepared)):
        return Kept(stored, owed)
    # A backend forgets sooner than a key may, so rely on it only for a declared secret.
    in_backend = wanted and not isinstance(backend, RPCBackend)
    may_go = (in_backend and task.reliable.secret_args) or not _leaves_a_key(claim)
    return Kept(stored, owed, brief=bool(may_go))


def _leaves_a_key(claim: Claim) -> bool:
    """Whether a later call may be a duplicate of this job, or of one that it has replaced."""
    replaced = Job.objects.filter(duplicate_of=claim.job_id, reason=Reason.REPLACED)
    return bool(claim.key) or retry_while_down(replaced.filter(held_key__isnull=False).exists)
