"""All that a sweeper does. `drain()` and the tests go through the same list.

Each duty works in bounded steps, so that none can starve another.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Case, QuerySet, Subquery, When
from django.db.models.lookups import IsNull

from ..conf import settings
from ..db.clock import Now, select_often
from ..enqueue.inbox import InboxReader
from ..integrations.state import get_current_app
from ..ledger import dispatch, figures, inbox, looks, processes, recovery, retention
from ..ledger.dispatch import Outgoing
from ..ledger.limits import lanes
from ..ledger.rows import earliest
from ..ledger.states import CLAIMED
from ..models import FollowUp, Job, Pause, Phase

BATCH = 100
_PURGE_EVERY, _ROOM_EVERY, _PAUSED_EVERY = 300, 2, 0.5


class Sweep:
    """What the duties ask of whoever does them."""

    can_send = True

    def full_queues(self) -> Collection[str]:
        """Those whose jobs the broker has no room for."""
        return ()

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        """These are marked as sent."""

    def may_recover(self, lease: float) -> bool:
        return True

    def own_tokens(self) -> set[str]:
        """Of the claims that this very process holds, and so knows to be alive."""
        return set()

    def recovered(self, job: Job | None) -> None:
        pass

    def guarded(self, step: Callable[[], Any]) -> Any:
        return step()

    def inbox_reader(self) -> InboxReader:
        return InboxReader(get_current_app(), is_alone=True)

    def search_for_lost(self) -> Iterator[object]:
        return iter(())

    def hold_paused(self) -> Iterator[object]:
        return iter(())

    def make_room(self) -> Iterator[object]:
        return iter(())


@dataclass(frozen=True)
class Duty:
    """Work that is due when the earliest `column` of `rows` has come."""

    name: str
    rows: Callable[[], QuerySet[Any]]
    #: None if all of `rows` are due, whatever the clock says.
    column: str | None
    #: Does one batch, and returns how many rows it moved.
    step: Callable[[Sweep], int]
    #: For work that only some sweepers can do.
    is_also_due: Callable[[Sweep, "DueWork"], bool] = lambda *_: False

    def first(self) -> Any:
        if self.column:
            return earliest(self.rows(), self.column)
        return Case(When(IsNull(earliest(self.rows(), "pk"), False), then=Now()))


@dataclass(frozen=True)
class Routine:
    """Work that is done now and then. `steps` yields after each small piece."""

    name: str
    period: Callable[[], float]
    steps: Callable[[Sweep], Iterator[object]]
    #: Else it begins at once, so that a process that lives for less than a period does it too.
    waits_first: bool = False
    is_needed: Callable[["DueWork"], bool] = lambda _: True


def _recover(model: Any, sweep: Sweep) -> int:
    def recover(row: Any) -> Job | None:
        job = recovery.recover_expired(row.pk, row.token)
        sweep.recovered(job)
        return job

    rows = recovery.expired(model).only("token", "wake_at", "started_at").order_by("wake_at")
    rows = rows.exclude(token__in=sweep.own_tokens())
    ready = [row for row in rows[:BATCH] if sweep.may_recover(row.lease)]
    return sum(bool(sweep.guarded(partial(recover, row))) for row in ready)


def _expire(sweep: Sweep) -> int:
    rows = dispatch.expiring().filter(expires_at__lte=Now()).order_by("expires_at")
    numbers = list(rows.values_list("number", flat=True)[:BATCH])
    return sum(bool(sweep.guarded(partial(dispatch.expire, number))) for number in numbers)


def _send(take: Callable[..., tuple[int, list[Outgoing]]], sweep: Sweep) -> int:
    count, outgoing = take(full_queues=sweep.full_queues()) if sweep.can_send else (0, [])
    sweep.send(outgoing)
    return count


def _wake(look: Callable[[], tuple[int, list[int]]], sweep: Sweep) -> int:
    """Sends them itself, as only it knows their order."""
    count, woken = look()
    if woken and sweep.can_send and not sweep.full_queues():
        sweep.send(dispatch.take_woken(woken))
    return count + len(woken)


def _sending(name: str, model: Any, phase: Phase, take: Any) -> Duty:
    def rows() -> Any:
        return model.objects.filter(phase=phase, wake_at__isnull=False)

    return Duty(name, rows, "wake_at", partial(_send, take))


def _purge(sweep: Sweep) -> Iterator[object]:
    yield from retention.purge_jobs(_retentions())
    yield from retention.purge_events(settings().retention)
    yield from retention.purge_the_rest()


def _retentions() -> dict[Phase, float]:
    return retention.ages(settings().retention, settings().gave_up_retention)


RECOVER_JOBS = Duty("recover_jobs", recovery.expired, "wake_at", partial(_recover, Job))
RECOVER_FOLLOW_UPS = Duty(
    "recover_follow_ups",
    partial(recovery.expired, FollowUp),
    "wake_at",
    partial(_recover, FollowUp),
)
SEARCH = Routine(
    "search_for_lost",
    lambda: settings().lease / 2,
    lambda it: it.search_for_lost(),
    is_needed=lambda work: work.any_sent,
)
DUTIES: tuple[Duty | Routine, ...] = (
    RECOVER_JOBS,
    RECOVER_FOLLOW_UPS,
    Duty("expire", dispatch.expiring, "expires_at", _expire),
    Duty("look_at_gates", looks.marked, "look_at", partial(_wake, looks.look_at_due)),
    Duty("release_limits", lanes.timed, "look_at", partial(_wake, lanes.release_due)),
    *(
        _sending(f"send_{phase.name.lower()}", Job, phase, partial(dispatch.take_due, phase))
        for phase in (Phase.HELD, Phase.POSTPONED, Phase.WAITING)
    ),
    _sending("send_follow_ups", FollowUp, Phase.WAITING, dispatch.take_follow_ups),
    Duty(
        "read_inbox",
        inbox.open_rows,
        None,
        lambda it: it.inbox_reader().read(),
        lambda it, work: it.inbox_reader().should_look(work.last_placeholder),
    ),
    SEARCH,
    Routine(
        "hold_paused",
        lambda: _PAUSED_EVERY,
        lambda it: it.hold_paused(),
        is_needed=lambda work: work.any_sent and work.any_paused,
    ),
    Routine("make_room", lambda: _ROOM_EVERY, lambda it: it.make_room()),
    Routine("purge", lambda: max(min([_PURGE_EVERY, *_retentions().values()]), 1), _purge),
    Routine(
        "purge_inbox",
        lambda: _PURGE_EVERY,
        lambda _: inbox.purge(),
        is_needed=lambda work: bool(work.last_placeholder),
    ),
    Routine("sum_up", lambda: figures.EVERY, lambda _: figures.sum_up(), waits_first=True),
    Routine("remove_dead", processes.silence_limit, lambda _: processes.remove_dead(), True),
)
TIMED = [duty for duty in DUTIES if isinstance(duty, Duty)]
ROUTINES = [duty for duty in DUTIES if isinstance(duty, Routine)]


class DueWork(NamedTuple):
    now: datetime
    #: By the name of each duty that has work: when that is due.
    times: dict[str, datetime]
    any_claimed: bool
    any_sent: bool
    any_paused: bool
    #: Of the inbox rows whose task no sweeper knew.
    last_placeholder: int | None

    def has(self, duty: Duty) -> bool:
        return duty.name in self.times and self.times[duty.name] <= self.now

    def seconds_to_next(self) -> float | None:
        return (min(self.times.values()) - self.now).total_seconds() if self.times else None


def _what_is_due() -> dict[str, Any]:
    return {
        "now": Now(),
        "paused": earliest(Pause.objects.all(), "paused_at"),
        "last_placeholder": Subquery(inbox.placeholders()[:1]),
        **{duty.name: duty.first() for duty in TIMED},
        **{
            f"{name}_{model.__name__}": earliest(model.objects.filter(phase__in=phases), "phase")
            for name, phases in (("claimed", CLAIMED), ("sent", [Phase.SENT]))
            for model in (Job, FollowUp)
        },
    }


def read_due_work() -> DueWork:
    """In one query."""
    found = select_often(_what_is_due)
    times = {duty.name: found[duty.name] for duty in TIMED if found[duty.name]}
    claimed, sent = (
        bool(found[f"{name}_Job"] or found[f"{name}_FollowUp"]) for name in ("claimed", "sent")
    )
    paused, placeholder = bool(found["paused"]), found["last_placeholder"]
    return DueWork(found["now"], times, claimed, sent, paused, placeholder)


def do_due(sweep: Sweep, work: DueWork) -> int:
    """One step of each duty that is due. Returns how many rows they moved."""
    due = [duty for duty in TIMED if duty.is_also_due(sweep, work) or work.has(duty)]
    return sum(sweep.guarded(partial(duty.step, sweep)) or 0 for duty in due)
