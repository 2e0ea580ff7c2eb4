"""Starting attempts. Each later write carries the claim's token, so a stale one does nothing."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from django.db import IntegrityError

from ..db.base import Statement
from ..db.statements import Rows, all_of, by_row, equals, execute, one_of, write
from ..db.transactions import transaction
from ..models import Job, Kind, Phase, Reason
from ..policy.deaths import APART_AFTER
from ..policy.rules import NewerRules, Rules, load_rules
from ..policy.text import Failure
from . import admission, dispatch, endings, gates, states
from .rows import lock, without_payload
from .states import NOW, Event, later


class ClaimRequest(NamedTuple):
    """A worker's request to claim the job of a message."""

    job_id: str
    revision: int
    token: str
    worker: str
    lease: float
    #: `Job.kinds`, as the message has it. If that is wrong, the claim only takes longer.
    kinds: int = 0
    #: No slot is free for it yet. Only a job that has never been claimed is claimed ahead.
    ahead: bool = False


class Claim(NamedTuple):
    job_id: str
    revision: int
    token: str
    lease: float
    number: int
    attempts: int
    crashes: int
    deaths: int
    kinds: int
    rules: Rules
    #: A gate had to be asked, and so must hear of a success.
    asked: bool

    @property
    def holds_key(self) -> bool:
        return bool(self.kinds & Kind.IDEMPOTENCY)


_RETURNED = ("number", "token", "attempts", "crashes", "deaths", "kinds", "stored_rules")
_COLUMNS = ", ".join(_RETURNED)
_STARTED = {"attempts": Statement("attempts + 1"), "sends": Statement("0"), "started_at": NOW}
_DUE = "due_at <= {now} AND (expires_at IS NULL OR expires_at > {now})"
#: Seconds after which a job that has to run apart tries again. It grows with its wait.
_SOONEST_APART, _LATEST_APART = 0.25, 30


def claim(
    requests: Sequence[ClaimRequest], may_run_apart: Callable[[], bool] = lambda: True
) -> list[Claim | Job | None]:
    """For each request its claim, or its job if the message has moved that some other way.

    `may_run_apart` takes the worker's one place for such a job, or says that it is taken.
    """
    quick: dict[str, Claim | Job | None] = {}
    with suppress(IntegrityError):  # two jobs were each at the front of one ordering key
        quick = claim_if_open(requests)
    return [quick[r.token] if r.token in quick else _ask(r, may_run_apart) for r in requests]


def claim_if_open(requests: Sequence[ClaimRequest]) -> dict[str, Claim | Job | None]:
    """As `claim`, by token, for just those jobs about which nobody has to be asked."""
    rows = {row[1]: row for group in _alike(requests) for row in _start(group)}
    return {r.token: _read(r, rows[r.token], asked=False) for r in requests if r.token in rows}


def _alike(requests: Sequence[ClaimRequest]) -> list[list[ClaimRequest]]:
    """Groups that one statement can start, each with a job only once."""
    groups: dict[tuple[Any, ...], dict[str, ClaimRequest]] = defaultdict(dict)
    for each in requests:
        groups[each.kinds, each.lease, each.worker, each.ahead].setdefault(each.job_id, each)
    return [list(group.values()) for group in groups.values()]


def _start(requests: Sequence[ClaimRequest], admitted: Job | None = None) -> Rows:
    first, tokens = requests[0], {each.job_id: each.token for each in requests}
    kinds = admitted.kinds if admitted else int(first.kinds)
    columns = _STARTED | {
        "wake_at": later(first.lease),
        "worker": first.worker,
        "ahead": first.ahead,
        "token": by_row("token", "id", tokens),
    }
    ids = one_of("id", tokens)
    revisions = by_row("revision", "id", {each.job_id: each.revision for each in requests})
    where: list[Statement | str] = [ids, equals("revision", revisions), _DUE, f"kinds = {kinds}"]
    if not admitted:
        where.append("started_at IS NULL" if first.ahead else f"deaths < {APART_AFTER}")
        where.append(f"NOT ({gates.maybe_closed(kinds)})")

    def read_back(_: object) -> Rows:
        rows = execute(f"SELECT {_COLUMNS} FROM celery_reliable_job WHERE {ids.sql}", ids.params)
        return [row for row in rows.fetchall() if row[1] in tokens.values()]

    then = [statement for gate in gates.among(kinds) for statement in gate.on_start(first.lease)]
    return write(states.statement(Event.CLAIM, columns, all_of(*where)), _COLUMNS, then, read_back)


def _ask(
    request: ClaimRequest, may_run_apart: Callable[[], bool], *, again: bool = True
) -> Claim | Job | None:
    job = without_payload().filter(id=request.job_id).first()
    if job and job.token == request.token and job.phase == Phase.RUNNING:
        return _claim_again(request, job)
    if not (job and _is_offered(job, request)):
        return None
    try:
        with transaction():
            job = lock(job.number)
            if job is None or not _is_offered(job, request):
                return None
            if job.expires_at and job.expires_at <= job.now:
                return endings.expire(job)
            if job.deaths >= APART_AFTER and not may_run_apart():
                return _wait_for_place_apart(job)
            if not dispatch.readable_rules(job) or not admission.admit([job]):
                return job
            rows = _start([request], job)
    except IntegrityError:
        return _ask(request, may_run_apart, again=False) if again else None
    return _read(request, rows[0], asked=True) if rows else None


def _claim_again(request: ClaimRequest, job: Job) -> Claim | Job | None:
    """It is ours, but the answer was lost. The worker counts on a whole lease from this try."""
    ours = "number = %s AND token = %s AND phase = %s"
    sql = f"UPDATE celery_reliable_job SET started_at = {{now}}, wake_at = {{later}} WHERE {ours}"
    if execute(sql, [float(request.lease), job.number, job.token, int(job.phase)]).rowcount:
        return _read(request, [getattr(job, name) for name in _RETURNED], asked=True)
    return None


def _wait_for_place_apart(job: Job) -> Job:
    wait = min(max((job.now - job.due_at).total_seconds() / 10, _SOONEST_APART), _LATEST_APART)
    gates.stand_aside(job)
    return states.move(Event.WAKE, job, wake_at=job.now + timedelta(seconds=wait), sends=0)


def _is_offered(job: Job, request: ClaimRequest) -> bool:
    is_meant = (job.id, job.revision) == (request.job_id, request.revision)
    return is_meant and states.allows(Event.CLAIM, job.phase) and job.due_at <= job.now


def _read(request: ClaimRequest, row: Sequence[Any], *, asked: bool) -> Claim | Job | None:
    number, token, attempts, crashes, deaths, kinds, stored = row
    try:
        rules = load_rules(stored)
    except ValueError as error:
        return _put_down(number, token, error)
    counts = (number, attempts, crashes, deaths, kinds)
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
