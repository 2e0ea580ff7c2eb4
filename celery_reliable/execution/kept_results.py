"""Whether a job's row keeps its return value, and for how long."""

import logging
from typing import Any, NamedTuple

from celery.backends.rpc import RPCBackend
from kombu.exceptions import EncodeError

from ..calls import redaction, secrets
from ..calls.errors import final
from ..enqueue import calls
from ..exceptions import MessageTooLarge
from ..follow_ups.results import dump_result
from ..follow_ups.successors import takes_value
from ..integrations.protocols import Request, Task
from ..ledger import gates
from ..ledger.claims import Claim

logger = logging.getLogger("celery_reliable")

#: The tasks of which this process has said that a value was not kept.
_warned_of: set[str] = set()


class Kept(NamedTuple):
    stored: bytes | None = None
    #: The value goes once its follow-up is done and no duplicate waits for it.
    brief: bool = False


def keep(task: Task, request: Request, claim: Claim, value: Any, *, wanted: bool) -> Kept:
    """It is `wanted` if the result backend is to have it."""
    followed = bool(request.callbacks or request.chain or request.chord)
    is_ignored = calls.ignores(task, request.ignore_result)
    is_needed = wanted or followed or gates.has_duplicates(claim.kinds)
    if not is_needed and (value is None or is_ignored):
        return Kept()
    backend = task.backend
    try:
        prepared = backend.prepare_value(value)
        stored = dump_result(prepared, backend.serializer if wanted else task.serializer)
    except (EncodeError, MessageTooLarge) as error:
        needed = followed and (wanted or takes_value(request))
        if needed or (wanted and isinstance(error, EncodeError)):
            final(error)
            raise
        if not is_ignored:
            _warn(task, error)
        return Kept()
    if is_ignored:
        return Kept(stored, brief=value is not None)
    if not (claim.rules.secrets and secrets.is_in(redaction.hidden(), prepared)):
        return Kept(stored)
    # A backend forgets sooner than a key may, so rely on it only for a declared secret.
    in_backend = wanted and not isinstance(backend, RPCBackend)
    may_go = (in_backend and task.reliable.secret_args) or not claim.holds_key
    return Kept(stored, brief=bool(may_go))


def dump_if_possible(task: Task, meta: Any) -> bytes | None:
    """For ``update_state``."""
    try:
        is_error = isinstance(meta, Exception)
        return dump_result(
            task.backend.prepare_exception(meta) if is_error else meta, task.serializer
        )
    except (EncodeError, MessageTooLarge) as error:
        _warn(task, error)
        return None


def _warn(task: Task, error: Exception) -> None:
    if task.name not in _warned_of:
        _warned_of.add(task.name)
        logger.warning("A value of %s is not kept in the ledger: %s", task.name, error)
