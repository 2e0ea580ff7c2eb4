"""Everything that a sweeper may have to do, in one query."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Exists, QuerySet, Subquery

from ..db.clock import Now, select
from ..models import BreakerState, Job, Phase, State
from . import lines, recovery
from .rows import CLAIMED

BATCH = 100


@dataclass(frozen=True)
class Agenda:
    now: datetime
    next_due: datetime | None
    next_expiry: datetime | None
    next_max_wait: datetime | None
    next_breaker_check: datetime | None
    any_claimed: bool
    any_lease_expired: bool
    any_sent: bool
    any_turn_over: bool

    def reached(self, moment: datetime | None) -> bool:
        return moment is not None and moment <= self.now

    def seconds_to_next(self) -> float | None:
        times = (self.next_due, self.next_expiry, self.next_max_wait, self.next_breaker_check)
        return min(((time - self.now).total_seconds() for time in times if time), default=None)


def expiring() -> QuerySet[Job]:
    return Job.objects.filter(expires_at__isnull=False, state=State.PENDING)


def expired_jobs() -> list[str]:
    return _first_ids(expiring().filter(expires_at__lte=Now()), "expires_at")


def held_too_long() -> list[str]:
    return _first_ids(Job.objects.filter(phase=Phase.HELD, wake_at__lte=Now()), "wake_at")


def breakers_to_tend() -> list[str]:
    return _first_ids(BreakerState.objects.filter(check_at__lte=Now()), "check_at")


def _first_ids(rows: QuerySet[Any], column: str) -> list[str]:
    return list(rows.order_by(column).values_list("pk", flat=True)[:BATCH])


def earliest(rows: QuerySet[Any, Any], column: str) -> Subquery:
    return Subquery(rows.order_by(column).values(column)[:1])


def read() -> Agenda:
    def in_phase(phase: Phase) -> Subquery:
        return earliest(Job.objects.filter(phase=phase), "wake_at")

    # Ordered subqueries, because for a bare EXISTS a planner may gamble on a scan of the table.
    found = select(
        now=Now(),
        next_due=in_phase(Phase.WAITING),
        next_expiry=earliest(expiring(), "expires_at"),
        next_max_wait=in_phase(Phase.HELD),
        next_breaker_check=earliest(
            BreakerState.objects.filter(check_at__isnull=False), "check_at"
        ),
        any_claimed=earliest(Job.objects.filter(phase__in=CLAIMED), "phase"),
        any_lease_expired=Exists(recovery.expired()),
        any_sent=in_phase(Phase.SENT),
        any_turn_over=earliest(lines.unpassed(), "turn_over"),
    )
    found.update({name: bool(found[name]) for name in found if name.startswith("any_")})
    return Agenda(**found)
