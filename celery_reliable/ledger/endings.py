"""A job ends by one path, `end`, whatever the ending."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
    INSERT INTO celery_reliable_followup (job, queue, priority, started_at, wake_at,
        phase, next_owed, replacement, outcome_owed, hook, token)
    SELECT number, queue, priority, {now}, {later}, %s, %s, %s, %s, %s,
"""
#: With every field, as Django is slow to make and to pickle a column's default.
_PLAIN_FOLLOW_UP = {
    **dict.fromkeys(("queue", "error"), ""),
    **dict.fromkeys(("priority", "sends", "failures"), 0),
    **dict.fromkeys(("next_owed", "hook_was_tried", "refused"), False),
    **dict.fromkeys(("wake_at", "started_at", "replacement", "job_id")),
    "outcome_owed": True,
    "hook": Hook.NONE.value,
}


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
    then += _owe(group)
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


def _owe(group: Sequence[Ending]) -> Iterator[Statement]:
    alike: dict[tuple[Any, ...], dict[int, str | None]] = defaultdict(dict)
    for each in group:
        if owed := each.follow_up:
            duties = (owed.next_owed, owed.replacement, owed.outcome_owed, str(owed.hook))
            alike[float(each.lease), int(owed.phase), *duties][each.number] = owed.token
    for values, by_job in alike.items():
        token = states.each("token", by_job)
        where = all_of(one_of("number", by_job), "number IN ({numbers})")
        sql = f"{_FOLLOW_UP} {token.sql} FROM celery_reliable_job WHERE {where.sql}"
        yield Statement(sql, [*values, *token.params, *where.params])


def follow_up(token: str | None = None, **duties: Any) -> FollowUp:
    """With `token`, it starts out claimed."""
    phase = Phase.RUNNING if token else Phase.WAITING
    values = _PLAIN_FOLLOW_UP | duties | {"phase": phase.value, "token": token}
    return FollowUp(*(values[field.attname] for field in FollowUp._meta.concrete_fields))


def give_up(job: Job, reason: Reason, failure: Failure, *, keep_claim: bool = False) -> Job:
    """End a locked job in failure. With `keep_claim` the caller goes on to run the follow-up."""
    hook = Hook.OWED if rules_or_safest(job).hook else Hook.NONE
    owed = follow_up(job.token if keep_claim else None, hook=hook)
    columns = {"reason": reason, "error": failure.error, "stored_result": failure.exception}
    _end_locked(Event.GIVE_UP, [(job, owed)], **columns)
    events.gave_up(job, logged_by_celery=keep_claim)
    return job


def cancel(job: Job, reason: Reason) -> Job:
    cancel_all([job], reason)
    return job


def cancel_all(jobs: Sequence[Job], reason: Reason) -> None:
    """End locked jobs. One that is running keeps its claim and keys until its body has ended."""
    ending = []
    for job in jobs:
        if job.phase == Phase.RUNNING:
            states.move(Event.STOP, job, reason=reason, finished_at=job.now, expires_at=None)
        else:
            rules = rules_or_safest(job)
            owes = (rules.watched or reason == Reason.EXPIRED) and not rules.plain
            ending.append((job, follow_up() if owes else None))
    _end_locked(Event.CANCEL, ending, reason=reason)


def expire(job: Job) -> Job:
    """End a pending job whose time is up. If it has tried and failed, someone must hear of that."""
    if job.attempts or rules_or_safest(job).is_retry:
        return give_up(job, Reason.EXPIRED, Failure(job.error or "it expired before its retry"))
    return cancel(job, Reason.EXPIRED)


def _end_locked(event: Event, jobs: Sequence[tuple[Job, FollowUp | None]], **columns: Any) -> None:
    columns["token"] = None
    endings = []
    for job, owed in jobs:
        lease = job.lease if owed and owed.token else 0
        endings.append(Ending(event, job.number, job.kinds, None, columns, None, owed, lease))
    ended = end(endings)
    for job, owed in jobs:
        if job.number not in ended:
            raise states.WrongPhase(f"{job} cannot {event.name} in phase {job.phase}")
        job.remember(owed)
        times = {"finished_at": job.finished_at or job.now, "wake_at": job.now, "expires_at": None}
        states.note(event, job, **columns, **times)
