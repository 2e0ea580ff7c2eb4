"""Starting a chord whose members are all reliable. The chord and its jobs commit together."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from celery.result import GroupResult

from ..calls.chords import COUNTED, all_reliable, counted_in
from ..calls.event_loops import blocking, in_event_loop
from ..db.connections import after_commit
from ..db.transactions import transaction
from ..integrations.chords import ignore, overriding
from ..integrations.config import settled_config
from ..integrations.protocols import Task
from ..ledger import chords
from ..ledger.chords import NewChord
from . import enqueuing


def start(run: Callable[[], Any], chord: Any, header: Any, body: Any) -> Any:
    app, backend = chord.app, chord.app.backend
    for options in (chord.options, body.options):  # each may have been another chord's callback
        options.pop(COUNTED, None)
    if not all_reliable(app, header):
        with overriding(backend, apply_chord=None, set_chord_size=None):
            return run()
    group_id = body.options[COUNTED] = header.options.get("task_id") or str(uuid4())
    header.options["task_id"] = group_id

    def note_members(header: Any, *_: Any, **__: Any) -> None:
        batch.chords.append(NewChord(group_id, _shape(header[1])))

    is_nested = enqueuing.is_collecting()
    with (
        enqueuing.collecting(join=True) as batch,
        settled_config(app),
        overriding(backend, apply_chord=note_members, set_chord_size=ignore),
    ):
        result = run()
    if not is_nested:
        blocking(lambda: batch.store_now(app)) if in_event_loop() else batch.store_now(app)
    return result


def _shape(results: Any) -> chords.Shape:
    return [_shape(each.results) if isinstance(each, GroupResult) else each.id for each in results]


def add_to_chord(task: Task, add: Callable[[Any, bool], Any], signature: Any, *, lazy: bool) -> Any:
    """``self.add_to_chord()``. A reliable member commits with its place in the chord."""
    if (group_id := counted_in(task.request.chord)) is None:
        return add(signature, lazy)

    def note_member(_: str, result: Any) -> None:
        for task_id in chords.leaves(_shape([result])):
            chords.add_member(group_id, task_id)

    with overriding(task.backend, add_to_chord=note_member):
        if lazy or all_reliable(task.app, signature):
            with transaction():
                return add(signature, lazy)
        added = add(signature, True)
    after_commit(added.delay)  # or it could end before it has a place
    return added.freeze()
