"""Switching schedules on and off."""

from contextlib import suppress

from django.core.exceptions import ValidationError
from django.db.models import QuerySet

from ..db.clock import Now
from ..db.statements import in_batches
from ..db.transactions import transaction
from ..ledger import schedules
from ..models import Schedule
from ..models.schedule import OFF


def set_enabled(rows: QuerySet[Schedule], enabled: bool) -> int:
    """Plans the rows too, so that they count from now even if no beat runs."""
    rows = rows.exclude(enabled=enabled)
    if not enabled:
        return rows.update(enabled=False, next_fire_at=None, planned_for=OFF, planned_zone="")
    ids, count = list(rows.order_by("pk").values_list("pk", flat=True)), 0
    for some in in_batches(ids):
        batch = Schedule.objects.filter(pk__in=some, enabled=False)
        with transaction():
            locked = list(batch.order_by("pk").select_for_update().annotate(now=Now()))
            count += batch.update(enabled=True)
            for row in locked:
                row.enabled, row.planned_for = True, OFF
                with suppress(ValidationError):  # a beat will say what is wrong with it
                    row.plan(row.now)
            schedules.store(locked)
    return count
