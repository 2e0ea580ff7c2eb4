"""Jobs and follow-ups that are marked as sent and that no worker has taken."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Exists, F, OuterRef, QuerySet

from ..db.clock import Now, from_selected
from ..db.connections import connection
from ..db.statements import dialect
from ..db.transactions import transaction
from ..models import FollowUp, Job, Lease, Phase
from ..policy.backoff import growing
from . import gates, states
from .dispatch import LONGEST_WAIT
from .rows import of_job, without_payload
from .states import Event, later

#: Messages that a job may lose in a row before its resends slow down.
_PROMPT_RESENDS = 4
_ID_OF: dict[Any, Any] = {Job: F("id"), FollowUp: of_job("id")}


class Route(NamedTuple):
    """The broker keeps the messages of one route in order."""

    queue: str
    priority: int


def routes(models: Collection[Any] = (Job, FollowUp)) -> dict[Route, datetime]:
    """Each route with messages out, and when its oldest was sent. One query for each table."""
    oldest: dict[Route, datetime] = {}
    for model in models:
        sent = (model._meta.db_table, f"phase = {Phase.SENT.value}")
        with connection().cursor() as cursor:
            cursor.execute(dialect().first_of_each(*sent, "phase, queue, priority", "wake_at"))
            for _, queue, priority, least in cursor.fetchall():
                at = from_selected(least)
                route = Route(queue, priority)
                oldest[route] = min(at, oldest.get(route, at))
    return oldest


def _unaccounted(model: Any, queue: str) -> QuerySet[Any]:
    prefetched = Lease.objects.filter(job_id=OuterRef("task_id"), until__gt=Now())
    rows: QuerySet[Any] = model.objects.alias(task_id=_ID_OF[model])
    return rows.filter(~Exists(prefetched), phase=Phase.SENT, queue=queue)


def _sent_before(model: Any, route: Route, moment: datetime) -> QuerySet[Any]:
    return _unaccounted(model, route.queue).filter(priority=route.priority, wake_at__lt=moment)


def any_sent_before(route: Route, moment: datetime) -> bool:
    return any(_sent_before(model, route, moment).exists() for model in _ID_OF)


def count_sent(route: Route, *, any_priority: bool, up_to: int) -> int:
    same = {} if any_priority else {"priority": route.priority}
    return sum(_unaccounted(model, route.queue).filter(**same)[:up_to].count() for model in _ID_OF)


def enqueue_times(ids: Collection[str]) -> dict[str, datetime]:
    return dict(Job.objects.filter(id__in=ids).values_list("id", "enqueued_at"))


def resend(route: Route, before: datetime, limit: int, lease: float) -> int:
    """Make lost messages due again. One that is lost over and over waits longer each time."""
    total = 0
    for model in _ID_OF:
        with transaction():
            rows = (
                _sent_before(model, route, before).order_by("wake_at").values_list("pk", flat=True)
            )
            # Apart, so that the lock is on this table alone.
            locked = model.objects.filter(pk__in=list(rows[: limit - total]))
            found = locked.select_for_update(skip_locked=True).values_list(
                "pk", "sends", "phase", "wake_at"
            )
            lost = {
                pk: sends for pk, sends, phase, at in found if phase == Phase.SENT and at < before
            }
            for sends in set(lost.values()):
                numbers = [pk for pk, count in lost.items() if count == sends]
                wait = growing(sends - _PROMPT_RESENDS, first=lease, cap=LONGEST_WAIT)
                # For a prompt one `wake_at` stays, and with it their order.
                slowed = {"wake_at": later(wait)} if sends > _PROMPT_RESENDS else {}
                states.move_all(Event.WAKE, numbers, model, **slowed)
                if slowed and model is Job:
                    for job in without_payload().filter(number__in=numbers, kinds__gt=0):
                        gates.stand_aside(job)
        total += len(lost)
    return total
