from datetime import timedelta

from django.conf import settings
from django.db import models
from django.utils import timezone

LONGEST_INTERVAL = timedelta(days=1)


class Feed(models.Model):
    url = models.URLField(max_length=2000)
    etag = models.TextField(blank=True, editable=False)
    last_modified = models.TextField(blank=True, editable=False)
    content = models.BinaryField(default=b"")
    failures = models.PositiveIntegerField(default=0, editable=False)
    last_error = models.TextField(blank=True, editable=False)
    next_poll_at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return f"feed {self.pk}"

    @property
    def interval(self) -> timedelta:
        """Doubles with each failure in a row."""
        seconds = settings.FEED_INTERVAL_SECONDS * 2 ** min(self.failures, 20)
        return min(timedelta(seconds=seconds), LONGEST_INTERVAL)

    def polled(self, error: str = "") -> None:
        self.failures = self.failures + 1 if error else 0
        self.last_error = error
        self.next_poll_at = timezone.now() + self.interval
        self.save(update_fields=["failures", "last_error", "next_poll_at"])
