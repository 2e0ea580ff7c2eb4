"""What projects already use of Celery keeps working on a reliable task."""

import re
from contextlib import suppress
from datetime import timedelta

import pytest
from kombu.exceptions import EncodeError

from celery_reliable.models import FollowUp, Job, Phase
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import ended, foreign, get, job, outcomes, runs, started


@pytest.mark.usefixtures("backend")
def test_result_states(site):
    worker = site.worker()
    tracked = tasks.tracked.delay("tracked", "wait:first+progress+wait:second+fail")
    wait_for(lambda: tracked.state == "STARTED")
    site.open_gate("first")
    wait_for(lambda: tracked.state == "PROGRESS")
    assert tracked.info == {"done": 1}
    site.open_gate("second")
    wait_for(lambda: tracked.state == "RETRY")
    wait_for(lambda: notes("on_retry", tracked.id))
    assert get(tasks.work.delay("fine", "fail die ok")) == "fine"
    failed = tasks.work.delay("failed", "fail")
    with pytest.raises(ValueError, match="boom"):
        get(failed)
    assert "ValueError: boom" in failed.traceback
    logged = wait_for(
        lambda: re.search(rf"{failed.id}\] raised.*\nTraceback.*\n(.*)", worker.output)
    )
    assert "shop/tasks.py" in logged[1]  # and not the tracer's frames
    quiet = tasks.quiet.delay("quiet")
    assert (ended(quiet).result, site.app.backend.get_state(quiet.id)) == (None, "PENDING")
    with pytest.raises(EncodeError):
        get(tasks.unserialisable.delay())


def test_a_result_is_stored_when_its_backend_comes_back(site, results):
    site.configure(CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"retry_policy": {"max_retries": 0}})
    site.worker()
    with results.down():
        done, failed = tasks.work.delay("done"), tasks.work.delay("failed", "fail")
        wait_for(lambda: FollowUp.objects.filter(failures__gt=0).count() == 2 and notes("hook"), 90)
    ended(done), ended(failed, "gave_up")
    assert (done.state, failed.state) == ("SUCCESS", "FAILURE")
    assert (runs("done"), runs("failed"), len(notes("hook"))) == (1, 3, 1)


@pytest.mark.brokers("rabbitmq")
def test_the_rpc_backend(site):
    site.configure(CELERY_RESULT_BACKEND="rpc://")
    site.worker()
    result = tasks.work.delay("a", "fail ok")
    ended(result)
    assert get(result) == "a"


def test_self_retry_takes_new_arguments_and_rolls_an_atomic_task_back(site, results):
    site.worker()
    assert get(tasks.counting_down.delay(2)) == "lift-off"
    assert [(run["left"], run["retries"]) for run in notes("start")] == [(2, 0), (1, 1), (0, 2)]
    assert [entry.name for entry in Entry.objects.all()] == ["left0"]
    assert Job.objects.count() == 1


def test_self_retry_follows_the_backoff_or_its_countdown(site):
    site.worker()
    by_backoff, by_countdown = (
        tasks.patient.delay("a", "retry"),
        tasks.patient.delay("b", "retry:0.1"),
    )
    found = ended(by_countdown, "gave_up")
    assert (found.attempts, found.reason) == (2, "exhausted")
    assert found.error.startswith("MaxRetriesExceededError")
    wait_for(lambda: outcomes(by_backoff) == ["failed"])
    assert job(by_backoff).due_at - job(by_backoff).started_at >= timedelta(hours=1)


def test_celerys_retry_options_keep_their_meaning(site):
    site.worker()
    listed, unlisted = (
        tasks.celery_style.delay("listed", "fail"),
        tasks.celery_style.delay("b", "other"),
    )
    crashing = tasks.celery_style.delay("crashing", "fail die fail ok")
    steered = tasks.celery_style.delay("steered", "give_up")
    assert ended(listed, "gave_up").attempts == 3
    assert ended(unlisted, "gave_up").attempts == ended(steered, "gave_up").attempts == 1
    ended(crashing)
    assert [run["retries"] for run in notes("start", "crashing")] == [0, 1, 1, 2]


def test_an_empty_retry_on_gives_crash_recovery_and_self_retry_alone(site):
    site.worker()
    assert ended(tasks.recovery_only.delay("a", "fail ok"), "gave_up").attempts == 1
    assert ended(tasks.recovery_only.delay("b", "die retry ok")).attempts == 3


@pytest.mark.brokers
def test_routing_and_headers_survive_a_lost_message_a_retry_and_a_crash(site):
    queue = f"{site.queue}-routed"
    site.configure(
        CELERY_TASK_ROUTES={"shop.*": {"queue": queue}}, CELERY_TASK_QUEUE_MAX_PRIORITY=9
    )
    options = {"priority": 6, "headers": {"tenant": "é"}, "compression": "gzip"}
    result = tasks.late_ack.apply_async(("a", "retry die ok"), **options)
    site.broker.flush(queue)
    site.worker("-Q", queue)
    assert ended(result).queue == queue
    for run in notes("start"):
        assert (run["route"]["routing_key"], run["route"]["priority"]) == (queue, 6)
        assert run["headers"]["tenant"] == "é"
        assert not [name for name in run["headers"] if "reliable" in name]
    assert runs("a") == 3


@pytest.mark.brokers
def test_topic_exchanges(site):
    queue = site.queue
    site.configure(
        CELERY_TASK_QUEUES={
            queue: {"exchange": queue, "exchange_type": "topic", "routing_key": "task.#"},
            f"{queue}-feeds": {
                "exchange": queue,
                "exchange_type": "topic",
                "routing_key": "feed.*",
            },
        }
    )
    site.worker()
    result = tasks.work.apply_async(("a", "fail ok"), exchange=queue, routing_key="feed.import")
    assert ended(result).queue == f"{queue}-feeds"


@pytest.mark.brokers("rabbitmq")
def test_quorum_queues(site):
    site.configure(CELERY_TASK_DEFAULT_QUEUE_TYPE="quorum")
    lost = tasks.work.delay("lost", "fail ok")
    site.broker.flush(site.queue)
    site.worker()
    ended(lost), ended(tasks.work.apply_async(("later",), countdown=0.5))


def test_serializers(site, results, serializer):
    site.worker()
    assert get(tasks.echo.apply_async((b"\0\xff",), countdown=0.1)) == b"\0\xff"
    ended(tasks.work.delay("crashes", "die"), "gave_up")
    assert notes("hook", "crashes")


def test_a_message_that_a_worker_may_not_read_waits_visibly(site):
    site.worker()
    result = tasks.echo.apply_async(serializer="pickle")
    wait_for(lambda: "ContentDisallowed" in job(result).error)
    assert job(result).attempts == 0


def test_pydantic_tasks(site, results):
    site.worker()
    result = tasks.priced.delay({"cents": 2})
    assert get(result) == {"cents": 4}
    assert tasks.priced.delay(order={"cents": 2}).id == result.id


@pytest.mark.brokers
def test_messages_from_other_senders_are_adopted(site):
    foreign(
        site,
        "app.send_task('shop.work', ('a', 'die fail ok'), task_id='A')\n"
        "app.send_task('shop.work', ('later',), countdown=3600, task_id='later')\n"
        "for n in 1, 2: app.send_task('shop.keyed', ('k',), {'key': 1}, task_id=f'K{n}')\n"
        "app.send_task('shop.add', (0, 1), link=app.signature('shop.add', (2,)))\n"
        "app.send_task('shop.once', (), task_id='wrong arguments')",
    )
    foreign(site, "app.conf.task_protocol = 1; app.send_task('shop.work', ('v1',), task_id='V')")
    site.worker()
    assert outcomes(ended("A")) == ["crashed", "failed", "succeeded"]
    ended("K1"), ended("K2"), ended("V"), ended("wrong arguments", "gave_up"), started("add2")
    assert (runs("k"), job("later").phase) == (1, Phase.WAITING)


def test_a_foreign_message_waits_out_a_database_outage(site):
    worker = site.worker()
    with site.database.down():
        foreign(site, "app.send_task('shop.work', ('a',), task_id='A')")
        wait_for(lambda: "The sweeper is waiting" in worker.output)
    site.reconnect()
    ended("A")


TRACING = """
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from celery import signals
trace.set_tracer_provider(TracerProvider())
CeleryInstrumentor().instrument()
@signals.task_prerun.connect(weak=False)
def traced(**_):
    from tests.project.shop.journal import note
    note("trace", str(trace.get_current_span().get_span_context().trace_id))
"""


def test_a_job_that_the_sweeper_publishes_belongs_to_its_callers_trace(site):
    site.worker(prelude=TRACING)
    site.script(
        "from opentelemetry import trace\n"
        "with trace.get_tracer('shop').start_as_current_span('checkout') as span:\n"
        "    note('caller', str(span.get_span_context().trace_id))\n"
        "    work.apply_async(('a', 'die retry ok'), countdown=0.2, task_id='A')",
        prelude=TRACING,
    )
    ended("A")
    assert [span["name"] for span in notes("trace")] == [notes("caller")[0]["name"]] * 3


def test_monitors_get_the_usual_events(site):
    site.configure(CELERY_TASK_SEND_SENT_EVENT=True)
    site.worker("-E")
    seen = []
    with site.app.connection_for_read() as connection:
        receiver = site.app.events.Receiver(connection, handlers={"*": seen.append})
        with receiver.consumer_context(wakeup=False) as (listening, *_):
            wait_for(lambda: drain(listening) or (tasks.echo.delay() and seen))
            result = tasks.work.delay("a", "fail ok")
            wait_for(lambda: drain(listening) or "succeeded" in kinds_of(seen, result))
    assert kinds_of(seen, result) == {"sent", "received", "started", "retried", "succeeded"}


def drain(connection):
    with suppress(TimeoutError):
        connection.drain_events(timeout=0.1)


def kinds_of(events, result):
    return {
        event["type"].removeprefix("task-") for event in events if event.get("uuid") == result.id
    }


SENTRY = """
import sentry_sdk
from tests.project.shop.journal import note
class Journal(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if envelope.get_event():
            note("event", "")
sentry_sdk.init("http://key@127.0.0.1:1/1", transport=Journal)
"""


def test_an_error_tracker_gets_one_event_per_give_up(site):
    site.worker(concurrency=1, prelude=SENTRY)
    ended(tasks.work.delay("recovers", "fail fail ok"))
    ended(tasks.work.delay("fails", "fail"), "gave_up")
    ended(tasks.echo.delay())
    assert len(notes("event")) == 1
