"""Starting attempts. Each later write carries the claim's token, so a stale one does nothing."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from django.db import IntegrityError

from ..db.base import Statement
from ..db.statements import Rows, by_row, execute, marks, row_values, write
from ..db.transactions import transaction
from ..models import Job, Kind, Phase, Reason
from ..policy.rules import NewerRules, Rules, load_rules
from ..policy.text import Failure
from . import admission, dispatch, endings, gates, states
from .rows import lock, without_payload
from .states import NOW, Event


class ClaimRequest(NamedTuple):
    """A worker's request to claim the job of a message."""

    job_id: str
    revision: int
    token: str
    worker: str
    lease: float
    #: `Job.kinds`, as the message has it. If that is wrong, the claim only takes longer.
    kinds: int = 0


class Claim(NamedTuple):
    job_id: str
    revision: int
    token: str
    lease: float
    number: int
    attempts: int
    crashes: int
    kinds: int
    rules: Rules
    #: A gate had to be asked, and so must hear of a success.
    asked: bool

    @property
    def holds_key(self) -> bool:
        return bool(self.kinds & Kind.IDEMPOTENCY)


_RETURNED = ("number", "token", "attempts", "crashes", "kinds", "stored_rules")
_COLUMNS = ", ".join(_RETURNED)
_STARTED = {
    "attempts": Statement("attempts + 1"),
    "sends": Statement("0"),
    "started_at": NOW,
    "wake_at": Statement("{later}"),
    "worker": Statement("%s"),
}
_DUE = "due_at <= {now} AND (expires_at IS NULL OR expires_at > {now})"


def claim(requests: Sequence[ClaimRequest]) -> list[Claim | Job | None]:
    """For each request its claim, or its job if the message has moved that some other way."""
    started: dict[str, Sequence[Any]] = {}
    for group in [requests] if len(requests) == 1 else _alike(requests):
        try:
            started |= {row[1]: row for row in _start(group)}
        except IntegrityError:  # two jobs were each at the front of one ordering key
            continue
    return [
        _read(request, row, asked=False) if (row := started.get(request.token)) else _ask(request)
        for request in requests
    ]


def _alike(requests: Sequence[ClaimRequest]) -> list[list[ClaimRequest]]:
    """Groups that one statement can start, each with a job only once."""
    groups: dict[tuple[Any, ...], dict[str, ClaimRequest]] = defaultdict(dict)
    for request in requests:
        groups[request.kinds, request.lease, request.worker].setdefault(request.job_id, request)
    return [list(group.values()) for group in groups.values()]


def _start(requests: Sequence[ClaimRequest], admitted: Job | None = None) -> Rows:
    first = requests[0]
    kinds = admitted.kinds if admitted else int(first.kinds)
    sql, then = _starting(len(requests), kinds, bool(admitted))
    ids, revisions, tokens, *_ = zip(*requests, strict=True)
    params = [float(first.lease), first.worker, *row_values(ids, tokens)]
    params += [*ids, *row_values(ids, revisions)]

    def read_back(_: object) -> Rows:
        rows = f"SELECT {_COLUMNS} FROM celery_reliable_job WHERE id IN ({marks(ids)})"
        return [row for row in execute(rows, ids).fetchall() if row[1] in tokens]

    return write(Statement(sql, params), _COLUMNS, then, read_back)


@lru_cache(maxsize=256)
def _starting(jobs: int, kinds: int, admitted: bool) -> tuple[str, list[Statement]]:
    """Its parameters are the lease, the worker, the tokens, the ids and the revisions."""
    columns = _STARTED | {"token": Statement(by_row("token", "id", jobs))}
    where = f"id IN ({marks(range(jobs))}) AND revision = {by_row('revision', 'id', jobs)}"
    where += f" AND {_DUE} AND kinds = {kinds}"
    if kinds and not admitted:
        where += f" AND NOT ({gates.maybe_closed(kinds)})"
    then = [statement for gate in gates.among(kinds) for statement in gate.on_start()]
    return states.statement(Event.CLAIM, columns, Statement(where)).sql, then


def _ask(request: ClaimRequest, *, again: bool = True) -> Claim | Job | None:
    job = without_payload().filter(id=request.job_id).first()
    if job and job.token == request.token and job.phase == Phase.RUNNING:
        # It is ours, but the answer was lost.
        return _read(request, [getattr(job, name) for name in _RETURNED], asked=True)
    if not (job and _is_offered(job, request)):
        return None
    try:
        with transaction():
            job = lock(job.number)
            if job is None or not _is_offered(job, request):
                return None
            if job.expires_at and job.expires_at <= job.now:
                return endings.expire(job)
            if not dispatch.readable_rules(job) or not admission.admit([job]):
                return job
            rows = _start([request], job)
    except IntegrityError:
        return _ask(request, again=False) if again else None
    return _read(request, rows[0], asked=True) if rows else None


def _is_offered(job: Job, request: ClaimRequest) -> bool:
    is_meant = (job.id, job.revision) == (request.job_id, request.revision)
    return is_meant and states.allows(Event.CLAIM, job.phase) and job.due_at <= job.now


def _read(request: ClaimRequest, row: Sequence[Any], *, asked: bool) -> Claim | Job | None:
    number, token, attempts, crashes, kinds, stored = row
    try:
        rules = load_rules(stored)
    except ValueError as error:
        return _put_down(number, token, error)
    counts = (number, attempts, crashes, kinds)
    return Claim(request.job_id, request.revision, token, request.lease, *counts, rules, asked)


def _put_down(number: int, token: str, error: ValueError) -> Job | None:
    """A claim on a job whose rules turn out to be unreadable."""
    with transaction():
        job = lock(number)
        if job is None or job.token != token or job.phase != Phase.RUNNING:
            return None
        if not isinstance(error, NewerRules):
            return endings.give_up(job, Reason.CORRUPT, Failure(str(error)))
        states.move(Event.UNCLAIM, job, attempts=job.attempts - 1, token=None)
        dispatch.readable_rules(job)
        return job
