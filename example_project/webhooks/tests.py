from unittest import mock

import httpx
from demo.testing import ReceiverTestCase
from django.core import mail
from django.test import SimpleTestCase, override_settings

from celery_reliable.models import Job
from celery_reliable.testing import drain

from .addresses import ForbiddenURL, checked_address
from .models import Delivery, Endpoint, Event, Send
from .tasks import emit


@override_settings(WEBHOOK_TRUSTED_HOSTS=["127.0.0.1"])
class DeliveryTests(ReceiverTestCase):
    def emit_to(self, answers):
        endpoint = Endpoint.objects.create(
            url=self.receiver.url(answers), owner_email="owner@example.com"
        )
        self.receiver.secrets[f"/{answers}"] = endpoint.secret
        emit(Event(type="invoice.paid", data={"cents": 7}))
        return endpoint

    def test_once_per_endpoint_and_event(self):
        self.emit_to("204")
        for _ in range(2):
            emit(Event.objects.get())
            drain()
        (request,) = self.receiver.requests
        self.assertEqual((request.status, Delivery.objects.get().status), (204, "delivered"))
        log = Send.objects.get()
        self.assertEqual((log.request_headers, log.status), (request.headers, 204))
        self.assertGreater(log.seconds, 0)

    def test_everything_but_2xx_is_retried_on_the_schedule_and_then_the_owner_is_told(self):
        self.emit_to("500-404-302-429-400-503")
        drain(skip_waits=True)
        self.assertEqual(self.receiver.statuses(), [500, 404, 302, 429, 400, 503])
        self.assertEqual(Job.objects.get().rules.backoff.waits, (60, 300, 1800, 7200, 21600))
        self.assertEqual(len({r.headers["webhook-id"] for r in self.receiver.requests}), 1)
        self.assertEqual({len(send.response) for send in Send.objects.all()}, {1000})
        self.assertEqual(Delivery.objects.get().status, "failed")
        self.assertEqual([message.to for message in mail.outbox], [["owner@example.com"]])

    def test_a_rotated_secret_applies_to_retries(self):
        endpoint = self.emit_to("503-200")
        drain()
        endpoint.rotate_secret()
        self.receiver.secrets["/503-200"] = endpoint.secret
        drain(skip_waits=True)
        self.assertEqual(self.receiver.statuses(), [503, 200])  # a wrong signature would be 401

    def test_secrets_are_in_neither_table_in_clear(self):
        secret = self.emit_to("200").secret.removeprefix("whsec_")
        self.assertNotIn(secret, str([*Endpoint.objects.values(), Job.objects.get().arguments]))

    def test_410_disables_the_endpoint(self):
        self.emit_to("410")
        drain(skip_waits=True)
        self.assertEqual((self.receiver.statuses(), Endpoint.objects.get().enabled), ([410], False))

    def test_a_deleted_endpoint_gives_up(self):
        self.emit_to("200").delete()
        drain(skip_waits=True)
        self.assertEqual((self.receiver.requests, Delivery.objects.get().status), ([], "failed"))
        self.assertIn("deleted", mail.outbox[0].body)

    def test_the_url_is_checked_at_each_send(self):
        self.emit_to("503")
        drain()
        with self.settings(WEBHOOK_TRUSTED_HOSTS=[]):
            (job,) = drain(skip_waits=True)
        self.assertEqual(
            (len(self.receiver.requests), job.error), (1, "ForbiddenURL: the URL is not HTTPS")
        )

    def test_a_dropped_connection_is_logged_and_retried(self):
        self.emit_to("drop-200")
        drain(skip_waits=True)
        self.assertEqual([send.status for send in Send.objects.order_by("pk")], [None, 200])

    def test_an_endpoint_over_its_rate_waits_and_delays_no_other(self):
        self.emit_to("200")
        for _ in range(60):
            emit(Event(type="invoice.paid"))
        self.emit_to("204")
        with mock.patch("webhooks.tasks.send", return_value=200) as send:
            drain()
            waiting = Delivery.objects.filter(status="pending")
            urls = [delivery.endpoint.url for delivery in waiting]
            self.assertEqual((send.call_count, urls), (61, [self.receiver.url("200")] * 2))
            self.assertEqual([job.attempts for job in drain(skip_waits=True)], [1, 1])

    def test_a_third_delivery_waits_while_two_are_being_sent(self):
        steps = []

        def send(delivery, endpoint):
            steps.append("start")
            if Event.objects.count() < 3:
                emit(Event(type="invoice.paid"))
                drain()  # as another worker would, before this request is answered
            steps.append("end")
            return 200

        self.emit_to("200")
        with mock.patch("webhooks.tasks.send", send):
            drain()
        self.assertEqual(steps, ["start", "start", "end", "start", "end", "end"])


class AddressTests(SimpleTestCase):
    """The resolver is a stand-in, and nothing here opens a connection."""

    def check(self, url, *addresses):
        return checked_address(httpx.URL(url), lambda host: list(addresses))

    def test_a_public_https_url(self):
        self.assertEqual(self.check("https://hooks.example/a", "93.184.215.14"), "93.184.215.14")

    def test_other_schemes_and_credentials(self):
        for url in ("http://hooks.example", "ftp://hooks.example", "https://a:b@hooks.example"):
            with self.subTest(url), self.assertRaises(ForbiddenURL):
                self.check(url, "93.184.215.14")

    def test_any_private_address(self):
        for address in (
            *(
                "127.0.0.1",
                "10.1.2.3",
                "192.168.0.1",
                "169.254.0.1",
                "100.64.0.1",
                "0.0.0.0",
                "224.0.0.1",
            ),
            *("::1", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
        ):
            with self.subTest(address), self.assertRaises(ForbiddenURL):
                self.check("https://hooks.example", "93.184.215.14", address)
