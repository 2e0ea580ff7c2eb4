"""Chords of reliable tasks, which the ledger counts."""

import inspect
import threading
from contextlib import contextmanager

import pytest
from celery import chord, group, shared_task
from celery.exceptions import ChordError
from django.db import connection, transaction
from django_celery_results.backends import DatabaseBackend
from kombu.exceptions import OperationalError

from celery_reliable import AtomicTask, operations, reliable_task, testing
from celery_reliable.follow_ups import chords as counting
from celery_reliable.ledger import chords
from celery_reliable.models import Chord, Job, Member
from tests.project.shop import habits
from tests.project.shop.journal import first_time, is_open, note, notes, open_gate
from tests.project.shop.tasks import add, echo, errback, plain_add, posting, replacing, work
from tests.site import fail_once, job, runs

from .helpers import drain, names


@reliable_task(name="counted.collect", backoff=[])
def collect(values, name="callback"):
    note("collected", name, values=values)
    return values


@reliable_task(name="counted.needing", backoff=[])
def needing(value, gate):
    if not is_open(gate):
        raise ConnectionError(gate)
    return value


@reliable_task(name="counted.growing", bind=True)
def growing(self, extra):
    self.add_to_chord(self.app.signature(extra))
    return "first"


@reliable_task(name="counted.growing_atomically", bind=True, base=AtomicTask, backoff=[0])
def growing_atomically(self):
    self.add_to_chord(plain_add.s(0, 2))
    if first_time("growing"):
        raise ValueError("undone")
    return "first"


@reliable_task(name="counted.growing_twice", bind=True, backoff=[60])
def growing_twice(self):
    self.add_to_chord(add.s(0, 2).set(task_id="added"))
    if first_time("growing"):
        raise ValueError("again")
    return "first"


@shared_task(name="counted.plain_padded")
def plain_padded(size):
    return "x" * size


@reliable_task(name="counted.signing_in", secret_args=["password"], backoff=[])
def signing_in(password, fails=False):
    if fails:
        raise ValueError(f"{password} is wrong")
    return password


def collected(name="callback"):
    return [each["values"] for each in notes("collected", name)]


def nothing_is_left():
    return not (Chord.objects.exists() or Member.objects.exists() or Job.objects.unsettled())


def mend(gate):
    """Retry the job that gave up for want of this gate."""
    open_gate(gate)
    operations.retry(Job.objects.get(state="gave_up", error__endswith=gate).id)


SHAPES = {
    "flat": (lambda m: chord([echo.s(1), m], collect.s()), [1, 2]),
    "alone": (lambda m: chord([m], collect.s()), [2]),
    "mid-chain": (lambda m: chord([echo.s(1), m | echo.s() | add.s(5)], collect.s()), [1, 7]),
    "in a chain": (lambda m: echo.s(1) | group(echo.s(), m) | echo.s() | collect.s(), [1, 2]),
    "nested": (lambda m: chord([chord([echo.s(1), m], add.s(4)), echo.s(3)], collect.s()), [7, 3]),
    "nested in a chain": (
        lambda m: chord([echo.s(1) | group(echo.s(), m) | add.s(4), echo.s(3)], collect.s()),
        [7, 3],
    ),
    "before a nested chord": (
        lambda m: chord([m | group(echo.s(), add.s(1)) | add.s(4), echo.s(3)], collect.s()),
        [9, 3],
    ),
    "nested group": (lambda m: chord([group(echo.s(2), m), echo.s(3)], collect.s()), [2, 2, 3]),
    "two in a row": (
        lambda m: group(echo.s(1), m) | add.s(0) | group(add.s(1), add.s(2)) | collect.s(),
        [4, 5],
    ),
    "group as callback": (lambda m: chord([echo.s(1), m], group(collect.s(), add.s(1))), [1, 2]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_no_result_backend_is_needed(db, shape):
    db.configure(CELERY_RESULT_BACKEND=None)
    build, expected = SHAPES[shape]
    build(echo.si(2)).delay()
    drain()
    assert (collected(), nothing_is_left()) == ([expected], True)


def test_a_next_step_may_start_the_first_chord_of_a_process(monkeypatch):
    monkeypatch.setattr(DatabaseBackend, "apply_chord", inspect.unwrap(DatabaseBackend.apply_chord))
    (echo.s(1) | group(echo.s(), add.s(1)) | collect.s()).delay()
    drain()
    assert collected() == [[1, 2]]


@pytest.mark.parametrize("backend_url", ["django-db", None])
@pytest.mark.parametrize("shape", SHAPES)
def test_retrying_the_member_that_failed_sends_the_callback(db, shape, backend_url):
    db.configure(CELERY_RESULT_BACKEND=backend_url)
    build, expected = SHAPES[shape]
    result = build(needing.si(2, "a")).delay()
    drain()
    assert (collected(), Job.objects.unsettled().exists()) == ([], False)
    assert not Chord.objects.filter(failed_at=None).exists()
    mend("a")
    if backend_url and hasattr(result, "state"):
        assert db.app.AsyncResult(result.id).state == "PENDING"
    drain()
    assert (collected(), nothing_is_left()) == ([expected], True)
    if backend_url:
        assert result.successful()


@pytest.mark.databases
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_callback_waits_for_both_members_that_failed(db, order):
    inner = chord([needing.s(1, "a"), needing.s(2, "b")], add.s(4))
    result = chord([inner, echo.s(3)], collect.s())()
    for gate in order:
        drain()
        assert (collected(), db.app.AsyncResult(result.id).state) == ([], "FAILURE")
        mend(gate)
    drain()
    assert (collected(), result.result, nothing_is_left()) == ([[7, 3]], [7, 3], True)


def test_a_cancelled_member_fails_the_chord_until_it_is_retried(db):
    result = chord([echo.s(1), echo.s(2).set(task_id="member")], collect.s())()
    operations.cancel("member")
    drain()
    assert isinstance(db.app.AsyncResult(result.id).result, ChordError)
    operations.retry("member")
    assert result.state == "PENDING"
    drain()
    assert (collected(), nothing_is_left()) == ([[1, 2]], True)


@pytest.mark.parametrize("how", ["mid-chain", "nested", "cancelled"])
def test_a_chord_fails_only_after_its_member_has_its_state(monkeypatch, how):
    """``get()`` raises the member's own error if that is stored, and else the chord's."""
    step = needing.si(2, "a").set(task_id="step")
    member = {"mid-chain": step | echo.s(), "nested": chord([step], echo.s()), "cancelled": step}
    result = chord([member[how]], collect.s())()
    fail, seen = DatabaseBackend.fail_from_current_stack, []

    def look_first(backend, task_id, exc):
        if task_id == result.id:
            seen.extend(backend.get_state(each.id) for each in result.parent)
        return fail(backend, task_id, exc)

    monkeypatch.setattr(DatabaseBackend, "fail_from_current_stack", look_first)
    if how == "cancelled":
        operations.cancel("step")
    drain()
    assert seen == ["REVOKED" if how == "cancelled" else "FAILURE"]


def test_a_member_that_stores_no_result_also_takes_its_failure_back(db):
    result = chord([needing.s(1, "a").set(ignore_result=True)], collect.s())()
    drain()
    assert db.app.AsyncResult(result.id).state == "FAILURE"
    mend("a")
    assert result.state == "PENDING"


def test_a_failed_chord_revokes_nothing_that_a_retry_would_send(db, monkeypatch):
    sent = []
    monkeypatch.setattr(db.app.control, "broadcast", lambda name, **_: sent.append(name))
    chord([needing.s(1, "a")], group(plain_add.s(1), echo.s() | echo.s()))()
    drain()
    assert (Chord.objects.get().failed_at is not None, sent) == (True, [])


def test_errbacks_hear_of_each_failure_once_though_the_backend_is_down(db, monkeypatch):
    callback = collect.s().set(link_error=[errback.s(), work.si("errback")])
    result = chord([needing.s(1, "a").set(task_id="member")], callback)()
    fail_once(monkeypatch, DatabaseBackend, "fail_from_current_stack", OSError("down"))
    drain()
    assert (names("errback"), runs("errback")) == ([result.id], 1)
    operations.retry("member")
    fail_once(monkeypatch, chords, "mark_failed", OperationalError("lost"))
    drain()
    assert runs("errback") == 2


def test_a_stale_follow_up_does_not_fail_a_member_that_was_retried(db, monkeypatch):
    count, calls = counting.count_failure, []
    monkeypatch.setattr(counting, "count_failure", lambda *call: calls.append(call))
    result = chord([needing.s(1, "a")], collect.s())()
    with monkeypatch.context() as patch:  # the request keeps its canvas, as a replay's does
        patch.setattr("celery_reliable.execution.attempt.Attempt._leave_celery_nothing_to_send", id)
        patch.setattr(DatabaseBackend, "on_chord_part_return", lambda *_, **__: None)
        drain()
    mend("a")
    count(*calls[0])
    assert (Member.objects.get().state, result.state) == ("pending", "PENDING")


def test_a_stale_follow_up_sends_no_callback_without_results(db, monkeypatch):
    results = chords.results

    def overtaken(group_id):
        Chord.objects.all().delete()
        return results(group_id)

    monkeypatch.setattr(chords, "results", overtaken)
    with testing.run_immediately():
        chord([add.s(0, 1)], plain_add.s(2))()
    assert runs("plain_add2") == 0


@pytest.mark.in_turn("step", ["record_success", "close", "results", "finish"])
def test_a_crash_in_the_counting_loses_nothing(db, monkeypatch, step):
    chord([add.s(0, 1), add.s(0, 2)], collect.s())()
    fail_once(monkeypatch, chords, step, testing.Crash())
    drain()
    assert (collected(), runs("add1"), runs("add2"), nothing_is_left()) == ([[1, 2]], 1, 1, True)


def test_results_that_are_too_large_together_make_the_callback_give_up():
    result = chord([habits.padded.s(3 * 2**20) for _ in range(3)], collect.s())()
    drain()
    assert (job(result).reason, "MAX_MESSAGE_BYTES" in job(result).error) == ("bad_call", True)
    assert (result.state, nothing_is_left()) == ("FAILURE", True)


def test_a_callback_that_takes_no_results_does_not_mind_their_size(db):
    db.configure(CELERY_RELIABLE_MAX_MESSAGE_BYTES=20_000)
    chord([habits.padded.s(9_000) for _ in range(3)], collect.si("done"))()
    drain()
    assert collected() == ["done"]


def test_a_plain_callback_gets_the_results():
    with testing.run_immediately():
        result = chord([add.s(0, 1), add.s(0, 2)], plain_add.s(3))()
    assert (result.result, runs("plain_add3"), nothing_is_left()) == (6, 1, True)


def test_a_plain_callback_that_cannot_be_called_fails():
    result = chord([add.s(0, 1)], plain_add.s(3, "ok", "too many"))()
    drain()
    assert (type(result.result), nothing_is_left()) == (ChordError, True)


@pytest.mark.parametrize(
    ("kind", "value"), [("plain", 101), ("task", 101), ("chain", 101), ("group", [61, 40])]
)
def test_a_member_may_be_replaced(kind, value):
    with testing.run_immediately():
        chord([replacing.s(1, kind), echo.s(5)], collect.s())()
    assert (collected(), nothing_is_left()) == ([[value, 5]], True)


@pytest.mark.parametrize("extra", [add.s(0, 2), plain_add.s(0, 2), add.s(0, 1) | add.s(1)], ids=str)
def test_add_to_chord(extra):
    with testing.run_immediately():
        chord([growing.s(extra), echo.s(5)], collect.s())()
    assert (collected(), nothing_is_left()) == ([["first", 5, 2]], True)


@pytest.mark.parametrize("member", [growing_atomically, growing_twice], ids=["atomic", "same id"])
def test_a_member_that_two_attempts_add_counts_once(member):
    with testing.run_immediately():
        chord([member.s()], collect.s())()
    assert (collected(), runs("add2") + runs("plain_add2")) == ([["first", 2]], 1)


def test_a_plain_replacement_whose_result_is_too_large_fails_the_chord(db):
    db.configure(CELERY_RELIABLE_MAX_MESSAGE_BYTES=20_000)
    with testing.run_immediately():
        result = chord([posting.s(1, plain_padded.si(30_000))], collect.s())()
    assert "MAX_MESSAGE_BYTES" in str(result.result)


def test_no_result_is_kept_for_a_callback_that_takes_none():
    chord([signing_in.s("hunter2-hunter2"), needing.s(1, "a")], echo.si())()
    drain()
    assert Member.objects.get(state="succeeded").result is None


@pytest.mark.databases
def test_a_chord_rolls_back_with_its_transaction():
    with pytest.raises(RuntimeError), transaction.atomic():
        chord([echo.s(1), chord([echo.s(2)], echo.s())], collect.s())()
        (echo.s(1) | echo.s()).delay()
        assert Chord.objects.count() == 2
        raise RuntimeError
    assert (Job.objects.exists(), nothing_is_left()) == (False, True)


def test_a_members_row_keeps_no_secret_of_an_error_and_goes_with_its_chord():
    chord([signing_in.s("hunter2-hunter2")], echo.si())()
    drain()
    assert nothing_is_left()
    result = chord([signing_in.s("hunter2-hunter2", fails=True)], echo.si())()
    drain()
    assert "hunter2" not in f"{bytes(Member.objects.get().result)} {result.result!r}"


@contextmanager
def in_thread(function):
    def run():
        try:
            function()
        finally:
            connection.close()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def test_only_the_last_member_needs_the_chords_row(db):
    members = [echo.s(n) for n in range(5)]
    chord([*members, echo.s(5).set(countdown=60)], collect.s())()
    other = db.database.connect(connection.settings_dict["NAME"])
    with other, other.transaction(), connection.cursor() as cursor:
        other.execute("SELECT 1 FROM celery_reliable_chord FOR UPDATE")
        cursor.execute("SET lock_timeout = '1s'")
        testing.drain()
        assert Member.objects.filter(state="succeeded").count() == 5
        assert Job.objects.unsettled().count() == 1
    drain()
    assert collected() == [list(range(6))]


@pytest.mark.databases("postgresql", "mariadb")
def test_of_two_last_members_only_one_sends_the_callback():
    for group_id in map(str, range(10)):
        chords.start(chords.NewChord(group_id, ["a", "b"]))
        barrier, closers = threading.Barrier(2, timeout=30), []

        def end(member, group_id=group_id, barrier=barrier, closers=closers):
            chords.record_success(group_id, member, b"")
            barrier.wait()  # so that each finds nobody left to wait for
            if chords.close(group_id, member):
                closers.append(member)

        with in_thread(lambda: end("a")):
            end("b")
        assert len(closers) == 1
        with transaction.atomic():
            assert [chords.finish(group_id, closers[0]) for _ in "12"] == [True, False]


def test_a_member_stays_counted_if_its_worker_outlives_a_crash_of_the_database(db, monkeypatch):
    record = chords.record_success

    def record_then_crash(*member):
        monkeypatch.undo()
        is_waiting = record(*member)
        with db.database.down():
            connection.close()
        return is_waiting

    chord([add.s(1, 1), add.s(2, 2)], collect.s()).delay()
    monkeypatch.setattr(chords, "record_success", record_then_crash)
    drain()
    assert collected() == [[2, 4]]
