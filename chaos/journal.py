"""One appended line for each thing that a body or hook did, and for each freeze and pause."""

import os
import re
import sys
import threading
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
    #: As ``PID/THREAD``.
    slot: str
    #: Of a start: its task, its queue, and its call's name and keys.
    tags: tuple[str, ...] = ()

    @property
    def pid(self):
        return self.slot.partition("/")[0]


def path():
    return Path(os.environ["CHAOS_FOLDER"]) / "journal"


def note(event, subject, claim="-", tags=()):
    slot = f"{os.getpid()}/{threading.get_native_id()}"
    fields = (event, subject, claim, time.monotonic(), slot, *tags)
    with open(path(), "a") as journal:
        journal.write(" ".join(map(str, fields)) + "\n")


def _lately(size):
    with open(path(), "ab+") as journal:
        journal.seek(max(journal.tell() - size, 0))
        return journal.read().decode()


def has_started(job_id):
    return f"start {job_id}" in _lately(500_000)


def subjects(event, size):
    """In the last `size` bytes."""
    return re.findall(rf"\n{event} (\S+) ", _lately(size))


class Follower:
    """Reads each line once, however often it is asked."""

    def __init__(self, event):
        self.prefix, self.offset = f"{event} ".encode(), 0

    def new_subjects(self):
        found = []
        with open(path(), "ab+") as journal:
            journal.seek(self.offset)
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                self.offset += len(line)
                if line.startswith(self.prefix):
                    found.append(line.split()[1].decode())
        return found


def read():
    def entry(line):
        event, subject, claim, at, *rest = line.split()
        slot, *tags = map(sys.intern, rest)  # most words repeat, and a long run has millions
        return Entry(*map(sys.intern, (event, subject, claim)), float(at), slot, tuple(tags))

    path().touch()
    with open(path()) as journal:
        return sorted(map(entry, journal), key=lambda entry: entry.at)
