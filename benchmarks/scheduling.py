"""Beat beside the peers. No worker runs: a fire counts when its message is on the broker."""

import math
import time
from contextlib import suppress
from functools import partial

from tests.harness.waiting import wait_for

from .report import alternate, table
from .rig import OURS, Rig, megabytes

DUE = 10_000
PATIENCE = 30


def _burst(system):
    """Fires a second, from the due time until the last is out or patience ends."""
    with Rig(system) as rig:
        # The peers' crontabs have no seconds.
        due = (
            math.ceil(time.time() + 15)
            if system == OURS
            else math.ceil((time.time() + 25) / 60) * 60
        )
        rig.step("add_schedules", DUE, due)
        rig.beat()
        time.sleep(due - time.time())
        with suppress(AssertionError):
            wait_for(lambda: rig.broker.depth("celery") >= DUE, PATIENCE, interval=0.05)
        return rig.broker.depth("celery") / (time.time() - due)


def burst(options):
    systems = (OURS, "RedBeat", "django-celery-beat")
    rates = alternate(options.runs, {system: partial(_burst, system) for system in systems})
    table("10,000 schedules due at once", rates, "fires/s", "RedBeat")


def many_schedules(options):
    with Rig(OURS) as rig:
        rig.step("add_schedules", 100_000, int(time.time()) + 86400)
        beat = rig.beat()
        wait_for(
            lambda: not rig.sql("SELECT 1 FROM celery_reliable_schedule WHERE edited = 1"),
            300,
            interval=1,
        )
        client, late = rig.broker.client(), []
        for number in range(options.runs):
            due = int(time.time()) + 5
            rig.step("add_schedules", 1, due, f"lone{number}-")
            client.brpop("celery", 4) or client.brpop("celery", 4)
            late.append((time.time() - due) * 1000)
        table("100,000 schedules", {"beat's memory": megabytes(beat.pid)}, "MB")
        table("100,000 schedules", {"latest of the lone fires": max(late)}, "ms")
