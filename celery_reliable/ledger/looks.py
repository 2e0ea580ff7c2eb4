"""Looking at the gates whose keys are marked, and waking the jobs that may go on."""

from collections import defaultdict
from collections.abc import Collection

from django.db.models import QuerySet

from ..db.base import Statement
from ..db.connections import connection
from ..db.statements import all_of, by_row, dialect, execute, marks, may_be_lost, one_of
from ..db.transactions import transaction
from ..models import Key, Kind, Phase
from ..models.key import NO_JOB
from . import gates, states
from .gates.base import SOON, Look, Mark, call_for_look, mark
from .states import Event

BATCH = 100
_NOBODY_WAITS = """
    look_at IS NOT NULL AND COALESCE(
        (SELECT o.job FROM celery_reliable_key o
         WHERE o.queued_gate = celery_reliable_key.gate ORDER BY o.position LIMIT 1),
        (SELECT o.job FROM celery_reliable_key o
         WHERE o.queued_gate = {own_gate} ORDER BY o.position LIMIT 1)
    ) IS NULL
"""


def marked() -> QuerySet[Key]:
    return Key.objects.filter(look_at__isnull=False)


def after_end(numbers: Collection[int], marks_left: int | None = None) -> list[int]:
    """Once the ends of these jobs have committed. Returns the jobs that this wakes.

    If it is known how many marks they have left, one statement will do when nobody waits.
    """
    theirs = one_of("job", numbers)
    if marks_left and dialect().updates_from_own_table(connection()):
        # Duplicates wait at a gate that is named after the job.
        gate = by_row(
            "celery_reliable_key.gate", "celery_reliable_key.job", {n: str(n) for n in numbers}
        )
        unawaited = Statement(_NOBODY_WAITS.format(own_gate=gate.sql), gate.params)
        sql, params = all_of(theirs, unawaited, may_be_lost())  # and the mark is then back too
        clear = f"UPDATE celery_reliable_key SET look_at = NULL WHERE {sql}"
        if execute(clear, params, hot=True).rowcount == marks_left:
            return []
    return _look(theirs)[1]


def after_event(gate: str) -> list[int]:
    """Once it has committed. Returns the jobs that this wakes."""
    marks = marked().filter(kind=Kind.EVENT, gate=gate, job=NO_JOB).order_by("-look_at")
    ids = list(marks.values_list("id", flat=True)[:1])
    return _look(one_of("id", ids))[1] if ids else []


def look_at_due() -> tuple[int, list[int]]:
    """One batch. Returns how many marks it dealt with, and the jobs that it woke."""
    due = f"look_at <= {{now}} ORDER BY look_at LIMIT {BATCH}"
    if not dialect().locks_skipped_entries:
        return _look(Statement(due))
    ids = [id for (id,) in execute(f"SELECT id FROM celery_reliable_key WHERE {due}").fetchall()]
    return _look(one_of("id", ids)) if ids else (0, [])


def _look(where: Statement) -> tuple[int, list[int]]:
    with transaction(at_gates=True):
        columns = "id, job, kind, gate, terms, CASE WHEN look_at IS NOT NULL THEN 1 END"
        sql = f"SELECT {columns} FROM celery_reliable_key WHERE {where.sql} {dialect().skip_locked}"
        rows = execute(sql, where.params, hot=True).fetchall()
        if not (found := [Mark(*row) for *row, is_marked in rows if is_marked]):
            return 0, []
        by_kind = defaultdict(list)
        for each in found:
            by_kind[each.kind].append(each)
            if gates.has_duplicates(each.kind):  # they wait for its job
                by_kind[Kind.ORIGINAL].append(each._replace(gate=str(each.job)))
        looks = {
            (kind, name): look
            for kind, gate in gates.GATES.items()
            if kind in by_kind
            for name, look in gate.look_at_all(by_kind[kind]).items()
        }
        woken, locked = _wake([number for look in looks.values() for number in look.wake])
        woken += [number for look in looks.values() for number in look.woken]
        clear = f"UPDATE celery_reliable_key SET look_at = NULL WHERE id IN ({marks(found)})"
        execute(clear, [each.key for each in found], hot=True)
        for (kind, gate), look in looks.items():
            again = _again(look, locked)
            # On a job that waits if possible, as one that is marked cannot be deleted.
            if again is not None and not call_for_look(gate, again):
                mark(next(each.key for each in by_kind[kind] if each.gate == gate), again)
    return len(found), woken


def _wake(numbers: list[int]) -> tuple[list[int], set[int]]:
    """Returns the jobs that were held, and those that are locked."""
    # Only these are locked. One that is being held just now will leave a mark of its own.
    held = [number for number, phase in _phases(numbers).items() if phase == Phase.HELD]
    phases = _phases(held, dialect().skip_locked)
    woken = [number for number in dict.fromkeys(numbers) if phases.get(number) == Phase.HELD]
    states.move_all(Event.WAKE, woken, wake_at=states.NOW)
    return woken, set(held) - phases.keys()


def _phases(numbers: list[int], lock: str = "") -> dict[int, int]:
    sql = f"SELECT number, phase FROM celery_reliable_job WHERE number IN ({marks(numbers)}) {lock}"
    return dict(execute(sql, numbers, hot=True).fetchall()) if numbers else {}


def _again(look: Look, locked: set[int]) -> float | None:
    return SOON if not locked.isdisjoint(look.wake) else look.again
