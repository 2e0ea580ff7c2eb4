"""Chains, groups, chords, links and replacements, across retries, crashes and lost messages."""

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError
from django.db import transaction

from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop.journal import notes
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
from tests.site import all_ended, ended, get, job, runs, started


def doomed_worker(site, target, when="before"):
    """A worker that is killed whole at its first call of `target`.

    It has one slot. A second could start another job in time to be killed too, and run it twice.
    """
    module, _, name = target.rpartition(":")
    prelude = f"""
from celery import signals
@signals.worker_process_init.connect(weak=False)
def arm(**_):
    import os
    from tests.project.shop.journal import first_time
    *path, name = {name!r}.split(".")
    module = __import__({module!r}, fromlist="x")
    owner = getattr(module, path[0]) if path else module
    original = getattr(owner, name)
    def fatal(*args, **kwargs):
        if not first_time("killed"):
            return original(*args, **kwargs)
        if {when!r} == "after":
            original(*args, **kwargs)
        os.killpg(0, 9)
    setattr(owner, name, fatal)
"""
    return site.worker(concurrency=1, prelude=prelude)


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


def test_links_and_chains_need_no_result_backend(site):
    site.worker()
    add.apply_async((0, 1), link=[add.s(2), plain_add.s(3), add.s(4) | add.s(5)])
    for name in ("add2", "plain_add3", "add5"):
        started(name)


def test_errbacks_and_on_failure_fire_at_the_give_up_only(site, backend):
    site.worker()
    errbacks = [errback.s(), add.si(0, 1)]
    recovers = work.apply_async(("recovers", "fail die ok"), link_error=errbacks)
    fails = work.apply_async(("fails", "fail"), link_error=errbacks)
    crashes = work.apply_async(("crashes", "die"), link_error=errback.s())
    ended(recovers), ended(fails, "gave_up"), ended(crashes, "gave_up")
    all_ended()
    wait_for(lambda: notes("on_failure", fails.id))  # Celery calls it after the job has ended
    expected = {fails.id: "ValueError", crashes.id: "WorkerLostError"}
    for event in ("errback", "on_failure"):
        assert sorted((n["name"], n["error"]) for n in notes(event)) == sorted(expected.items())
    assert runs("add1") == 1


def test_a_chain_fails_where_a_step_gives_up(site, backend):
    site.worker()
    result = chain(add.s(0, 1, "fail"), add.s(2))()
    with pytest.raises(ValueError, match="boom"):
        get(result)
    assert runs("add2") == 0


def test_a_chain_fails_if_its_next_step_cannot_be_called(site, backend):
    site.worker()
    with pytest.raises(TypeError):
        get(chain(add.s(0, 1), add.s(2, "ok", "too many"))())
    all_ended()


@pytest.mark.parametrize("script", ["die", "fail"])
def test_a_chord_fails_when_a_member_gives_up(site, backend, script):
    site.worker()
    result = chord([add.s(0, 1), add.s(0, 2, script)], add.s(3))()
    wait_for(lambda: result.state == "FAILURE")
    assert isinstance(result.result, ChordError)
    assert runs("add3") == 0


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_worker_killed_around_sending_the_next_step(site, backend, when):
    first = doomed_worker(site, "celery_reliable.follow_ups.continuations:successors", when)
    step = atomic_add.s(0, 1, "write").set(link=add.s(7))
    result = (step | group(add.s(2), add.s(3)) | add.s(4))()
    first.popen.wait(30)
    assert job(result.parent.parent).state == "succeeded"
    site.worker()
    assert get(result) == 11
    all_ended()
    assert [runs(name) for name in ("atomic_add1", "add2", "add3", "add4", "add7")] == [1] * 5
    assert Entry.objects.count() == 1


@pytest.mark.parametrize(
    ("target", "when"),
    [
        ("celery.backends.base:Backend.mark_as_done", "before"),
        ("celery.backends.base:Backend.mark_as_done", "after"),
        ("celery_reliable.enqueue.enqueuing:enqueue", "before"),
    ],
)
def test_a_worker_killed_around_counting_a_chord_part(site, backend, target, when):
    first = doomed_worker(site, target, when)
    result = chord([add.s(0, 1), add.s(0, 2, "sleep:0.5")], add.s(3))()
    first.popen.wait(30)
    site.worker()
    assert get(result) == 6
    all_ended()
    assert [runs(f"add{n}") for n in (1, 3)] == [1, 1]


def test_a_worker_killed_before_storing_a_result(site, results):
    first = doomed_worker(site, "celery.backends.base:Backend.mark_as_done")
    result = add.delay(1, 2)
    first.popen.wait(30)
    assert (job(result).state, result.state) == ("succeeded", "PENDING")
    site.worker()
    assert (get(result), runs("add2")) == (3, 1)


def test_a_chain_survives_a_lost_message(site, backend):
    result = chain(add.s(0, 1), add.s(2))()
    site.broker.flush()
    site.worker()
    assert get(result) == 3


@pytest.mark.parametrize("kind", ["task", "plain", "chain", "group"])
def test_replace(site, backend, kind):
    site.worker()
    alone = replacing.delay(1, kind)
    assert get(alone) == ([61, 40] if kind == "group" else 101)
    assert get(chain(add.s(0, 1), replacing.s(kind), add.s(2))()) == 103
    if kind != "group":
        assert get(chord([replacing.s(1, kind), add.s(0, 5)], add.s(3))()) == 109
    all_ended()
    assert set(Job.objects.values_list("state", flat=True)) == {"succeeded"}


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_worker_killed_around_sending_a_replacement(site, backend, when):
    first = doomed_worker(site, "celery_reliable.follow_ups.running:FollowUpRun._send", when)
    result = replacing.delay(1, "chain")
    first.popen.wait(30)
    site.worker()
    assert get(result) == 101
    assert [runs(name) for name in ("replacing-chain", "add60", "add40")] == [1, 1, 1]


def test_a_duplicate_in_a_canvas_takes_the_first_outcome(site, backend):
    site.worker()
    first = keyed_add.delay(0, 1, "wait:go")
    while_running = chain(keyed_add.s(0, 1, "wait:go"), add.s(2))()
    twice = chord([keyed_add.s(0, 1, "wait:go"), keyed_add.s(0, 1, "wait:go")], add.s(3))()
    site.open_gate("go")
    assert (get(first), get(while_running), get(twice)) == (1, 3, 5)
    assert get(chain(add.s(0, 0), keyed_add.s(1, "wait:go"))()) == 1
    assert runs("keyed_add1") == 1


def test_a_duplicate_in_a_canvas_fails_with_the_first(site, backend):
    site.worker()
    keyed_add.delay(0, 1, "wait:go+fail")
    result = chain(keyed_add.s(0, 1, "wait:go+fail"), add.s(2))()
    site.open_gate("go")
    with pytest.raises(ValueError, match="boom"):
        get(result)
    assert (runs("keyed_add1"), runs("add2")) == (3, 0)


def test_a_canvas_in_a_transaction_that_rolls_back_runs_nothing(site, backend):
    site.worker(concurrency=1)
    with pytest.raises(RuntimeError), transaction.atomic():
        chain(add.s(0, 1), add.s(2))()
        chord([add.s(0, 3), add.s(0, 4)], add.s(5))()
        raise RuntimeError
    with transaction.atomic():
        kept = chord([add.s(0, 6), add.s(0, 7)], add.s(8))()
    assert get(kept) == 21
    assert sorted(run["name"] for run in notes("start")) == ["add6", "add7", "add8"]
