"""Pure rules of the worker, on seeded inputs."""

import random
from itertools import product
from types import SimpleNamespace

import pytest

from celery_reliable.ledger.claims import ClaimRequest
from celery_reliable.policy import pace
from celery_reliable.policy.deaths import Death
from celery_reliable.policy.nesting import MAX_DEPTH, require_shallow
from celery_reliable.worker.holdings import Holding, Holdings, Notice, Offer


@pytest.mark.parametrize("seed", range(5))
def test_no_more_is_claimed_ahead_than_will_soon_start(seed):
    rng, measured, now, starts = random.Random(seed), pace.Pace(), 0.0, []
    for _ in range(2000):
        now += rng.choice((0.0005, 0.002, 0.02, rng.random() ** 8))
        measured.started(now), starts.append(now)
        recent = sum(at >= now - pace.WINDOW for at in starts[-300:])
        assert measured.allowance(now) == int(recent * pace.HORIZON / pace.WINDOW)
    assert measured.allowance(now + pace.WINDOW + 0.001) == 0


def test_one_slow_or_failed_body_makes_a_task_long():
    for seconds, succeeded in ((pace.SHORT, True), (0, False)):
        measured = pace.Pace()
        for _ in range(pace.STREAK):
            assert not measured.is_short("a")
            measured.ended("a", 0.001, succeeded=True)
        assert (measured.is_short("a"), measured.is_short("b")) == (True, False)
        measured.ended("a", seconds, succeeded=succeeded)
        assert not measured.is_short("a")


def test_only_the_first_death_of_a_job_that_may_run_twice_is_ever_free():
    flags = (False, True)
    free = [each for each in product((1, 2, 3), flags, flags, flags) if not Death(*each).is_charged]
    assert free == [(1, False, True, False), (1, True, False, False), (1, True, True, False)]


@pytest.mark.parametrize("seed", range(20))
def test_the_depth_of_any_mix_of_containers(seed):
    rng, value = random.Random(seed), "leaf"
    wraps = (lambda v: [1, v], lambda v: (v, []), lambda v: {"a": v, "b": {}}, lambda v: [v, v])
    for _ in range(MAX_DEPTH - 1):
        value = rng.choice(wraps[:1] if value == "leaf" else wraps)(value)
    require_shallow("t", ([value],), {})
    with pytest.raises(ValueError, match="nested more than"):
        require_shallow("t", (), {"a": [[value]]})


def test_a_cycle_is_left_to_the_serializer():
    cycle = []
    cycle.append(cycle)
    assert require_shallow("t", (cycle,), {}) is None


@pytest.mark.parametrize("start_by", [2.0, 0.5], ids=["in time", "too late"])
@pytest.mark.parametrize("told_first", [True, False])
def test_an_offer_is_either_started_or_withdrawn(told_first, start_by):
    class Request(SimpleNamespace): ...

    request, holdings, pipe = Request(task=SimpleNamespace(name="t")), Holdings(), []
    holdings.unread = lambda: [pipe.pop() for _ in pipe[:]]
    holdings.add(holding := Holding(request, ClaimRequest("id", 0, "token", "w", 1), {}))
    holdings.set_offer(holding, Offer(object(), "token", start_by))
    started = (Notice.STARTED, "token", 1.0, "token", 7)
    pipe += [started] * told_first
    withdrawn = holdings.withdraw(holding)
    pipe.append(started)
    starts = told_first and start_by > started[2]
    assert (withdrawn, holdings.started()) == ((False, [holding]) if starts else (True, []))
