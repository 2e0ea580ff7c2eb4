"""Lost, doubled and early messages, and a broker that goes away."""

import signal
import time

import kombu
import pytest
from django.db import transaction

from celery_reliable.broker import sending
from celery_reliable.broker.publisher import publisher
from celery_reliable.ledger.dispatch import MOST_SENDS, Outgoing
from celery_reliable.models import Job, Lease, Phase, Process
from tests.harness.waiting import free_port, wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import LEASE, all_ended, ended, job, runs, started

pytestmark = pytest.mark.brokers


def send_again(site, result, times=1):
    row = job(result)
    copy = Outgoing(row.id, row.task, row.queue, row.priority, row.message, row.revision)
    sending.publish(site.app, [copy] * times)


def flushed_through(site):
    """Every message that was sent before this call has been dealt with, on a one-slot worker."""
    ended(tasks.echo.delay())


def drop_messages(site, count, queue=None):
    with kombu.Connection(site.broker.url) as connection:
        for _ in range(count):
            wait_for(lambda: connection.default_channel.basic_get(queue or site.queue, no_ack=True))


@pytest.mark.brokers("redis")
def test_a_rolled_back_job_never_runs(site):
    site.worker(concurrency=1)
    with transaction.atomic():
        kept = tasks.work.delay("kept")
        with pytest.raises(RuntimeError), transaction.atomic():
            tasks.work.delay("savepoint")
            raise RuntimeError
    with pytest.raises(RuntimeError), transaction.atomic():
        tasks.work.delay("transaction")
        raise RuntimeError
    ended(kept), flushed_through(site)
    assert [run["name"] for run in notes("start")] == ["kept"]
    assert Job.objects.count() == 2


@pytest.mark.brokers("redis")
def test_a_producer_that_dies_between_commit_and_publish_loses_nothing(site):
    site.worker()
    producer = site.script(
        "with transaction.atomic():\n"
        "    transaction.on_commit(lambda: (note('commit', 'a'), die()))\n"
        "    work.delay('a')"
    )
    assert producer.popen.wait(30) == -signal.SIGKILL
    assert started("a")["at"] - notes("commit")[0]["at"] < 2 * LEASE


@pytest.mark.parametrize("warm", [True, False], ids=["connected", "unconnected"])
@pytest.mark.parametrize("outage", ["down", "frozen"])
def test_delay_does_not_wait_for_a_broker_that_is_away(site, outage, warm):
    sent = [tasks.work.delay("before")] if warm else []
    with getattr(site.broker, outage)():
        began = time.monotonic()
        sent.append(tasks.work.delay("first"))
        first_returned = time.monotonic()
        sent += [tasks.work.delay(f"n{n}") for n in range(20)]
        assert first_returned - began < 3.5  # our timeout is one second, and Celery's is four
        assert time.monotonic() - first_returned < 5  # so they did not each wait for a timeout
    site.worker()
    assert all(ended(result).attempts == 1 for result in sent)
    wait_for(lambda: publisher(site.app).usable)


@pytest.mark.brokers("redis")
@pytest.mark.parametrize("outage", ["down", "frozen"])
def test_delay_does_not_wait_for_a_result_backend_that_is_away(site, results, outage):
    with getattr(results, outage)():
        began = time.monotonic()
        sent = [tasks.work.delay(f"n{n}") for n in range(5)]
        tasks.work.delay("result dropped at once")
        assert time.monotonic() - began < 3.5
    site.worker()
    assert [result.get(timeout=30) for result in sent] == [f"n{n}" for n in range(5)]


def test_a_flushed_broker_loses_nothing(site):
    other = f"{site.queue}-other"
    for n in range(30):
        tasks.work.apply_async((f"n{n}",), queue=(site.queue, other)[n % 2], priority=n % 3 * 3)
    site.broker.flush(site.queue, other)
    site.worker("-Q", f"{site.queue},{other}")
    ready_at = time.time()
    all_ended()
    assert len(notes("start")) == 30
    assert notes("start")[0]["at"] - ready_at < 2 * LEASE


@pytest.mark.parametrize("filler", ["work", "plain"])
def test_lost_jobs_are_sent_again_while_others_keep_the_queue_full(site, filler):
    fill = getattr(tasks, filler)
    lost = [tasks.work.delay(f"lost{n}") for n in range(5)]
    drop_messages(site, 5)
    for _ in range(40):
        fill.delay("filler", "sleep:0.05")
    site.worker(concurrency=1)

    def resent():
        while site.depth() < 30:
            fill.delay("filler", "sleep:0.05")
        return all(runs(f"lost{n}") for n in range(5))

    wait_for(resent)
    assert all(ended(result).attempts == 1 for result in lost)


def test_evidence_on_one_queue_says_nothing_of_another(site):
    idle = f"{site.queue}-idle"
    for n in range(20):
        tasks.work.apply_async((f"waiting{n}",), queue=idle)
    lost = tasks.work.delay("lost")
    drop_messages(site, 1)
    site.worker()
    ended(lost)
    assert site.broker.depth(idle) == 20


def test_a_backlog_is_not_multiplied(site):
    site.configure(CELERY_RELIABLE_LEASE=1, CELERY_TASK_QUEUE_MAX_PRIORITY=9)
    count = 100
    site.worker(concurrency=1), site.worker(concurrency=1)
    with transaction.atomic():  # so that the stamps are much older than the messages
        # One batch: a sweeper rightly takes over from a caller that publishes for half a lease.
        tasks.work.delay_many([(f"slow{n}", "sleep:0.4") for n in range(count // 2)], priority=3)
        time.sleep(1)
    for n in range(count // 2):
        tasks.work.apply_async((f"n{n}", "sleep:0.4"), priority=(0, 3, 6)[n % 3])
    wait_for(lambda: len(notes("start")) >= 50, 60)  # ten leases
    waiting = Job.objects.filter(state="pending")
    assert site.depth() <= waiting.count() * 1.05
    assert waiting.filter(sends__gt=2).count() == 0


def test_prefetched_and_rate_limited_messages_are_not_taken_for_lost(site):
    worker = site.worker("--prefetch-multiplier", "8", concurrency=1)
    sent = [tasks.slow_lane.delay(f"n{n}") for n in range(7)]
    wait_for(lambda: Lease.objects.filter(job_id=sent[-1].id).exists())
    all_ended()
    assert worker.output.count("] received") == 7
    assert notes("start")[-1]["at"] - notes("start")[0]["at"] > 5


def test_messages_that_a_dead_worker_had_prefetched_are_sent_again(site):
    first = site.worker(concurrency=1)
    sent = [tasks.work.delay("head", "wait ok"), *(tasks.work.delay(f"n{n}") for n in range(3))]
    wait_for(lambda: Lease.objects.filter(job_id__isnull=False).count() == 3)
    first.kill()
    site.worker()
    assert [ended(result).attempts for result in sent] == [2, 1, 1, 1]


def test_a_worker_that_stops_returns_what_it_had_prefetched(site):
    site.configure(CELERY_RELIABLE_LEASE="1h")
    worker = site.worker("--prefetch-multiplier", "8", concurrency=1)
    tasks.work.delay("head", "wait")
    started("head")
    tasks.work.delay("job"), tasks.plain.delay("plain")
    wait_for(lambda: worker.output.count("] received") == 3)
    worker.popen.send_signal(signal.SIGTERM)
    wait_for(lambda: "Warm shutdown" in worker.output)
    site.open_gate("head")
    assert worker.popen.wait(60) == 0
    wait_for(lambda: site.depth() + len(notes("start")) == 3)
    site.worker()
    started("job"), started("plain")


@pytest.mark.brokers("redis")
def test_duplicate_messages_change_nothing(site, results):
    site.configure(CELERY_TASK_TRACK_STARTED=True)
    site.worker(concurrency=1)
    early = tasks.work.apply_async(("early",), countdown=3600)
    done, failed = tasks.work.delay("done"), tasks.once.delay("failed", "fail")
    backing_off = tasks.tracked.delay("backing_off", "fail")
    purged = tasks.work.delay("purged")
    purged_row = ended(purged)
    Job.objects.filter(pk=purged.id).delete()
    sending.publish(site.app, [Outgoing(purged.id, "shop.work", site.queue, 0, purged_row.message)])
    for result in (early, done, failed, backing_off):
        send_again(site, result, 5)
    flushed_through(site)
    assert sorted(run["name"] for run in notes("start")) == [
        "backing_off",
        "done",
        "failed",
        "purged",
    ]
    states = [site.app.backend.get_state(r.id) for r in (early, done, failed, backing_off)]
    assert states == ["PENDING", "SUCCESS", "FAILURE", "RETRY"]
    assert len(notes("hook")) == 1


@pytest.mark.brokers("redis")
def test_a_duplicate_that_ends_does_not_take_the_lease_of_the_real_run(site):
    site.worker(concurrency=3)
    result = tasks.work.delay("a", f"sleep:{3 * LEASE}")
    started("a")
    send_again(site, result, 10)
    assert ended(result).attempts == 1


@pytest.mark.brokers("redis")
def test_a_long_wait_is_not_spent_on_the_broker(site):
    site.configure(CELERY_BROKER_TRANSPORT_OPTIONS={"visibility_timeout": 1})
    worker = site.worker()
    result = tasks.work.apply_async(("a",), countdown=4)
    wait_for(Process.objects.exists)
    assert (job(result).phase, site.depth()) == (Phase.WAITING, 0)
    found = ended(result)
    assert (found.started_at - found.enqueued_at).total_seconds() >= 4
    assert (runs("a"), worker.output.count("] received")) == (1, 1)


@pytest.mark.brokers("rabbitmq")
def test_a_deleted_queue_is_declared_again(site):
    site.worker("-Q", f"{site.queue}-elsewhere")
    result = tasks.work.delay("a")
    for _ in range(2):  # the second time, the sweeper remembers having declared it
        with kombu.Connection(site.broker.url) as connection:
            connection.default_channel.queue_delete(site.queue)
        wait_for(lambda: site.depth() == 1)
    assert job(result).state == "pending"


@pytest.mark.brokers("rabbitmq")
@pytest.mark.parametrize(
    "options",
    [{"exchange": "missing", "routing_key": "x"}, {"headers": {"context": "x" * 200_000}}],
    ids=["exchange", "header"],
)
def test_a_message_that_the_broker_refuses_holds_up_no_other_and_gives_up(site, options):
    refused = tasks.work.apply_async(("refused",), countdown=0.01, **options)
    others = [tasks.work.apply_async((f"n{n}",), countdown=0.02) for n in range(5)]
    site.worker()
    assert all(map(ended, others))
    assert "the broker did not take it" in job(refused).error
    Job.objects.filter(pk=refused.id).update(sends=MOST_SENDS)
    assert (ended(refused, "gave_up").reason, len(notes("hook"))) == ("undeliverable", 1)


@pytest.mark.brokers("rabbitmq")
def test_a_queue_that_cannot_be_measured_hides_no_losses_on_others(site):
    with kombu.Connection(site.broker.url) as connection:
        locked = kombu.Queue(f"a-{site.queue}", exclusive=True, channel=connection.default_channel)
        locked.declare()
        tasks.echo.apply_async(queue=locked.name, declare=[])
        lost = tasks.work.delay("lost")
        drop_messages(site, 1)
        site.worker()
        ended(lost)


@pytest.mark.brokers("rabbitmq")
def test_a_refused_login_is_an_outage_and_not_the_messages_fault(site):
    site.configure(CELERY_BROKER_URL=site.broker.url.replace("guest@", "outdated@"))
    result = tasks.work.delay("a")
    assert not publisher(site.app).usable
    assert (job(result).phase, job(result).sends) == (Phase.WAITING, 0)
    site.configure(CELERY_BROKER_URL=site.broker.url)
    site.worker()
    ended(result)


def test_a_large_message_goes_through_the_sweeper(site):
    site.worker()
    sent = [tasks.echo.apply_async((value,), countdown=0.1) for value in (1, "x" * 5 * 2**20, 2)]
    assert all(map(ended, sent))


def test_a_second_broker_address_is_used_when_the_first_is_dead(site):
    dead = site.broker.url.replace(str(site.broker.port), str(free_port()))
    site.configure(CELERY_BROKER_URL=f"{dead};{site.broker.url}")
    tasks.work.delay("first")
    wait_for(lambda: publisher(site.app).usable)
    tasks.work.delay("second")
    assert site.depth() == 1


@pytest.mark.brokers
def test_a_worker_outlives_a_broker_that_dies_while_it_holds_messages(site):
    worker = site.worker("--prefetch-multiplier", "8", concurrency=1)
    results = [tasks.work.delay("head", "wait"), tasks.work.delay("prefetched")]
    tasks.plain.delay("plain")
    started("head")
    wait_for(lambda: worker.output.count("] received") >= 3)
    with site.broker.down():
        wait_for(lambda: "Connection to broker lost" in worker.output)
    site.open_gate("head")
    assert [ended(result, timeout=60).attempts for result in results] == [1, 1]
    assert worker.alive
