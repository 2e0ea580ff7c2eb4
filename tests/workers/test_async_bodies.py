"""``async def`` bodies on each pool."""

import pytest

from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop import coroutines
from tests.project.shop.coroutines import kept_runs, lingers, queries, resumes
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import ended, started


@pytest.fixture(autouse=True)
def known(site):
    site.configure(CELERY_IMPORTS=[coroutines.__name__])


def all_resume(names):
    for result in [resumes.delay(name) for name in names]:
        assert ended(result).result == [1, True]


def has_cleaned_up(name):
    return notes("end", name) and Entry.objects.filter(name=f"{name} cleaned up").exists()


@pytest.mark.in_turn("pool", ["solo", "threads"])
def test_pools_without_time_limits(site, pool):
    site.worker("-P", pool)
    all_resume("abc")


def test_prefork_and_its_time_limits(site):
    site.worker()
    all_resume("ab")
    caught = lingers.apply_async(["caught", True], soft_time_limit=0.5)
    raised = lingers.apply_async(["raised"], soft_time_limit=0.5)
    assert ended(caught).result == "caught"
    row = ended(raised, "gave_up")
    assert row.error.startswith("SoftTimeLimitExceeded") and "lingers" in row.history[0].traceback
    assert has_cleaned_up("caught") and has_cleaned_up("raised")
    killed = lingers.apply_async(["killed"], time_limit=0.5)
    assert "TimeLimitExceeded" in ended(killed, "gave_up").error


def test_gevent_runs_loops_beside_sync_bodies_and_stops_them(site):
    site.worker("-P", "gevent", concurrency=8)
    lost = lingers.delay("lost")
    started("lost")
    late = lingers.apply_async(["late"], time_limit=1)
    ended(queries.delay())
    all_resume("abcdef")
    assert "TimeLimitExceeded" in ended(late, "gave_up").error and has_cleaned_up("late")

    Job.objects.filter(id=lost.id).update(token="0" * 32)
    wait_for(lambda: has_cleaned_up("lost"))
    assert ended(kept_runs.delay()).result < 10, "of 20 that have ended"
