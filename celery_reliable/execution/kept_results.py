"""Whether a job's row keeps its return value, and for how long."""

from typing import Any, NamedTuple

from celery.backends.rpc import RPCBackend
from kombu.exceptions import EncodeError

from ..calls import redaction, secrets
from ..enqueue import calls
from ..exceptions import MessageTooLarge
from ..follow_ups.results import dump_result
from ..follow_ups.successors import takes_value
from ..integrations.protocols import Request, Task
from ..ledger import gates
from ..ledger.claims import Claim
from ..models import Reason
from .verdicts import mark_final


class Kept(NamedTuple):
    stored: bytes | None = None
    #: The value goes once its follow-up is done and no duplicate waits for it.
    brief: bool = False


def keep(task: Task, request: Request, claim: Claim, value: Any, *, wanted: bool) -> Kept:
    """It is `wanted` if the result backend is to have it."""
    followed = bool(request.callbacks or request.chain or request.chord)
    is_awaited = gates.has_duplicates(claim.kinds)
    if not (wanted or followed or is_awaited):
        return Kept()
    backend = task.backend
    try:
        prepared = backend.prepare_value(value)
        stored = dump_result(prepared, backend.serializer if wanted else task.serializer)
    except (EncodeError, MessageTooLarge) as error:
        needed = followed and (wanted or takes_value(request))
        if needed or (wanted and isinstance(error, EncodeError)):
            mark_final(error, Reason.NOT_RETRYABLE)
            raise
        return Kept()
    if is_awaited and calls.ignores(task, request.ignore_result):
        return Kept(stored, brief=value is not None)
    if not (claim.rules.secrets and secrets.is_in(redaction.hidden(), prepared)):
        return Kept(stored)
    # A backend forgets sooner than a key may, so rely on it only for a declared secret.
    in_backend = wanted and not isinstance(backend, RPCBackend)
    may_go = (in_backend and task.reliable.secret_args) or not claim.holds_key
    return Kept(stored, brief=bool(may_go))
