"""One appended line for each thing that a body or hook did, and for each freeze and pause."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    event: str
    #: A job's id, a frozen process's id, or what is paused.
    subject: str
    claim: str
    #: By `time.monotonic`, which all processes share, and which time_machine leaves alone.
    at: float
    pid: str
    #: Of a start: its task, its queue, and its call's name and keys.
    tags: tuple[str, ...] = ()


def path():
    return Path(os.environ["CHAOS_FOLDER"]) / "journal"


def note(event, subject, claim="-", tags=()):
    fields = (event, subject, claim, time.monotonic(), os.getpid(), *tags)
    with open(path(), "a") as journal:
        journal.write(" ".join(map(str, fields)) + "\n")


def _lately(size):
    with open(path(), "ab+") as journal:
        journal.seek(max(journal.tell() - size, 0))
        return journal.read().decode()


def has_started(job_id):
    return f"start {job_id}" in _lately(500_000)


def subjects(event, size=2**40):
    """In the last `size` bytes."""
    return re.findall(rf"\n{event} (\S+) ", _lately(size))


def read():
    lines = path().read_text().splitlines() if path().exists() else []
    entries = (
        Entry(event, subject, claim, float(at), pid, tuple(tags))
        for event, subject, claim, at, pid, *tags in map(str.split, lines)
    )
    return sorted(entries, key=lambda entry: entry.at)
