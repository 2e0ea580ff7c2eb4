"""A job counts as sent only if RabbitMQ has confirmed its message, also among many."""

import socket

import kombu
import pytest

from celery_reliable.broker import sending
from celery_reliable.broker.publisher import publisher
from celery_reliable.db.clock import Now
from celery_reliable.models import Job, Phase
from tests.harness.links import Link
from tests.harness.waiting import wait_for
from tests.project.shop import tasks

pytestmark = pytest.mark.brokers("rabbitmq")


def phases():
    return list(Job.objects.order_by("number").values_list("phase", flat=True))


def publish_through(site, link):
    site.links.append(link)
    site.configure(CELERY_BROKER_URL=site.broker.url.replace(str(site.broker.port), str(link.port)))


def test_many_messages_arrive_once_and_in_order(site):
    results = tasks.echo.delay_many([("x" * 1000 * (n % 7),) for n in range(350)])
    with kombu.Connection(site.broker.url) as connection:
        messages = iter(lambda: connection.default_channel.basic_get(site.queue, no_ack=True), None)
        assert [each.headers["id"] for each in messages] == [each.id for each in results]
    assert set(phases()) == {Phase.SENT}


def test_only_what_a_full_queue_refuses_is_put_off(site):
    arguments = {"x-max-length": 3, "x-overflow": "reject-publish"}
    short = kombu.Queue(f"short-{site.queue}", queue_arguments=arguments)
    queues = [short, site.queue] * 5
    tasks.echo.delay_many(tasks.echo.s().set(queue=queue) for queue in queues)
    assert (phases()[1::2], site.depth()) == ([Phase.SENT] * 5, 5)
    taken = site.broker.depth(short.name)
    assert 3 <= taken <= 5
    assert phases()[::2] == [Phase.SENT] * taken + [Phase.POSTPONED] * (5 - taken)
    tasks.echo.apply_async(queue=short)
    assert phases()[-1] == Phase.POSTPONED


def test_a_missing_exchange_among_many_stops_only_its_own_job(site):
    calls = [tasks.echo.s(n) for n in range(200)]
    calls[20].set(exchange="missing", routing_key="x")
    results = tasks.echo.delay_many(calls)
    assert phases() == [Phase.POSTPONED if n == 20 else Phase.SENT for n in range(200)]
    with kombu.Connection(site.broker.url) as connection:
        messages = iter(lambda: connection.default_channel.basic_get(site.queue, no_ack=True), None)
        arrived = {each.headers["id"] for each in messages}
    assert arrived == {each.id for each in results} - {results[20].id}


def test_messages_that_a_silent_broker_has_not_confirmed_are_not_sent(site):
    publish_through(site, link := Link(site.broker.port))
    tasks.echo.delay()
    with link.cut():
        tasks.echo.delay_many([()] * 3)
        assert phases() == [Phase.SENT] + [Phase.WAITING] * 3


class Choking(Link):
    """Drops a connection on which a certain word passes."""

    def _forward(self, end):
        if b"fishbone" in end.recv(2**16, socket.MSG_PEEK):
            self.ends[end].shutdown(socket.SHUT_WR)
        super()._forward(end)


def test_a_message_that_breaks_the_connection_holds_up_no_other(site):
    publish_through(site, Choking(site.broker.port))
    results = tasks.echo.delay_many([("a",), ("fishbone",), ("b",)])
    for _ in range(2):  # one try finds it, and the next sends the rest
        wait_for(lambda: publisher(site.app).usable)
        sending.send_due(site.app, [each.id for each in results])
    assert phases() == [Phase.SENT, Phase.POSTPONED, Phase.SENT]


def test_a_message_that_breaks_the_connection_backs_off_among_others(site):
    publish_through(site, Choking(site.broker.port))
    bad = tasks.echo.delay("fishbone").id
    for sends in (2, 3):
        other = tasks.echo.apply_async(countdown=600).id
        Job.objects.filter(id__in=[bad, other]).update(wake_at=Now(-1), due_at=Now(-1))
        for _ in range(2):
            wait_for(lambda: publisher(site.app).usable)
            sending.send_due(site.app, [bad, other])
        job = Job.objects.get(id=bad)
        assert (job.phase, job.sends) == (Phase.POSTPONED, sends)


def test_publishing_goes_on_after_a_missing_queue_was_measured(site):
    tasks.echo.delay()
    assert publisher(site.app).depth("missing", 0) == 0  # for which RabbitMQ closes the channel
    tasks.echo.delay()
    assert (phases(), site.depth()) == ([Phase.SENT] * 2, 2)


def test_the_confirm_of_an_event_is_not_taken_for_a_jobs(site):
    site.configure(CELERY_TASK_SEND_SENT_EVENT=True)
    closed = {"x-max-length": 0, "x-overflow": "reject-publish"}
    tasks.echo.delay()
    tasks.echo.apply_async(queue=kombu.Queue(f"closed-{site.queue}", queue_arguments=closed))
    tasks.echo.delay()
    assert phases() == [Phase.SENT, Phase.POSTPONED, Phase.SENT]
