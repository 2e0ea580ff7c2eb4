"""Jobs and messages that kill a whole worker."""

import time

import pytest

from celery_reliable.broker.message import Message
from celery_reliable.models import Job, Opening
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.site import ended, foreign, job, outcomes, runs

#: Reading the word is the end of a process.
FATAL_DECODER = """
import os
from kombu.serialization import register
from kombu.utils import json
def loads(data):
    return os._exit(9) if "fatal" in str(data) else json.loads(data)
register("json", json.dumps, loads, "application/json", "utf-8")
"""


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def all_over():
    return not Job.objects.unsettled().exists()


def test_only_the_job_that_kills_its_worker_gives_up(site):
    site.configure(CELERY_RELIABLE_LEASE=1)
    healthy = [tasks.work.delay(f"n{n}", "wait:never wait:never sleep:0.1") for n in range(8)]
    poison = tasks.work.delay("poison", "company:8+kill_worker company:16+kill_worker kill_worker")
    assert site.supervise(all_over, concurrency=9) == 3
    assert ended(poison, "gave_up").reason == "crashed"
    assert [outcomes(each) for each in healthy] == [["crashed", "crashed", "succeeded"]] * 8


def test_deep_arguments_and_requests_that_cannot_be_pickled_end_no_worker(site):
    assert tasks.echo.delay(nested(200))
    with pytest.raises(ValueError, match="echo is nested more than 200 deep"):
        tasks.echo.delay(value={"a": nested(200)})
    deep = "value = []\nfor _ in range(500): value = [value]\n"
    foreign(site, f"{deep}app.send_task('shop.echo', (value,), task_id='adopted')")
    stored, spoilt = (tasks.echo.apply_async((word,), countdown=0.1) for word in ("a", "spoil"))
    message = Message.load(job(stored).message).with_payload((nested(500),), {}, {})
    Job.objects.filter(id=stored.id).update(message=message.dump())
    unpicklable = """
from celery import signals
@signals.task_received.connect(weak=False)
def spoil(request, **_):
    if request.args == ["spoil"]:
        request.request_dict["extra"] = lambda: None
"""
    worker = site.worker(concurrency=1, prelude=unpicklable)
    assert "nested more than 200 deep" in ended("adopted", "gave_up").error
    ended(stored)
    assert ended(spoilt, "gave_up").reason == "unreadable"
    ended(tasks.echo.delay())
    assert worker.stop() == 0


@pytest.mark.parametrize(("broker_kind", "has_job"), [("redis", True), ("rabbitmq", False)])
def test_a_message_that_kills_whoever_reads_it_gives_up(site, has_job):
    site.configure(CELERY_RELIABLE_LEASE=1)
    before = tasks.work.delay("before")
    if has_job:
        tasks.work.apply_async(("fatal",), task_id="F", countdown=0.1)
        Job.objects.filter(id="F").update(sends=1)  # to spare the test one death
    else:
        site.app.send_task("shop.work", ("fatal",), task_id="F")
    after = tasks.work.delay("after")

    def gave_up():
        return Job.objects.filter(id="F").exists() and all_over()

    assert 3 <= site.supervise(gave_up, concurrency=1, prelude=FATAL_DECODER) <= 4
    assert "workers kept dying" in ended("F", "gave_up").error
    assert (len(notes("hook")), runs("fatal")) == (1, 0)
    ended(before), ended(after)
    assert not Opening.objects.filter(count__gt=1).exists()


@pytest.mark.brokers("rabbitmq")
def test_a_message_is_not_counted_while_the_solo_pool_runs_another(site):
    healthy = tasks.work.delay("healthy")
    with site.app.connection_for_read() as link:  # a worker had prefetched it, and has stopped
        wait_for(lambda: link.default_channel.basic_get(site.queue))
    tasks.work.delay("busy", "wait")
    patient = """
import django; django.setup()
from celery_reliable.worker import intake
intake._CONSUMER_WAIT = 60
"""
    site.worker("-P", "solo", prelude=patient)
    wait_for(lambda: runs("busy"))
    time.sleep(0.5)  # or the count might not have begun
    wait_for(lambda: not Opening.objects.exists(), 10)
    site.open_gate("busy")
    ended(healthy)
