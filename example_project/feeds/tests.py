from datetime import timedelta

from demo.receiver import Receiver
from demo.testing import ReceiverTestCase
from django.utils import timezone

from celery_reliable.models import BreakerState, Job, Schedule
from celery_reliable.testing import drain, fire_schedules

from .models import Feed
from .tasks import poll_due_feeds


class FeedTests(ReceiverTestCase):
    def poll(self, answers=None, receiver=None):
        """Poll one new feed, or all feeds again."""
        if answers:
            Feed.objects.create(url=(receiver or self.receiver).url(answers))
        else:
            Feed.objects.update(next_poll_at=timezone.now())
        poll_due_feeds.delay()
        drain(skip_waits=True)
        return Feed.objects.latest("pk")

    def test_the_cron_row_polls_with_conditional_requests(self):
        Feed.objects.create(url=self.receiver.url("200"))
        fire_schedules(timezone.now() + timedelta(seconds=61))
        drain()
        self.assertEqual(Schedule.objects.get().cron, "* * * * *")
        feed = self.poll()
        self.assertEqual(self.receiver.statuses(), [200, 304])
        self.assertEqual(self.receiver.requests[1].headers["if-modified-since"], feed.last_modified)
        self.assertTrue(bytes(feed.content).startswith(b"answer"))

    def test_three_attempts_for_5xx_and_transport_errors(self):
        self.assertEqual(self.poll("503-drop-200").failures, 0)
        job = Job.objects.get(task="feeds.tasks.fetch")
        self.assertEqual(
            (job.attempts, job.rules.backoff.waits, job.rules.backoff.jitter), (3, (0.5, 1), 0)
        )

    def test_a_404_is_not_retried_and_does_not_count_against_the_host(self):
        self.poll("404"), self.poll(), self.poll()
        feed = self.poll()
        self.assertEqual(
            (self.receiver.statuses(), feed.interval), ([404] * 4, timedelta(minutes=160))
        )

    def test_a_failing_host_is_skipped_and_its_feeds_slow_down(self):
        self.assertEqual(self.poll("500").interval, timedelta(minutes=20))
        skipped = self.poll("200")
        self.assertEqual(
            (self.receiver.statuses(), skipped.interval), ([500] * 3, timedelta(minutes=20))
        )
        with Receiver() as other_host:
            self.assertEqual(self.poll("200", other_host).failures, 0)

    def test_the_host_is_tried_again_after_five_minutes(self):
        self.poll("500-500-500-200")
        self.assertEqual(Job.objects.get(task="feeds.tasks.fetch").rules.breaker.cool_off, 300)
        BreakerState.objects.update(open_until=timezone.now() - timedelta(seconds=1))
        self.assertEqual(self.poll().interval, timedelta(minutes=10))
