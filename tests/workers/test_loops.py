"""`iterate` and `should_stop`, through deploys, kills and changing rows."""

import signal

from celery_reliable import operations
from celery_reliable.models import Phase
from tests.harness.waiting import wait_for
from tests.project.shop import resumable
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import ended, job, outcomes, runs

from .resuming import noted, on, reached, start


def add_rows(numbers):
    """Each is named after its key."""
    Entry.objects.bulk_create(Entry(pk=n, name=str(n)) for n in numbers)


def items(name):
    return list(map(int, noted("item", name)))


def test_a_warm_shutdown_ends_a_loop_within_one_item_on_every_pool(site):
    rows = list(range(10, 4010, 10))
    add_rows(rows)
    stops = {"prefork": 1200, "threads": 1250, "gevent": 2500, "solo": 3990}
    result = resumable.until_stopping.delay("a", [str(stop) for stop in stops.values()])
    for pool, stop in stops.items():
        worker = start(site, pool, concurrency=1)
        wait_for(lambda: stop in items("a"))  # noqa: B023
        assert worker.stop() == 0
        done, row = [n for n in rows if n <= stop], job(result)
        assert (items("a"), row.progress.done) == (done, len(done)), pool
        assert (row.state, row.attempts, outcomes(row)[-1]) == ("pending", 0, "handed_back"), pool
        # The row that is its place goes, with the next. One comes behind it, and one ahead.
        Entry.objects.filter(pk__in=[stop, stop + 10]).delete()
        add_rows([stop - 1, stop + 1])
        rows = sorted({*rows, stop + 1} - {stop + 10})
    start(site, "solo")
    row = ended(result)
    assert (items("a"), row.attempts, row.progress[:2]) == (rows, 1, (len(rows), len(rows)))


def test_a_cold_shutdown_tells_a_loop_that_it_cannot_stop(site):
    add_rows(range(1, 4))
    result = resumable.until_stopping.delay("a", ["2"])
    worker = start(site, "threads")
    wait_for(lambda: 2 in items("a"))
    worker.stop(signal.SIGQUIT, timeout=30)
    assert (items("a"), outcomes(result), job(result).progress.done) == ([1, 2], ["handed_back"], 2)


@on("postgresql prefork", "mariadb threads")
def test_a_kill_repeats_only_the_items_since_the_last_save(site, pool):
    add_rows(rows := range(10, 3010, 10))
    first = start(site, pool)
    # A place is saved after a second, so after the slow item at the latest.
    result = resumable.iterating_once.delay("a", {"1500": "sleep:1", "1550": "wait"})
    reached("a", "1550")
    first.kill()
    before = items("a")
    Entry.objects.filter(pk__in=[10, 1500, 2000]).delete()
    add_rows([5, 2005, 9000])  # it ends at the key that was last when it began
    start(site, "solo")
    row = ended(result)
    after = items("a")[len(before) :]
    assert before == [n for n in rows if n <= 1550]
    assert 1500 < after[0] <= 1550
    assert after == sorted(n for n in {*rows, 2005} - {2000} if n >= after[0])
    assert (outcomes(row), row.attempts) == (["crashed", "succeeded"], 1)


@on("postgresql prefork")
def test_a_loop_ends_when_it_cannot_get_further_or_is_cancelled(site, pool):
    add_rows(range(1, 201))
    start(site, pool, concurrency=4)
    crashing = resumable.iterating.delay("crashing", {"3": "sleep:1", "4": "crash!"})
    failing = resumable.iterating.delay("failing", {"4": "fail!"})
    unordered = resumable.iterating.delay("unordered", order="name")
    # The worker relies on its claim for half a second.
    cancelled = resumable.iterating.delay("cancelled", {"2": "wait+sleep:0.5"})
    polling = resumable.until_stopped.delay("polling")

    reached("cancelled", "2"), wait_for(lambda: notes("going"))
    operations.cancel(cancelled.id), operations.cancel(polling.id)
    site.open_gate("cancelled")
    wait_for(lambda: job(cancelled).phase == job(polling).phase == Phase.CANCELLED)
    assert (items("cancelled"), noted("stopped", "polling", "told")) == ([1, 2], [True])
    operations.retry(cancelled.id)
    assert (ended(cancelled).progress.done, items("cancelled")) == (200, list(range(1, 201)))

    row = ended(crashing, "gave_up")  # its first crash came after progress, and was free
    assert (row.reason, row.attempts, items("crashing")) == ("crashed", 3, [1, 2, 3, 4, 4, 4, 4])
    row = ended(failing, "gave_up")
    assert (row.reason, items("failing")) == ("exhausted", [1, 2, 3, 4, 4, 4])
    assert "this queryset is ordered by name" in ended(unordered, "gave_up").error
    assert (runs("unordered"), items("unordered")) == (1, [])
