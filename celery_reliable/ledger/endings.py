"""A job ends by one path, `end`, whatever the ending."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from ..db.base import Statement
from ..db.connections import connection
from ..db.statements import all_of, dialect, equals, one_of, write
from ..db.transactions import transaction
from ..models import FollowUp, Hook, Job, Phase, Reason
from ..policy.text import Failure
from . import events, gates, states
from .rows import rules_or_safest
from .states import NOW, Event

_ENDED = {
    "finished_at": Statement("COALESCE(finished_at, {now})"),
    "wake_at": NOW,
    "expires_at": Statement("NULL"),
    "sends": Statement("0"),
}
_FOLLOW_UP = """
    INSERT INTO celery_reliable_followup (job, queue, priority, phase, wake_at, started_at, token,
        next_owed, replacement, outcome_owed, hook)
    SELECT number, queue, priority, %s, {later}, {now}, %s, %s, %s, %s, %s
    FROM celery_reliable_job WHERE number = %s AND number IN ({numbers})
"""


@dataclass
class Ending:
    event: Event
    number: int
    kinds: int
    #: Of the claim that ends it, if the row is not locked.
    token: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    #: Set in a success: how long it keeps its idempotency key.
    key_ttl: float | None = None
    #: What it still owes. With a token, the caller goes on to run that, under `lease`.
    follow_up: FollowUp | None = None
    lease: float = 0
    #: True SQL that the statement is to evaluate.
    condition: str | None = None


def end(endings: Sequence[Ending]) -> set[int]:
    """End jobs, let go of their keys and record their follow-ups. Returns those that it ended."""
    if len({each.number for each in endings}) < len(endings):
        raise ValueError("A job ends twice in one batch, so the answer could not say which did")
    alike = defaultdict(list)
    for each in endings:
        alike[each.event, each.kinds, each.key_ttl, bool(each.token), *each.columns].append(each)
    with transaction() if len(alike) > 1 else nullcontext():
        return {number for group in alike.values() for number in _end_alike(group)}


def _end_alike(group: Sequence[Ending]) -> list[int]:
    if len(group) == 1 or dialect().can_return(connection()):
        return _write(group)
    with transaction():
        return _write(locked) if (locked := _locked(group)) else []


def _write(group: Sequence[Ending]) -> list[int]:
    first, numbers = group[0], [each.number for each in group]
    columns = _ENDED | {
        name: states.each(name, {each.number: each.columns[name] for each in group})
        for name in first.columns
    }
    where = one_of("number", numbers)
    if first.condition:
        where = all_of(where, first.condition)
    if first.token:
        tokens = states.each("token", {each.number: each.token for each in group})
        text = dialect().as_text
        where = all_of(where, equals(text("token"), tokens._replace(sql=text(tokens.sql))))
    then = [each for gate in gates.among(first.kinds) for each in gate.on_end(first.key_ttl)]
    then += [_owe(each, each.follow_up) for each in group if each.follow_up]
    ending = states.statement(first.event, columns, where)
    return [row[0] for row in write(ending, "number", then, lambda _: [(n,) for n in numbers])]


def _locked(group: Sequence[Ending]) -> list[Ending]:
    """Where an update cannot say which rows it has changed, leave out those that it would not."""
    rows = Job.objects.select_for_update().filter(number__in=[each.number for each in group])
    tokens = {
        number: token
        for number, phase, token in rows.values_list("number", "phase", "token")
        if states.allows(group[0].event, phase)
    }
    return [e for e in group if e.number in tokens and e.token in (None, tokens[e.number])]


def _owe(ending: Ending, owed: FollowUp) -> Statement:
    delivery = (int(owed.phase), float(ending.lease), owed.token)
    duties = (owed.next_owed, owed.replacement, owed.outcome_owed, str(owed.hook))
    return Statement(_FOLLOW_UP, [*delivery, *duties, ending.number])


def follow_up(token: str | None = None, **duties: Any) -> FollowUp:
    """With `token`, it starts out claimed."""
    plain = {
        "next_owed": False,
        "outcome_owed": True,
        "hook": Hook.NONE,
        "failures": 0,
        "error": "",
    }
    return FollowUp(phase=Phase.RUNNING if token else Phase.WAITING, token=token, **plain | duties)


def give_up(job: Job, reason: Reason, failure: Failure, *, keep_claim: bool = False) -> Job:
    """End a locked job in failure. With `keep_claim` the caller goes on to run the follow-up."""
    hook = Hook.OWED if rules_or_safest(job).hook else Hook.NONE
    owed = follow_up(job.token if keep_claim else None, hook=hook)
    _end_locked(
        Event.GIVE_UP,
        job,
        owed,
        reason=reason,
        error=failure.error,
        stored_result=failure.exception,
    )
    events.gave_up(job, logged_by_celery=keep_claim)
    return job


def cancel(job: Job, reason: Reason) -> Job:
    """End a locked job. One that is running keeps its claim and keys until its body has ended."""
    if job.phase == Phase.RUNNING:
        return states.move(Event.STOP, job, reason=reason, finished_at=job.now, expires_at=None)
    rules = rules_or_safest(job)
    owes = (rules.watched or reason == Reason.EXPIRED) and not rules.plain
    return _end_locked(Event.CANCEL, job, follow_up() if owes else None, reason=reason)


def expire(job: Job) -> Job:
    """End a pending job whose time is up. If it has tried and failed, someone must hear of that."""
    if job.attempts or rules_or_safest(job).is_retry:
        return give_up(job, Reason.EXPIRED, Failure(job.error or "it expired before its retry"))
    return cancel(job, Reason.EXPIRED)


def _end_locked(event: Event, job: Job, owed: FollowUp | None, **columns: Any) -> Job:
    lease = job.lease if owed and owed.token else 0
    columns["token"] = None
    if not end([Ending(event, job.number, job.kinds, None, columns, None, owed, lease)]):
        raise states.WrongPhase(f"{job} cannot {event.name} in phase {job.phase}")
    if owed:
        job.remember(owed)
    times = {"finished_at": job.finished_at or job.now, "wake_at": job.now, "expires_at": None}
    return states.note(event, job, **columns, **times)
