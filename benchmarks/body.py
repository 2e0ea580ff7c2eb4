"""What every system's job does: nothing, or a sleep, and now and then note the time."""

import json
import os
import time
from collections import defaultdict

CONFIG = json.loads(os.environ.get("BENCH", "{}"))
MARK_EVERY = 20
DATABASE_URL = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format_map(
    defaultdict(str, CONFIG.get("database", {}))
)


def note(text):
    with open(CONFIG["marks"], "a") as marks:
        marks.write(f"{text}\n")


def note_rate(count, step):
    began = time.perf_counter()
    for index in range(count):
        step(index)
    note(count / (time.perf_counter() - began))


def body(number, seconds=0):
    if seconds:
        time.sleep(seconds)
    if number % MARK_EVERY == 0:
        note(time.time())
