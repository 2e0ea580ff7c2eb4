"""For the tests of limits, pauses and debouncing."""

import pytest

from celery_reliable.models import Job, Phase
from tests.harness.waiting import wait_for
from tests.project.shop.journal import note, notes
from tests.site import job

NO_SWEEPER = """
import celery_reliable.hooks
from celery import signals
@signals.worker_ready.connect(weak=False)
def stop(sender, **_):
    sender.controller.reliable.sweeper.stop()
    print("The sweeper has stopped", file=sys.__stderr__, flush=True)
"""


def on(*pairs):
    """Each is a database and a broker."""
    return pytest.mark.parametrize(("database_kind", "broker_kind"), [p.split() for p in pairs])


def ready(*workers):
    for worker in workers:
        worker.ready()
    return workers


def without_sweeper(site, *arguments, **options):
    worker = site.worker(*arguments, prelude=NO_SWEEPER, wait=False, **options)
    worker.ready = lambda: wait_for(lambda: "The sweeper has stopped" in worker.output, 60)
    return worker


def received(worker, result):
    """How many messages of this job it has had."""
    return worker.output.count(f"[{result.id}] received")


def order(prefix=""):
    return [run["name"] for run in notes("start") if run["name"].startswith(prefix)]


def held(*results):
    wait_for(lambda: all(job(result).phase == Phase.HELD for result in results))


def cut_off(pids):
    """The bodies in these processes count as ended."""
    note("cut", "", pids=pids)


def bodies(prefix):
    """The pid and the name of each that is running, after each note in the journal."""
    now = set()
    yield now
    for each in notes():
        if each["event"] == "cut":
            now = {(pid, name) for pid, name in now if pid not in each["pids"]}
        elif each["event"] == "start" and each["name"].startswith(prefix):
            now = now | {(each["pid"], each["name"])}
        elif each["event"] == "end":
            now = now - {(each["pid"], each["name"])}
        yield now


def most_at_once(prefix=""):
    return max(map(len, bodies(prefix)))


def running(count, prefix=""):
    """Wait until so many are, and return them."""

    def enough():
        *_, now = bodies(prefix)
        return len(now) >= count and sorted(now)

    return wait_for(enough, what=f"{count} bodies at once")


def most_starts(seconds, prefix=""):
    """In any window of this length."""
    times = [run["at"] for run in notes("start") if run["name"].startswith(prefix)]
    return max(sum(first <= at < first + seconds for at in times) for first in times)


def finish(site, name):
    site.open_gate(name)
    wait_for(lambda: notes("end", name))


def states():
    return set(Job.objects.values_list("state", flat=True))
