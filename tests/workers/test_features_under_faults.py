"""Celery's features on jobs that each lose messages, fail and crash on their way."""

from datetime import timedelta

import pytest
from celery import chord, group
from celery.exceptions import ChordError

from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.project.shop.tasks import add, atomic_add, errback, keyed_add, plain_add, replacing
from tests.site import all_ended, ended, foreign, get, job, outcomes, runs, started

#: The first two of a job's three attempts. A test adds the last.
ROUGH = "fail die "

LOSSY = """
from collections import Counter
from celery import signals
@signals.worker_init.connect(weak=False)
def arm(**_):
    from celery_reliable.worker import receiving
    from tests.project.shop.journal import note
    strategy, arrivals = receiving.strategy, Counter()
    def lossy(task, app, consumer, **options):
        receive = strategy(task, app, consumer, **options)
        def maybe(message, *rest):
            job_id = message.headers["id"]
            arrivals[job_id] += 1
            if arrivals[job_id] in (1, 3) and receiving.mark_of(message):
                message.ack()
                note("lost", job_id)
            else:
                receive(message, *rest)
        return maybe
    receiving.strategy = lossy
"""


def lossy_worker(site, *arguments, **options):
    """It drops each job's first message, and the first one of its second attempt."""
    return site.worker(*arguments, prelude=LOSSY, **options)


def went_through_it_all(result):
    return notes("lost", result.id) and outcomes(result)[:2] == ["failed", "crashed"]


def test_results(site, backend):
    site.configure(CELERY_TASK_TRACK_STARTED=True)
    lossy_worker(site)
    tracked = tasks.work.delay("tracked", ROUGH + "wait:first+progress+wait:second")
    failed, quiet = (
        tasks.work.delay("failed", ROUGH + "other"),
        tasks.quiet.delay("q", ROUGH + "ok"),
    )
    started("tracked", 3)
    assert tracked.state == "STARTED"
    site.open_gate("first")
    wait_for(lambda: tracked.state == "PROGRESS")
    site.open_gate("second")
    assert get(tracked) == "tracked"
    with pytest.raises(KeyError):
        get(failed)
    all_ended()
    assert site.app.backend.get_state(quiet.id) == "PENDING"
    assert all(map(went_through_it_all, (tracked, failed, quiet)))


def test_canvases(site, backend):
    lossy_worker(site)
    header = group(keyed_add.s(2, ROUGH + "ok"), plain_add.s(3), replacing.s("task"))
    first = atomic_add.s(0, 1, "write+fail write+die write").set(link=add.s(7, ROUGH + "ok"))
    nested = (first | header | add.s(4, ROUGH + "ok"))()
    doomed = chord([add.s(0, 5), add.s(0, 6, ROUGH + "fail")], add.s(8))()
    alone = tasks.work.apply_async(("alone", ROUGH + "die"), link_error=[errback.s(), add.si(0, 9)])
    assert get(nested) == 3 + 4 + 101 + 4
    wait_for(lambda: doomed.state == "FAILURE")
    assert isinstance(doomed.result, ChordError)
    all_ended()
    assert went_through_it_all(nested) and went_through_it_all(alone)
    assert [runs(f"add{n}") for n in (4, 7, 8, 9)] == [3, 3, 0, 1]
    assert (Entry.objects.count(), len(notes("errback", alone.id))) == (1, 1)


def test_celerys_own_retry(site):
    lossy_worker(site)
    listed = tasks.celery_style.delay("listed", ROUGH + "fail")
    unlisted = tasks.celery_style.delay("unlisted", ROUGH + "other")
    revised = tasks.counting_down.delay(2, crash_at=1)
    assert ended(listed, "gave_up").reason == "exhausted"
    assert [run["retries"] for run in notes("start", "listed")] == [0, 1, 1, 2]
    assert ended(unlisted, "gave_up").reason == "not_retryable"
    ended(revised)
    assert [run["left"] for run in notes("start", "counting_down")] == [2, 1, 1, 0]
    assert [entry.name for entry in Entry.objects.all()] == ["left0"]
    assert all(map(went_through_it_all, (listed, unlisted, revised)))


def test_ignore_reject_and_a_calls_time_limits(site):
    lossy_worker(site)
    ignored = tasks.work.delay("ignored", ROUGH + "ignore")
    rejected = tasks.work.delay("rejected", ROUGH + "reject")
    hard = tasks.work.apply_async(("hard", ROUGH + "wait"), time_limit=3)
    soft = tasks.work.apply_async(("soft", ROUGH + "wait"), soft_time_limit=3)
    assert ended(ignored).reason == "ignored"
    assert ended(rejected, "gave_up").reason == "requested"
    assert ended(hard, "gave_up").error.startswith("TimeLimitExceeded")
    assert ended(soft, "gave_up").error.startswith("SoftTimeLimitExceeded")
    assert all(map(went_through_it_all, (ignored, rejected, soft)))
    # Celery 5.5 looks for dead children every five seconds, so the limit may name that crash first.
    assert notes("lost", hard.id) and runs("hard") == 3


def test_revoke_and_expires(site, results):
    lossy_worker(site)
    revoked = tasks.keyed.delay("revoked", ROUGH + "wait", key=1)
    expiring = tasks.keyed.apply_async(("expiring", ROUGH + "snooze"), {"key": 2}, expires=3600)
    started("revoked", 3), started("expiring", 3)
    revoked.revoke(terminate=True)
    left = job(expiring).expires_at - job(expiring).enqueued_at
    assert abs(left - timedelta(hours=1)) < timedelta(seconds=5)  # no retry has moved it
    Job.objects.filter(pk=expiring.id).update(expires_at="2020-01-01 00:00Z")
    assert (ended(revoked, "cancelled").reason, revoked.state) == ("revoked", "REVOKED")
    assert (ended(expiring, "gave_up").reason, expiring.state) == ("expired", "FAILURE")
    for key, result in ((1, revoked), (2, expiring)):
        assert not tasks.keyed.delay("again", key=key).duplicate
        assert went_through_it_all(result)


def test_serializers_compression_and_pydantic(site, results, serializer):
    site.configure(CELERY_TASK_COMPRESSION="gzip")
    lossy_worker(site)
    result = tasks.priced.delay({"cents": 2}, "retry die ok")
    assert get(result) == {"cents": 4}
    assert went_through_it_all(result)


def test_a_rate_limit_covers_every_attempt(site):
    lossy_worker(site)
    sent = [tasks.slow_lane.delay(f"n{n}", ROUGH + "ok") for n in range(4)]
    assert all(went_through_it_all(ended(result)) for result in sent)
    times = [run["at"] for run in notes("start")]
    assert times[-1] - times[0] > len(times) - 3


@pytest.mark.brokers("rabbitmq")
def test_quorum_queues(site):
    site.configure(CELERY_TASK_DEFAULT_QUEUE_TYPE="quorum")
    lossy_worker(site)
    assert went_through_it_all(ended(tasks.work.delay("a", ROUGH + "ok")))


@pytest.mark.brokers
def test_an_adopted_message(site):
    foreign(site, f"app.send_task('shop.work', ('a', '{ROUGH}ok'), task_id='A')")
    lossy_worker(site)
    assert went_through_it_all(ended("A"))


@pytest.mark.parametrize("pool", ["threads", "solo", "gevent"])
def test_pools_where_a_crash_takes_the_whole_worker(site, results, pool):
    first = lossy_worker(site, "-P", pool)
    result = tasks.atomic.delay("a", "write+fail write+die write")
    first.popen.wait(60)
    lossy_worker(site, "-P", pool)
    assert (get(result), Entry.objects.count()) == ("a", 1)
    assert went_through_it_all(result)
