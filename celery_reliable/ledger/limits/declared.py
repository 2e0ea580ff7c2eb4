"""The quotas in a worker's code, so that waiting jobs follow a deploy even if no call is made."""

import json
from collections.abc import Collection, Mapping

from ...db.clock import Now
from ...db.loading import load
from ...db.statements import one_of
from ...db.transactions import transaction
from ...models import DeclaredLimit, Limit
from ...policy import quotas
from ...policy.limits import Quota
from ...policy.quotas import Given
from ..rows import upsert
from . import lanes
from .locked import LockedLimits


def read(sources: Collection[str]) -> dict[str, Given]:
    return {
        row.source: Given(row.given_at.timestamp(), quotas.as_quotas(json.loads(row.quotas)))
        for row in (load(DeclaredLimit, one_of("source", sources)) if sources else ())
    }


def declare(fixed: Mapping[str, tuple[Quota, ...]]) -> None:
    """Only a change counts as new, so a restart does not undo what a newer call has given."""
    known = DeclaredLimit.objects.in_bulk(fixed)
    wanted = [
        DeclaredLimit(source=source, quotas=quotas.dump(its), given_at=Now(), is_applied=False)
        for source, its in sorted(fixed.items())
    ]
    changed = [row for row in wanted if row.pk not in known or known[row.pk].quotas != row.quotas]
    upsert(DeclaredLimit, changed, ["quotas", "given_at", "is_applied"])
    unapplied = {row.pk for row in changed} | {
        row.pk for row in known.values() if not row.is_applied
    }
    if unapplied:
        _apply(read(unapplied))
        DeclaredLimit.objects.filter(pk__in=unapplied).update(is_applied=True)


def _apply(given: Mapping[str, Given]) -> None:
    rows, last = Limit.objects.order_by("id").values_list("id", "given"), ""
    while page := list(rows.filter(id__gt=last)[: lanes.BATCH]):
        last = page[-1][0]
        sources = {id: given.keys() & quotas.load_given(stored).keys() for id, stored in page}
        with transaction():
            limits = LockedLimits()
            limits.lock(id for id in sources if sources[id])
            for id in limits.by_id:
                for source in sources[id]:
                    limits.give(id, source, given[source])
            limits.take_back_excess()
            limits.save()
