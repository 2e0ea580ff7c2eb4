from typing import Any
from urllib.parse import urlsplit

import httpx
from django.utils import timezone

from celery_reliable import Backoff, Breaker, GivenUpJob, reliable_task
from celery_reliable.http import RetryableStatus, check_response

from .models import Feed


@reliable_task
def poll_due_feeds() -> None:
    """Run by the cron row in ``CELERY_BEAT_SCHEDULE``."""
    due = Feed.objects.filter(next_poll_at__lte=timezone.now()).values_list("pk", "url")
    fetch.delay_many((pk, urlsplit(url).netloc.rpartition("@")[2].lower()) for pk, url in due)


def slow_down(task: Any, job: GivenUpJob) -> None:
    # Only while it is still due, so that a hook that runs twice counts one failure.
    for feed in Feed.objects.filter(pk=job.arguments["feed_id"], next_poll_at__lte=timezone.now()):
        feed.polled(job.error)


@reliable_task(
    backoff=Backoff(["500ms", "1s"], jitter=0),
    retry_on=(RetryableStatus, httpx.TransportError),
    breaker=Breaker("host:{host}", failures=3, cool_off="5m", max_wait=0),
    idempotency_key="{feed_id}",
    idempotency_ttl=0,  # one fetch of a feed at a time
    on_give_up=slow_down,
    soft_time_limit=60,
)
def fetch(feed_id: int, host: str) -> None:
    feed = Feed.objects.get(pk=feed_id)
    conditions = {"if-none-match": feed.etag, "if-modified-since": feed.last_modified}
    headers = {name: value for name, value in conditions.items() if value}
    response = httpx.get(feed.url, headers=headers, timeout=10, follow_redirects=True)
    check_response(response, max_retry_after="1s")
    if response.status_code != 304:
        feed.content = response.content
        feed.etag = response.headers.get("etag", "")
        feed.last_modified = response.headers.get("last-modified", "")
        feed.save(update_fields=["content", "etag", "last_modified"])
    feed.polled()
