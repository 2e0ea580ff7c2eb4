"""Chords that a member ignores, and failed ones that are applied again."""

import threading
from datetime import timedelta

import pytest
from celery import chord, shared_task
from celery.exceptions import Ignore
from django.db import transaction
from django.db.models import F

from celery_reliable import operations, reliable_task, testing
from celery_reliable.ledger import chords, retention
from celery_reliable.models import Chord, Job, Key, Member, Phase
from tests.project.shop.journal import is_open, notes, open_gate
from tests.project.shop.tasks import echo, errback, plain_add, posting
from tests.site import fail_once

from .helpers import drain
from .test_counted_chords import SHAPES, collect, collected, in_thread, needing, nothing_is_left


@reliable_task(name="unfinished.ignoring", idempotency_key="{key}")
def ignoring(key):
    if not is_open("heeded"):
        raise Ignore
    return key


@reliable_task(name="unfinished.reporting", bind=True)
def reporting(self, value):
    self.backend.mark_as_done(self.request.id, value, self.request)
    raise Ignore


@shared_task(name="unfinished.plain_ignoring", bind=True)
def plain_ignoring(self, replacement=None):
    if replacement:
        return self.replace(self.app.signature(replacement))
    raise Ignore


def purge_after(days):
    Member.objects.update(ignored_at=F("ignored_at") - timedelta(days=days))
    Chord.objects.update(failed_at=F("failed_at") - timedelta(days=days))
    list(retention.purge_the_rest())


def failed_once(canvas):
    canvas.freeze()
    canvas.delay(), drain()
    return canvas


@pytest.mark.databases
def test_a_chord_that_a_member_ignores_is_purged_and_one_that_only_waits_is_not():
    for key, shape in enumerate(["mid-chain", "nested in a chain", "before a nested chord"]):
        SHAPES[shape][0](ignoring.si(key)).delay()
    chord([echo.s(1).set(countdown=60)], collect.s())()
    for days, left in ((13, 5), (2, 1)):
        testing.drain()
        purge_after(days)
        assert Chord.objects.count() == left
    drain()
    assert (collected(), nothing_is_left()) == ([[1]], True)


@pytest.mark.in_turn("kind", ["member", "earlier step", "duplicate"])
def test_a_chord_is_purged_though_a_crash_follows_its_members_ignore(monkeypatch, kind):
    if kind == "duplicate":
        ignoring.delay(1)
    SHAPES["mid-chain" if kind == "earlier step" else "flat"][0](ignoring.si(1)).delay()
    fail_once(monkeypatch, chords, "mark_ignored", testing.Crash())
    drain()
    purge_after(15)
    assert (collected(), nothing_is_left()) == ([], True)


def test_a_chord_is_purged_if_a_plain_replacement_ignores_it_but_not_if_that_is_replaced():
    later = echo.si(2).set(countdown=60)
    with testing.run_immediately(skip_waits=False):
        for key, replacement in enumerate([plain_ignoring.si(), plain_ignoring.si(later)]):
            chord([echo.s(1), posting.s(key, replacement)], collect.s())()
    purge_after(15)
    drain()
    assert (collected(), nothing_is_left()) == ([[1, 2]], True)


def test_a_member_that_reports_its_own_result_keeps_its_chords_from_being_purged():
    inner = chord([reporting.s(1), echo.s(2).set(countdown=60)], echo.s())
    chord([inner, echo.s(3)], collect.s())()
    testing.drain()
    purge_after(15)
    drain()
    assert collected() == [[[1, 2], 3]]


def test_a_duplicate_of_a_job_that_raised_ignore_has_no_next_step_either():
    for canvas in (ignoring.s(1), ignoring.s(1) | collect.s(), chord([ignoring.s(1)], collect.s())):
        canvas.delay(), drain()
    purge_after(15)
    assert (collected(), nothing_is_left()) == ([], True)
    assert [each.reason for each in Job.objects.all()] == ["ignored"] * 3


def test_errbacks_hear_of_a_chord_that_is_applied_again_and_fails_again():
    callback = collect.s().set(link_error=[errback.s()])
    failed_once(chord([echo.s(1), needing.s(2, "a")], callback)).delay()
    drain()
    assert len(notes("errback")) == 2


def test_a_chord_that_is_applied_again_outlives_the_record_of_its_failure():
    canvas = failed_once(chord([echo.s(1), needing.s(2, "a")], collect.s()))
    open_gate("a"), canvas.delay()
    assert sum(retention.purge_jobs({Phase.GAVE_UP: -1})) == 1
    purge_after(2)
    drain()
    assert collected() == [[1, 2]]


def test_errbacks_do_not_hear_of_a_second_application_that_succeeds():
    callback = collect.s().set(link_error=[errback.s()])
    canvas = failed_once(chord([needing.s(1, "a"), echo.s(2) | needing.s("a")], callback))
    open_gate("a"), canvas.delay(), drain()
    assert (collected(), len(notes("errback"))) == ([[1, 2]], 1)


def test_a_chord_that_is_applied_again_is_not_purged_for_an_earlier_ignore():
    canvas = failed_once(chord([echo.s(1), ignoring.s(2)], collect.s()))
    Key.objects.update(held=None, look_at=None)
    assert sum(retention.purge_jobs({Phase.SUCCEEDED: -1})) == 2
    Member.objects.update(ignored_at=F("ignored_at") - timedelta(days=15))
    purged = threading.Event()
    with transaction.atomic():
        open_gate("heeded"), canvas.delay()
        with in_thread(lambda: (list(retention.purge_the_rest()), purged.set())):
            assert purged.wait(30), "the purge waits for the caller"
    purge_after(15)
    drain()
    assert collected() == [[1, 2]]


def test_a_chord_that_is_applied_twice_still_waits_for_a_plain_replacement():
    canvas = failed_once(
        chord([echo.s(1), posting.s(1, plain_add.si(1, 1).set(ignore_result=True))], collect.s())
    )
    canvas.delay(), drain()
    assert (collected(), Job.objects.count()) == ([], 2)


AGAIN = {name: SHAPES[name] for name in ("flat", "mid-chain", "nested", "before a nested chord")}
AGAIN["beside a chain and a chord"] = (
    lambda m: chord([echo.s(1) | echo.s(), chord([echo.s(3)], echo.s()), m], collect.s()),
    [1, [3], 2],
)
AGAIN["after its first steps"] = (lambda m: chord([echo.s(1), echo.s(0) | m], collect.s()), [1, 2])


@pytest.mark.parametrize("shape", AGAIN)
def test_a_chord_that_was_purged_may_be_applied_again(db, shape):
    db.configure(CELERY_RESULT_BACKEND=None)
    build, expected = AGAIN[shape]
    canvas = failed_once(build(needing.si(2, "a")))
    operations.delete(Job.objects.get(state="gave_up").id)
    purge_after(2)
    assert nothing_is_left()
    open_gate("a"), canvas.delay(), drain()
    assert (collected(), nothing_is_left()) == ([expected], True)


def test_a_chord_that_is_applied_twice_while_it_runs_makes_no_more_jobs():
    canvas = chord([echo.s(1) | echo.s().set(countdown=60), echo.s(2)], collect.s())
    canvas.freeze()
    canvas.delay(), testing.drain(), canvas.delay(), drain()
    assert (collected(), Job.objects.count(), nothing_is_left()) == ([[1, 2]], 4, True)
