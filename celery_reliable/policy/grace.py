"""After a database outage every lease looks expired, so living workers get time to renew."""

from collections import deque

#: Ordinary pauses between a sweeper's writes are shorter than this many seconds.
_NOTICEABLE = 1.0


class Grace:
    """Follows a sweeper's own contact with the database. Times are from a monotonic clock."""

    def __init__(self, now: float) -> None:
        self.started = self.last_contact = now
        #: When each recent gap ended, and how long it was.
        self.gaps: deque[tuple[float, float]] = deque(maxlen=100)
        self.failed = False

    def failure(self) -> None:
        self.failed = True

    def contact(self, now: float) -> None:
        gap = float("inf") if self.failed else now - self.last_contact
        if gap > _NOTICEABLE:
            self.gaps.append((now, gap))
        self.last_contact, self.failed = now, False

    def allows(self, lease: float, now: float) -> bool:
        """Whether a worker with this lease has had a fair chance to renew it."""
        # Workers renew four times a lease, so a gap under half of one cannot have expired it.
        long_gap = max(lease / 2, _NOTICEABLE)
        if self.failed or now - self.last_contact > long_gap or now - self.started < lease / 2:
            return False
        return not any(gap > long_gap and now - ended < lease for ended, gap in self.gaps)
