"""Jobs that are enqueued from SQL."""

import random
import statistics
import time

from tests.harness.waiting import wait_for

from .report import alternate, table
from .rig import OURS, Rig

_INTO = "INSERT INTO celery_reliable_inbox (task, args)"


def _delay(rig):
    """Milliseconds, from any moment of the sweeper's sleep."""
    time.sleep(random.random())
    rig.marks_file.write_text("")
    inserting = time.time()
    rig.sql(f"{_INTO} VALUES ('ping', NULL)")
    return (wait_for(rig.marks)[0] - inserting) * 1000


def _drain():
    with Rig(OURS, slow=True) as rig:
        rig.sql(f"{_INTO} SELECT 'job', json_build_array(n) FROM generate_series(0, 9999) n")
        rig.worker()
        return rig.rate(10_000)


def from_sql(options):
    with Rig(OURS, slow=True) as rig:
        rig.idle_worker()
        delays = [_delay(rig) for _ in range(40)]
    found = {"median": statistics.median(delays), "longest": max(delays)}
    table("Insert to start on an idle worker, 2 ms commits", found, "ms")
    table("10,000 rows, 2 ms commits", alternate(options.runs, {"read and run": _drain}), "jobs/s")
