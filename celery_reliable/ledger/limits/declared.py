"""The quotas in a worker's code, so that waiting jobs follow a deploy even if no call is made."""

import json
from collections.abc import Collection, Mapping

from ...db.clock import Now
from ...db.transactions import transaction
from ...models import DeclaredLimit, Limit
from ...policy import quotas
from ...policy.limits import Quota
from ...policy.quotas import Given
from . import lanes
from .locked import LockedLimits


def read(sources: Collection[str]) -> dict[str, Given]:
    rows = DeclaredLimit.objects.filter(source__in=sources)
    return {
        source: Given(at.timestamp(), quotas.as_quotas(json.loads(stored)))
        for source, stored, at in rows.values_list("source", "quotas", "given_at")
    }


def declare(fixed: Mapping[str, tuple[Quota, ...]]) -> None:
    """Only a change counts as new, so a restart does not undo what a newer call has given."""
    known = DeclaredLimit.objects.in_bulk(fixed)
    for source, its in fixed.items():
        row, stored = known.get(source), quotas.dump(its)
        if row and row.quotas == stored and row.is_applied:
            continue
        rows, fresh = (
            DeclaredLimit.objects.filter(source=source),
            {"quotas": stored, "given_at": Now()},
        )
        DeclaredLimit.objects.bulk_create([DeclaredLimit(source, **fresh)], ignore_conflicts=True)
        rows.exclude(quotas=stored).update(**fresh, is_applied=False)
        _apply(source, read([source])[source])
        rows.filter(quotas=stored).update(is_applied=True)


def _apply(source: str, given: Given) -> None:
    rows = Limit.objects.filter(given__contains=source).order_by("id").values_list("id", flat=True)
    last = ""
    while ids := list(rows.filter(id__gt=last)[: lanes.BATCH]):
        with transaction():
            limits = LockedLimits()
            limits.lock(ids)
            for id in limits.by_id:
                limits.give(id, source, given)
            limits.take_back_excess()
            limits.save()
        last = ids[-1]
