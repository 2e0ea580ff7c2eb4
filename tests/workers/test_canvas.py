"""Chains, groups, chords, links and replacements, across retries, crashes and lost messages."""

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from celery_reliable.models import Chord, Job, Member
from tests.harness.waiting import wait_for
from tests.project.shop.journal import first_time, notes
from tests.project.shop.models import Entry
from tests.project.shop.tasks import (
    add,
    atomic_add,
    errback,
    keyed_add,
    plain_add,
    replacing,
    work,
)
from tests.site import all_ended, ended, get, runs, started

#: Where the first process to come by is killed, once the test has opened the gate of that name.
KILL_POINTS = """
from celery import signals
@signals.worker_init.connect(weak=False)
def arm(**_):
    import functools
    from celery.backends.base import Backend
    from celery_reliable.enqueue.enqueuing import Batch
    from celery_reliable.follow_ups.successors import Successors
    from celery_reliable.ledger import chords
    from tests.project.shop.journal import first_time, is_open
    from tests.project.shop.tasks import die

    def trap(owner, name):
        original = getattr(owner, name)
        def check(point):
            if is_open(point) and first_time(point):
                die()
        @functools.wraps(original)
        def fatal(*args, **kwargs):
            check(f"before {name}")
            value = original(*args, **kwargs)
            check(f"after {name}")
            return value
        setattr(owner, name, fatal)

    trap(Backend, "mark_as_done"), trap(Batch, "store"), trap(Successors, "send")
    trap(chords, "record_success"), trap(chords, "close"), trap(chords, "finish")
"""


def killed_at(site, point, canvas):
    """The canvas's value. Its worker has one slot, so nothing else is killed with it."""
    site.open_gate(point)
    result = canvas.delay()

    def is_ready():
        if not any(process.alive for process in site.processes):  # it was in the main process
            site.worker(concurrency=1, prelude=KILL_POINTS)
        return result.ready() and not Job.objects.unsettled().exists()

    wait_for(is_ready, 60)
    value = get(result)
    assert not first_time(point), f"nothing came by {point}"
    return value


def test_nested_and_mixed_canvases_survive_retries_and_crashes(site, backend):
    site.worker()
    assert get(chain(add.s(0, 1, "fail ok"), plain_add.s(2), add.s(3, "die ok"))()) == 6
    assert get(group(add.s(0, 4, "fail ok"), plain_add.s(0, 5))()) == [4, 5]
    header = [add.s(0, 6, "die ok"), plain_add.s(0, 7), add.s(0, 8) | keyed_add.s(9, "fail ok")]
    assert get(chord(header, add.s(10, "fail ok"))()) == 40
    nested = add.s(0, 11) | group(add.s(12), atomic_add.s(13, "die ok")) | plain_add.s(14)
    assert get(nested()) == 61
    all_ended()
    assert [runs(f"add{n}") for n in (1, 3, 4, 6, 8, 10, 11, 12)] == [2, 2, 2, 2, 1, 2, 1, 1]


def test_canvases_need_no_result_backend(site):
    site.worker()
    add.apply_async((0, 1), link=[add.s(2), plain_add.s(3), add.s(4) | add.s(5)])
    (add.s(0, 6) | group(add.s(7), add.s(8, "die ok")) | plain_add.s(9)).delay()
    chord([replacing.s(1, "plain"), add.s(0, 10)], add.s(11)).delay()
    for name in ("add2", "plain_add3", "add5", "plain_add9", "add11"):
        started(name)


def test_a_chord_outlives_a_flush_of_redis(site):
    site.configure(CELERY_RESULT_BACKEND=site.broker.url)
    site.worker(concurrency=1)
    header = [add.s(0, 1), add.s(0, 2, "wait:go"), add.s(0, 4)]
    result = chord(header, add.s(8))()
    started("add2")
    assert Member.objects.filter(state="succeeded").count() == 1
    site.broker.flush()
    site.open_gate("go")
    started("add8")
    all_ended()
    assert (result.result, [runs(f"add{n}") for n in (1, 2, 4, 8)]) == (15, [1] * 4)


def test_failures_in_canvases(site, backend):
    site.worker()
    errbacks = [errback.s(), add.si(0, 1)]
    recovers = work.apply_async(("recovers", "fail die ok"), link_error=errbacks)
    fails = work.apply_async(("fails", "fail"), link_error=errbacks)
    crashes = work.apply_async(("crashes", "die"), link_error=errback.s())
    stopped = chain(add.s(0, 2, "fail"), add.s(3))()
    miscalled = chain(add.s(0, 4), add.s(5, "ok", "too many"))()
    chords = [
        chord([other.s(0, 6), add.s(0, 7, script)], add.s(8))()
        for other in (add, plain_add)
        for script in ("die", "fail")
    ]
    ended(recovers), ended(fails, "gave_up"), ended(crashes, "gave_up")
    with pytest.raises(ValueError, match="boom"):
        get(stopped)
    with pytest.raises(TypeError):
        get(miscalled)
    wait_for(lambda: all(result.state == "FAILURE" for result in chords))
    assert all(isinstance(result.result, ChordError) for result in chords)
    all_ended()
    # Errbacks and on_failure fire at the give-up only.
    wait_for(lambda: notes("on_failure", fails.id))  # Celery calls it after the job has ended
    expected = {fails.id: "ValueError", crashes.id: "WorkerLostError"}
    for event in ("errback", "on_failure"):
        assert sorted((n["name"], n["error"]) for n in notes(event)) == sorted(expected.items())
    assert [runs(f"add{n}") for n in (1, 3, 5, 8)] == [1, 0, 0, 0]


def test_a_process_killed_around_sending_next_steps(site, results):
    site.worker(concurrency=1, prelude=KILL_POINTS)
    # The plain link keeps the steps after it from committing with their predecessor.
    for n, point in ((10, "before send"), (20, "after send")):
        step = atomic_add.s(0, n, "write").set(link=[add.s(n + 1), plain_add.s(0)])
        canvas = step | group(add.s(n + 2), add.s(n + 3)) | add.s(n + 4)
        assert killed_at(site, point, canvas) == 5 * n + 9
        assert [runs(f"atomic_add{n}"), *(runs(f"add{n + i}") for i in (1, 2, 3, 4))] == [1] * 5
    assert Entry.objects.count() == 2
    assert killed_at(site, "after store", replacing.s(1, "chain")) == 101
    assert [runs(name) for name in ("replacing-chain", "add60", "add40")] == [2, 1, 1]
    assert (killed_at(site, "before mark_as_done", add.s(1, 2)), runs("add2")) == (3, 1)


def test_a_process_killed_around_the_ledgers_count_of_a_chord(site, results):
    site.worker(concurrency=1, prelude=KILL_POINTS)
    for n, point in enumerate(("before record_success", "after close", "after finish")):
        assert killed_at(site, point, chord([add.s(0, n)], add.s(n + 10))) == 2 * n + 10
        assert (runs(f"add{n}"), runs(f"add{n + 10}"), Chord.objects.count()) == (1, 1, 0)


def test_a_process_killed_around_the_backends_count_of_a_chord(site, backend):
    site.worker(concurrency=1, prelude=KILL_POINTS)
    for n, point in enumerate(("before mark_as_done", "after mark_as_done")):
        canvas = chord([add.s(0, n), plain_add.s(0, 5)], add.s(n + 10))
        assert killed_at(site, point, canvas) == 2 * n + 15
        assert (runs(f"add{n}"), runs(f"add{n + 10}")) == (1, 1)


def test_replacements_and_a_lost_message(site, backend):
    lost = chain(add.s(0, 1), add.s(2))()
    site.broker.flush()
    site.worker()
    sent = [(lost, 3)]
    for kind in ("task", "plain", "chain", "group"):
        sent.append((replacing.delay(1, kind), [61, 40] if kind == "group" else 101))
        sent.append((chain(add.s(0, 1), replacing.s(kind), add.s(2))(), 103))
        if kind != "group":
            for other in (add, plain_add):
                sent.append((chord([replacing.s(1, kind), other.s(0, 5)], add.s(3))(), 109))
    assert [get(result) for result, _ in sent] == [value for _, value in sent]
    all_ended()
    assert set(Job.objects.values_list("state", flat=True)) == {"succeeded"}


def test_a_duplicate_in_a_canvas_takes_the_first_outcome(site, backend):
    site.worker()
    first = keyed_add.delay(0, 1, "wait:go")
    while_running = chain(keyed_add.s(0, 1, "wait:go"), add.s(2))()
    twice = chord([keyed_add.s(0, 1, "wait:go"), keyed_add.s(0, 1, "wait:go")], add.s(3))()
    keyed_add.delay(0, 4, "wait:go+fail")
    failing = chain(keyed_add.s(0, 4, "wait:go+fail"), add.s(5))()
    site.open_gate("go")
    assert (get(first), get(while_running), get(twice)) == (1, 3, 5)
    assert get(chain(add.s(0, 0), keyed_add.s(1, "wait:go"))()) == 1
    with pytest.raises(ValueError, match="boom"):
        get(failing)
    assert (runs("keyed_add1"), runs("keyed_add4"), runs("add5")) == (1, 3, 0)
