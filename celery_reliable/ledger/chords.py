"""Counting the chords of reliable tasks.

Each member records its result, and after that has committed looks for members that have not. So the
last always finds none, and only then is the chord's own row locked.
"""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from ..db.base import Statement
from ..db.clock import Now
from ..db.statements import add_rows, dialect, execute, write
from ..db.transactions import transaction
from ..models import Chord, Job, Member, State
from ..policy.keys import digest
from .rows import UNFINISHED, lock

#: Members' task ids, in lists that nest as the callback's argument does.
Shape = list[Any]

_MEMBERS = Member._meta.db_table


class NewChord(NamedTuple):
    group_id: str
    shape: Shape


class Complete(NamedTuple):
    """A chord that waits for no member."""

    #: A member that did not succeed, if there is one.
    failure: Member | None


def leaves(shape: Shape) -> Iterator[str]:
    for part in shape:
        yield from leaves(part) if isinstance(part, list) else [part]


def mapped(shape: Shape, change: Any) -> Shape:
    return [mapped(part, change) if isinstance(part, list) else change(part) for part in shape]


def start(new: NewChord) -> bool:
    """In the transaction that stores its members' jobs. False if it is under way as it was."""
    chord, shape = digest(new.group_id), mapped(new.shape, lambda each: digest(new.group_id, each))
    into = "INTO celery_reliable_chord (id, shape) VALUES (%s, %s)"
    if not execute(dialect().insert_ignoring(into), [chord, json.dumps(shape)]).rowcount:
        return _start_again(chord)
    add_rows(f"INTO {_MEMBERS} (chord_id, digest)", [(chord, each) for each in leaves(shape)])
    return True


def _start_again(chord: str) -> bool:
    """Its canvas is applied again, which runs the members that failed or were ignored."""
    stopped = Q(failed_job__isnull=False) | Q(ignored_at__isnull=False)
    members = Member.objects.filter(stopped, chord=chord)
    if not members.exists():
        return False
    Chord.objects.filter(pk=chord).update(closer=None, failed_at=None)
    members.update(state=State.PENDING, result=None, failed_job=None, ignored_at=None)
    return True


def has_all_jobs(chord: NewChord) -> bool:
    """False if a member's chain has not reached its last step."""
    ids = set(leaves(chord.shape))
    return Job.objects.filter(id__in=ids).count() == len(ids)


def add_member(group_id: str, task_id: str) -> None:
    """A later attempt may add the same id again, and its job will end only once."""
    chord, member = digest(group_id), digest(group_id, task_id)
    if (
        Chord.objects.filter(pk=chord).exists()
        and not Member.objects.filter(digest=member).exists()
    ):
        Member.objects.create(chord_id=chord, digest=member)


def record_success(group_id: str, task_id: str, result: bytes | None) -> bool:
    """Returns whether the chord still waits for another member.

    It waits for the disk: a worker that outlives a crash of the database would not count it again.
    """
    sql = f"""UPDATE {_MEMBERS}
        SET state = '{State.SUCCEEDED}', result = %s, failed_job = NULL, ignored_at = NULL
        WHERE digest = %s AND state <> '{State.SUCCEEDED}'"""
    write(Statement(sql, [result, digest(group_id, task_id)]), "id", [], lambda _: [])
    return _is_waiting(digest(group_id))


def _is_waiting(chord: str) -> bool:
    pending = f"chord_id = %s AND state = '{State.PENDING}' ORDER BY state LIMIT 1"
    return bool(execute(f"SELECT 1 FROM {_MEMBERS} WHERE {pending}", [chord], hot=True).fetchall())


def record_failure(group_id: str, task_ids: Collection[str], cause: bytes, job: int | None) -> None:
    """`job` is the number of the job that has ended. A success is never overwritten."""
    members = _members(group_id, task_ids).exclude(state=State.SUCCEEDED)
    with transaction():  # a retry would not take back a failure that came after it
        if job is None or (failed := lock(job)) is None or failed.state not in UNFINISHED:
            members.update(state=State.GAVE_UP, result=cause, failed_job=job, ignored_at=None)


def _members(group_id: str, task_ids: Collection[str]) -> QuerySet[Member]:
    return Member.objects.filter(digest__in=[digest(group_id, each) for each in task_ids])


def _first_failure(chord: str) -> Member | None:
    return Member.objects.filter(chord=chord, state=State.GAVE_UP).order_by("state").first()


def close(group_id: str, closer: str) -> Complete | None:
    """Make `closer` the one to send the callback or to fail it, if that is due and nobody is."""
    chord_id = digest(group_id)
    if _is_waiting(chord_id):
        return None
    with transaction():
        chord = Chord.objects.select_for_update().defer("shape").filter(pk=chord_id).first()
        if chord is None or _is_waiting(chord_id):
            return None
        failure = _first_failure(chord_id)
        if (failure and chord.failed_at) or chord.closer not in (None, digest(closer)):
            return None
        Chord.objects.filter(pk=chord_id).update(closer=digest(closer))
        return Complete(failure)


def results(group_id: str) -> Shape | None:
    """Of a complete chord, with those that were added to it last. None if it has finished."""
    chord = digest(group_id)
    rows = sorted(Member.objects.filter(chord=chord).values_list("id", "digest", "result"))
    # Read second, so that it vouches for the rows.
    if not (text := Chord.objects.filter(pk=chord).values_list("shape", flat=True).first()):
        return None
    stored, shape = {key: result for _, key, result in rows}, json.loads(text)
    listed = set(leaves(shape))
    return mapped(shape + [key for key in stored if key not in listed], stored.get)


def _closed_by(group_id: str, closer: str) -> QuerySet[Chord]:
    return Chord.objects.filter(pk=digest(group_id), closer=digest(closer))


def finish(group_id: str, closer: str) -> bool:
    """In the transaction that stores the callback. False if that has been done already."""
    if not list(_closed_by(group_id, closer).select_for_update().values_list("pk")):
        return False
    return bool(Chord.objects.filter(pk=digest(group_id)).only("pk").delete()[0])


def mark_failed(group_id: str, closer: str) -> bool:
    """Its callback has been told. It stays, because the members that failed may be retried."""
    return bool(_closed_by(group_id, closer).update(closer=None, failed_at=Now()))


def mark_ignored(group_id: str, task_ids: Collection[str], outer: Collection[str]) -> None:
    """No job will give these results. `outer` are the chords that wait for this one."""
    members = _members(group_id, task_ids).filter(state=State.PENDING)
    members.update(ignored_at=Now(), outer_chords=json.dumps([digest(each) for each in outer]))


def awaiting(group_id: str, task_ids: Collection[str]) -> list[int]:
    """Tells apart each time that a chord has been started and waits for these results."""
    rows = _members(group_id, task_ids).values_list("id", "state")
    return [pk for pk, state in rows if state == State.PENDING]


def forget_failure(group_id: str) -> None:
    """Have its callback told again. A retry in a nested chord took the failure from the backend."""
    Chord.objects.filter(pk=digest(group_id), failed_at__isnull=False).update(failed_at=None)


def take_back_failures(jobs: Collection[int]) -> None:
    """Jobs that failed their chords are retried, so those wait for them again."""
    members = Member.objects.filter(failed_job__in=jobs)
    if ids := sorted(set(members.values_list("chord", flat=True))):
        Chord.objects.filter(pk__in=ids).update(closer=None, failed_at=None)
        members.update(state=State.PENDING, result=None, failed_job=None)
