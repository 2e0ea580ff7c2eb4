"""What tasks did, kept outside the ledger, and gates at which they wait for a test."""

import json
import os
import time
from pathlib import Path


def folder():
    return Path(os.environ["SITE"])


def note(event, name, **details):
    line = json.dumps(
        {"event": event, "name": name, "pid": os.getpid(), "at": time.time(), **details}
    )
    with open(folder() / "journal", "a") as journal:
        journal.write(line + "\n")


def notes(event=None, name=None):
    path = folder() / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    found = map(json.loads, lines)
    return [n for n in found if event in (None, n["event"]) and name in (None, n["name"])]


def is_open(gate):
    return (folder() / f"gate-{gate}").exists()


def open_gate(gate):
    (folder() / f"gate-{gate}").touch()


def wait_at(gate):
    while not is_open(gate):
        time.sleep(0.02)


def first_time(name):
    """True once, across processes."""
    try:
        (folder() / f"once-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
