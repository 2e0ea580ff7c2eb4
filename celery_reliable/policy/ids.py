"""Job ids: version 7 UUIDs, which sort by time and so insert at one end of the index."""

import secrets
from datetime import datetime

from .keys import digest


def job_id(milliseconds: int, noise: str) -> str:
    """`noise` is at least 18 hex digits."""
    time = f"{milliseconds:012x}"
    return f"{time[:8]}-{time[8:]}-7{noise[:3]}-8{noise[3:6]}-{noise[6:18]}"


def first_revision() -> int:
    """For a job whose id may have been used before, and still have messages on the broker."""
    return 1 + secrets.randbelow(2**30)


def fire_id(schedule: int, created_at: datetime, occurrence: datetime) -> str:
    """The id of an occurrence's job, the same on every beat."""
    noise = digest(str(schedule), created_at.isoformat(), occurrence.isoformat())
    return job_id(max(int(occurrence.timestamp() * 1000), 0), noise)
