"""`current_job()` in direct and eager calls, and through Celery's own retries."""

import pytest

from celery_reliable import current_job, send_event
from celery_reliable.models import Step
from celery_reliable.testing import drain
from tests.project.shop.models import Entry

from .helpers import as_body, autoretried, given, given_atomically, noting, run


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("value", [None, 1])
def test_autoretry_runs_no_step_again(db, eager, value):
    result = autoretried.apply((value,)) if eager else autoretried.delay(value)
    drain(skip_waits=True)
    assert (type(result.result), Entry.objects.count()) == (KeyError if value else TypeError, 1)


def test_there_is_no_current_job_outside_a_body():
    with pytest.raises(RuntimeError, match="body of a reliable task"):
        current_job()


def test_a_direct_call_has_a_job_of_its_own_in_memory(db):
    def inner(current):
        current.sleep("a", "1d")
        current.progress(1)
        return [current.step("a", lambda: "inner"), current.wait_for("sent"), current.id]

    def outer(current):
        with as_body(inner):
            return [current.step("a", lambda: "outer"), *given(), current_job().id]

    send_event("sent", 5)
    row = run(outer, skip_waits=False)
    assert row.result[:3] == ["outer", "inner", 5] and row.result[3] != row.result[4] == row.id
    assert (row.steps.count(), row.progress) == (1, None)
    with as_body(lambda current: current.wait_for("never")), pytest.raises(TimeoutError):
        given()


@pytest.mark.parametrize(("task", "runs"), [(given, 1), (given_atomically, 2)])
def test_eager_attempts_share_the_steps_that_were_not_rolled_back(db, task, runs):
    ran = []

    def body(current):
        current.step("a", noting(ran, "a"))
        assert current.attempt == 2

    with as_body(body):
        assert (task.apply().state, len(ran), Step.objects.count()) == ("SUCCESS", runs, 0)


@pytest.mark.parametrize("throw", [True, False])
def test_eager_attempts_go_on_through_errors_and_retries(db, monkeypatch, throw):
    def body(current):
        seen.append(current.attempt), current.step("a", noting(seen, "a"))
        if seen == [1, "a"]:
            raise KeyError
        return given.retry(throw=throw) if seen == [1, "a", 2] else None

    seen = []
    monkeypatch.setattr(given, "on_retry", lambda *_: autoretried.apply((1,)))
    with as_body(body):
        assert (given.apply().state, seen) == ("SUCCESS", [1, "a", 2, 3])
