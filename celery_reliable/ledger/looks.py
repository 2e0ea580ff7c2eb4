"""Looking at the gates whose keys are marked, and waking the jobs that may go on."""

from collections import defaultdict

from django.db.models import QuerySet

from ..db.clock import Now
from ..db.connections import connection
from ..db.statements import dialect, execute, marks
from ..db.transactions import in_transaction, transaction
from ..models import Job, Key, Kind, Phase
from . import gates, states
from .gates.base import SOON, Look, call_for_look, mark
from .states import Event

BATCH = 100
_NOBODY_WAITS = """
    UPDATE celery_reliable_key SET look_at = NULL
    WHERE job = %s AND look_at IS NOT NULL AND COALESCE(
        (SELECT o.job FROM celery_reliable_key o
         WHERE o.queued_gate = celery_reliable_key.gate ORDER BY o.position LIMIT 1),
        (SELECT o.job FROM celery_reliable_key o
         WHERE o.queued_gate = %s ORDER BY o.position LIMIT 1)
    ) IS NULL
"""


def marked() -> QuerySet[Key]:
    return Key.objects.filter(look_at__isnull=False)


def after_end(number: int, kinds: int, *, asked: bool) -> list[int]:
    """Once a job's end has committed. Returns the jobs that this wakes.

    A success that never `asked` a gate has marked only the keys that every end marks.
    """
    if not asked and dialect().updates_from_own_table(connection()):
        expected = sum(gate.marks_each_end for gate in gates.among(kinds))
        # A mark that comes back after a crash only costs a look.
        sql = _NOBODY_WAITS if in_transaction() else f"{_NOBODY_WAITS} AND {dialect().may_be_lost}"
        if execute(sql, [number, str(number)], hot=True).rowcount == expected:
            return []
    return _look(Key.objects.filter(job=number))[1]


def look_at_due() -> tuple[int, list[int]]:
    """One batch. Returns how many marks it dealt with, and the jobs that it woke."""
    return _look(marked().filter(look_at__lte=Now()).order_by("look_at"))


def _look(keys: QuerySet[Key]) -> tuple[int, list[int]]:
    with transaction():
        rows = keys.select_for_update(skip_locked=True).annotate(now=Now())
        names = ("pk", "job", "kind", "gate", "position", "look_at", "now")
        found = [key for key in rows.values_list(*names, named=True)[:BATCH] if key.look_at]
        by_gate = defaultdict(list)
        for key in found:
            by_gate[key.kind, key.gate].append(key)
            if key.kind == Kind.IDEMPOTENCY:  # its duplicates wait for its job
                by_gate[Kind.ORIGINAL.value, str(key.job)].append(key)
        looks = {
            (kind, gate): gates.GATES[Kind(kind)].look(gate, found[0].now)
            for kind, gate in sorted(by_gate)
        }
        woken, locked = _wake([number for look in looks.values() for number in look.wake])
        if ids := [key.pk for key in found]:
            execute(
                f"UPDATE celery_reliable_key SET look_at = NULL WHERE id IN ({marks(ids)})", ids
            )
        for (kind, gate), look in looks.items():
            again = _again(look, locked)
            # On a job that waits if possible, as one that is marked cannot be deleted.
            if again is not None and not call_for_look(gate, again):
                mark(by_gate[kind, gate][0].pk, again)
    return len(found), woken


def _wake(numbers: list[int]) -> tuple[list[int], set[int]]:
    """Returns the jobs that were held, and those that are locked."""
    if not numbers:
        return [], set()
    # Only these are locked. One that is being held just now will leave a mark of its own.
    seen = f"SELECT number, phase FROM celery_reliable_job WHERE number IN ({marks(numbers)})"
    held = {number for number, phase in execute(seen, numbers).fetchall() if phase == Phase.HELD}
    locked = Job.objects.filter(number__in=held).select_for_update(skip_locked=True)
    phases = dict(locked.values_list("number", "phase"))
    woken = [number for number, phase in phases.items() if phase == Phase.HELD]
    states.move_all(Event.WAKE, woken, wake_at=states.NOW)
    return woken, held - phases.keys()


def _again(look: Look, locked: set[int]) -> float | None:
    return SOON if not locked.isdisjoint(look.wake) else look.again
