"""One appended line for each thing that a body or hook did."""

import os
from pathlib import Path


def path():
    return Path(os.environ["CHAOS_FOLDER"]) / "journal"


def note(event, job_id, claim="-"):
    with open(path(), "a") as journal:
        journal.write(f"{event} {job_id} {claim}\n")


def read():
    lines = path().read_text().splitlines() if path().exists() else []
    return [line.split() for line in lines]
