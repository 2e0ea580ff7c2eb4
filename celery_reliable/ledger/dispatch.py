"""Which jobs and follow-ups go to the broker now, and what happens when they cannot."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet
from django.db.models.functions import Length

from ..conf import settings
from ..db.base import Statement
from ..db.clock import Now, from_selected
from ..db.connections import connection
from ..db.loading import load
from ..db.statements import (
    all_of,
    dialect,
    ending_in,
    execute,
    marks,
    may_be_lost,
    one_of,
    unindexed,
    write,
)
from ..db.transactions import transaction
from ..models import FollowUp, Job, Kind, Phase, Reason
from ..policy.backoff import growing
from ..policy.rules import NewerRules, Rules
from ..policy.text import MAX_ERROR, Failure, storable
from . import admission, endings, erasure, gates, states
from .new_job import NewJob
from .rows import PAYLOAD, among, lock, lock_all, rules_or_safest, without_payload
from .states import NOW, PENDING, Event, later

BATCH = 500
BATCH_BYTES = 32 * 2**20
LONGEST_WAIT = 600
#: With waits that double from a second to ten minutes, this is three days.
MOST_SENDS = 443

_HOLDS_LONG = Kind.PAUSE | Kind.LIMITS
_ONE_MORE = Statement("sends + 1")
#: Of jobs that are woken one after another. Each further kind would slow the statement for all.
_HANDED_ON = Kind.ORDERING | Kind.CONCURRENCY | Kind.RATE | Kind.LIMITS
_IS_SMALL = f"LENGTH(message) <= {BATCH_BYTES // BATCH}"
_MESSAGE = {"size": "LENGTH(message)", "small_message": f"CASE WHEN {_IS_SMALL} THEN message END"}
_IS_SIMPLY_DUE = f"""
    phase + 0 = {Phase.WAITING.value} AND {unindexed("wake_at <= {now}")} AND kinds > 0
    AND (kinds | {_HANDED_ON}) = {_HANDED_ON} AND {_IS_SMALL}"""
#: In the order of the model's fields.
_SENT = "queue priority sends number id task message revision stored_rules kinds".split()


@dataclass
class Outgoing:
    """A job whose message, or whose follow-up's, is to be published."""

    id: str
    task: str
    queue: str
    priority: int
    message: bytes
    revision: int = 0
    kinds: int = 0
    number: int = 0
    retried: bool = False
    #: None for a first message, which was stamped as its job was enqueued.
    sent_at: datetime | None = None
    plain: bool = False
    secrets: bool = False
    follow_up: bool = False
    #: The broker did not take this follow-up last time.
    refused: bool = False
    #: With this one, how many messages have been published since a worker last took the job.
    sends: int = 1
    #: This is its first attempt, and not its last.
    may_be_claimed_ahead: bool = False
    #: How many workers have had this message with no slot free for it.
    offers: int = 0
    reused: bool = False

    @classmethod
    def first(cls, job: NewJob) -> "Outgoing":
        address = (job.id, job.task, job.queue, job.priority)
        about = (job.revision, job.kinds, job.number, job.retried)
        ahead = job.rules.backoff.attempts > 1
        return cls(*address, job.message, *about, reused=job.reused, may_be_claimed_ahead=ahead)

    @classmethod
    def of(cls, job: Job, **more: Any) -> "Outgoing":
        rules, address = rules_or_safest(job), (job.id, job.task, job.queue, job.priority)
        about: dict[str, Any] = {
            "retried": rules.retried,
            "reused": rules.reused,
            "sent_at": job.now,
            "secrets": rules.secrets,
            "sends": job.sends + 1,
            "may_be_claimed_ahead": job.started_at is None and rules.backoff.attempts > 1,
        } | more
        return cls(*address, b"", job.revision, job.kinds, job.number, **about)


def take_due(phase: Phase, full_queues: Collection[str] = ()) -> tuple[int, list[Outgoing]]:
    """A batch of the jobs whose `wake_at` has come: how many, and those that are to be sent."""
    due = all_of(f"phase = {phase.value} AND wake_at <= {{now}}")
    if full_queues:
        due = all_of(due, Statement(f"queue NOT IN ({marks(full_queues)})", list(full_queues)))
    due = ending_in(due, f"ORDER BY wake_at LIMIT {BATCH}")
    if not dialect().locks_skipped_entries:  # whose owners may hold a limit that we then wait for
        return _take(due)
    rows = execute(f"SELECT number FROM celery_reliable_job WHERE {due.sql}", due.params).fetchall()
    return _take(among([number for (number,) in rows])) if rows else (0, [])


def take(jobs: Collection[str] | Collection[int]) -> list[Outgoing]:
    """Those of these jobs, by id or by number, that are to be sent now. At most a batch."""
    with transaction(at_gates=True):
        return _take(ending_in(among(jobs), f"LIMIT {BATCH}"))[1]


def take_woken(numbers: Sequence[int]) -> list[Outgoing]:
    """`take` for jobs that a gate has let go, in their order. Most need only one statement."""
    numbers = numbers[:BATCH]
    sent = {job.number: job for job in _send_if_open(numbers)}
    if rest := [number for number in numbers if number not in sent]:
        sent |= {job.number: job for job in take(rest)}
    return [sent[number] for number in numbers if number in sent]


def _send_if_open(numbers: Sequence[int]) -> Iterator[Outgoing]:
    """Those about which nobody has to be asked. A claim finds out if rules are unreadable."""
    if not dialect().can_return(connection()):
        return
    where = all_of(
        one_of("number", numbers),
        _IS_SIMPLY_DUE,
        f"NOT ({gates.maybe_closed(_HANDED_ON)})",
        may_be_lost(),
    )
    sending = states.statement(Event.SEND, {"wake_at": NOW, "sends": _ONE_MORE}, where)
    columns = ", ".join([*_SENT, *map(dialect().selected_time, ("started_at", "wake_at"))])
    for *values, started, now in write(sending, columns, [], list):
        job = Job.from_db(None, _SENT, values)
        job.started_at = started and from_selected(started)
        job.now = from_selected(now)
        outgoing = Outgoing.of(job, sends=job.sends)
        outgoing.message = bytes(job.message)
        yield outgoing


def _take(where: Statement) -> tuple[int, list[Outgoing]]:
    """The mark as sent commits before the message is published: see `lost`."""
    with transaction():
        locked = load(Job, ending_in(where, dialect().skip_locked), PAYLOAD, **_MESSAGE)
        due = _within_budget([job for job in locked if _is_due(job)])
        admitted = admission.admit([job for job in due if readable_rules(job)])
        outgoing = [Outgoing.of(job, plain=job.rules.plain) for job in admitted]
        reliable = [job.number for job in outgoing if not job.plain]
        states.move_all(Event.SEND, reliable, wake_at=due and due[0].now, sends=_ONE_MORE)
        # A plain task is never claimed, so it is simply offered again after a lease.
        plain = [job.number for job in outgoing if job.plain]
        states.move_all(Event.WAKE, plain, wake_at=later(settings().lease), sends=_ONE_MORE)
        _add_messages(outgoing, admitted)
    return len(due), outgoing


def _is_due(job: Job) -> bool:
    waits = job.phase in (Phase.WAITING, Phase.POSTPONED, Phase.HELD)
    return bool(waits and job.wake_at and job.wake_at <= job.now)


def _within_budget(due: list[Any]) -> list[Any]:
    size = 0
    for index, row in enumerate(due):
        size += row.size or 0
        if index and size > BATCH_BYTES:
            return due[:index]
    return due


def _add_messages(outgoing: list[Outgoing], jobs: list[Job]) -> None:
    messages: dict[int, Any] = {job.number: vars(job).get("small_message") for job in jobs}
    if unread := [number for number, message in messages.items() if message is None]:
        messages.update(Job.objects.filter(number__in=unread).values_list("number", "message"))
    for job in outgoing:
        job.message = bytes(messages[job.number])


def readable_rules(job: Job) -> Rules | None:
    """Of a locked, pending job. Without them it waits for a later release, or gives up."""
    try:
        return job.rules
    except NewerRules as error:
        _postpone(job, str(error), job.sends + 1)
    except ValueError as error:
        endings.give_up(job, Reason.CORRUPT, Failure(storable(str(error), MAX_ERROR)))
    return None


def take_follow_ups(
    numbers: Collection[int] | None = None, full_queues: Collection[str] = ()
) -> tuple[int, list[Outgoing]]:
    with transaction():
        rows = FollowUp.objects.select_for_update(skip_locked=True).annotate(now=Now())
        if numbers is None:
            rows = rows.filter(phase=Phase.WAITING, wake_at__lte=Now()).order_by("wake_at")
            rows = rows.exclude(queue__in=full_queues)
        else:
            rows = rows.filter(job__in=numbers)
        found = rows.values_list("job", "refused", "phase", "wake_at", "now")[:BATCH]
        refused = {n: no for n, no, phase, at, now in found if phase == Phase.WAITING and at <= now}
        rest = without_payload().filter(number__in=refused).annotate(size=Length("message"))
        jobs = _within_budget(list(rest))
        outgoing = [Outgoing.of(job, follow_up=True, refused=refused[job.number]) for job in jobs]
        sent = [job.number for job in jobs]
        states.move_all(Event.SEND, sent, FollowUp, wake_at=jobs and jobs[0].now, sends=_ONE_MORE)
        _add_messages(outgoing, jobs)
    return len(jobs), outgoing


def before_first_publish(jobs: Sequence[Outgoing], *, late: bool) -> list[Outgoing]:
    """Of new jobs that were stored as sent, those whose messages may go out.

    If it is `late`, they are stamped again, and those that were sent meanwhile are left out.
    """
    doubtful = {job.id for job in jobs if late}
    if not late and (gated := [job for job in jobs if job.kinds & admission.ASKED_AT_CALL]):
        closed = admission.maybe_closed([job.number for job in gated], {j.kinds for j in gated})
        doubtful = {job.id for job in gated if job.number in closed}
    if not doubtful:
        return list(jobs)
    with transaction(at_gates=True):
        rows = lock_all(doubtful, skip_locked=True)
        if not late:  # nobody else has sent one that is locked, and its claim asks the gates anyway
            doubtful = {job.id for job in rows}
        untouched = [j for j in rows if (j.phase, j.sends, j.attempts) == (Phase.SENT, 1, 0)]
        stamps = {job.id: job.now for job in admission.admit(untouched)}
        admitted = [job for job in untouched if job.id in stamps]
        states.move_all(
            Event.SEND, [job.number for job in admitted], wake_at=admitted and admitted[0].now
        )
    for job in jobs:
        job.sent_at = stamps.get(job.id)
    return [job for job in jobs if job.sent_at or job.id not in doubtful]


def copy_if_sent(job_id: str, revision: int, offers: int) -> list[Outgoing]:
    """One more message for a job that is still waiting for a worker."""
    rows = load(Job, among([job_id]), PAYLOAD, **_MESSAGE)
    jobs = [job for job in rows if (job.phase, job.revision) == (Phase.SENT, revision)]
    outgoing = [Outgoing.of(job, sends=job.sends, offers=offers) for job in jobs]
    _add_messages(outgoing, jobs)
    return outgoing


def unsent(jobs: Sequence[Outgoing]) -> None:
    """The broker could not be reached or had no room, so offer these again as soon as it can."""
    with transaction():
        recall([job.id for job in jobs if not job.follow_up])
        owed = [job.number for job in jobs if job.follow_up]
        states.move_all(Event.WAKE, owed, FollowUp, wake_at=NOW, sends=0)


def recall(ids: Collection[str]) -> None:
    """These jobs' messages are not on the broker. They keep their order."""
    with transaction():
        rows = lock_all(ids, skip_locked=True)
        times = {
            # The time for which a pause or a limit held it must not make it overdue.
            job.number: min(job.wake_at, job.now) if job.kinds & _HOLDS_LONG else job.due_at
            for job in rows
            if job.phase == Phase.SENT or _is_plain_in_flight(job)
        }
        if times:
            states.move_all(Event.WAKE, times, wake_at=states.each("wake_at", times), sends=0)


def forwarded(jobs: Collection[Outgoing]) -> None:
    """Plain tasks' messages are on the broker, which is where their jobs end."""
    columns = {"reason": Reason.SENT, "error": ""}
    with transaction() if any(job.secrets for job in jobs) else nullcontext():
        done = endings.end(
            [endings.Ending(Event.FORWARD, j.number, 0, None, columns) for j in jobs]
        )
        for job in jobs:
            if job.secrets and job.number in done:
                erasure.erase_message(job.number)


def postpone(job_id: str, reason: Reason, error: str) -> Job | None:
    """Nobody can take this message yet. Offer it again later, without using an attempt."""
    error = storable(error, MAX_ERROR)
    with transaction():
        job = lock(job_id)
        if job is None or not (job.phase == Phase.SENT or _is_plain_in_flight(job)):
            return None
        if job.sends >= MOST_SENDS:
            return endings.give_up(job, reason, Failure(error))
        return _postpone(job, error, job.sends)


def _postpone(job: Job, error: str, sends: int) -> Job:
    again = job.now + timedelta(seconds=growing(sends, first=1, cap=LONGEST_WAIT))
    gates.stand_aside(job)
    return states.move(Event.POSTPONE, job, wake_at=again, error=error, sends=sends)


def _is_plain_in_flight(job: Job) -> bool:
    return job.phase == Phase.WAITING and rules_or_safest(job).plain


def corrupt(job_id: str, error: str) -> Job | None:
    with transaction():
        job = lock(job_id)
        if job is None or job.phase not in PENDING:
            return None
        return endings.give_up(job, Reason.CORRUPT, Failure(storable(error, MAX_ERROR)))


def expiring() -> QuerySet[Job]:
    return Job.objects.filter(expires_at__isnull=False, state="pending")


def expire(number: int) -> Job | None:
    with transaction():
        job = lock(number, skip_locked=True)
        if job and job.phase in PENDING and job.expires_at and job.expires_at <= job.now:
            return endings.expire(job)
        return None
