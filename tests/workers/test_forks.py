"""A pool process must not be born with a lock that one of the worker's threads had taken."""

import pytest

from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.site import ended, outcomes

#: The pool replaces its process just as a thread of ours logs the crash, under a lock.
LOGGING_UNDER_A_LOCK = """
import logging, threading, time
from celery import signals
from celery_reliable import forks
forks._PATIENCE = forks._BRIEF = 60
lock, is_held, is_forking = threading.Lock(), threading.Event(), threading.Event()

class Slow(logging.Handler):
    def emit(self, record):
        with lock:
            if "was recovered" in record.msg:
                is_held.set(), is_forking.wait(), time.sleep(0.5)

logging.getLogger("celery_reliable").addHandler(Slow())

def coincide(**_):
    is_held.wait(), is_forking.set()

@signals.worker_ready.connect(weak=False)
def from_now_on(**_):
    signals.worker_before_create_process.connect(coincide)

@signals.task_prerun.connect(weak=False)
def log(**_):
    logging.getLogger("celery_reliable").warning("a body begins")
"""


def test_the_process_that_replaces_a_dead_one_can_log(site):
    site.worker(concurrency=1, prelude=LOGGING_UNDER_A_LOCK)
    assert outcomes(ended(tasks.work.delay("a", "die ok"))) == ["crashed", "succeeded"]


SLOW_TO_END = """
import os, time
from celery import signals
from celery.concurrency.asynpool import AsynPool
AsynPool.timers = {}

@signals.worker_process_init.connect(weak=False)
def die_slowly(**_):
    from tests.project.shop import tasks
    tasks.die = lambda: (os.closerange(3, 1024), time.sleep(0.1), os._exit(1))
"""


def test_a_process_that_is_slow_to_end_is_replaced_without_the_pools_timer(site):
    site.worker(concurrency=1, prelude=SLOW_TO_END)
    assert outcomes(ended(tasks.work.delay("a", "die ok"))) == ["crashed", "succeeded"]


SET_UP = """
import gc, os, sys, threading, time

def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass

os.register_at_fork(before=lambda: spin(0.012))  # as on a busy machine, after the look
from celery_reliable import forks
from celery_reliable.threads import Ticker
lock, interval = threading.Lock(), sys.getswitchinterval()

def is_amiss():
    return lock.locked() or sys.getswitchinterval() != interval or not gc.isenabled()

def born_amiss():
    if not (pid := os.fork()):
        os._exit(is_amiss())
    return os.waitpid(pid, 0)[1] != 0

def count_time_in_naps():
    naps = []
    forks.time = type("Clock", (), {"sleep": naps.append, "monotonic": lambda: sum(naps)})
    forks.guard()
    return naps

def wait_of_a_fork(naps):
    began = sum(naps)
    assert not born_amiss()
    return round(sum(naps) - began, 2)
"""
SCENES = {
    "a busy thread is waited for": """
def tick():
    with lock:
        spin(0.02), time.sleep(0.001)
    return 0.002

Ticker("reliable-busy", tick)
assert any(born_amiss() for _ in range(100))
forks._PATIENCE = forks._BRIEF = forks._UNINTERRUPTED = 600
forks.guard()
assert not any(born_amiss() for _ in range(20))
assert sys.getswitchinterval() == interval and gc.isenabled()
""",
    "a wrapper around an idle thread, as Sentry's, is not": """
run, threading.Thread.run = threading.Thread.run, lambda self: run(self)
Ticker("reliable-idle", lambda: 600)
forks._PATIENCE = 600
forks.guard()
assert not born_amiss()
""",
    # Celery kills new processes that it has not heard from, because it was busy for four seconds.
    "after a long wait, forks wait briefly for a while": """
is_stuck = threading.Event()
Ticker("reliable-stuck", lambda: is_stuck.set() or time.sleep(600))
is_stuck.wait()
naps = count_time_in_naps()
assert [wait_of_a_fork(naps) for _ in range(4)] == [1, 0.05, 0.05, 0.05]
naps.append(6)
assert wait_of_a_fork(naps) == 1
""",
    "short waits do not add up, and a freeze counts as one long wait": """
naps = count_time_in_naps()
forks._is_safe = lambda: sum(naps) > safe_at
for _ in range(100):
    safe_at = sum(naps) + 0.04
    assert wait_of_a_fork(naps) == 0.04
forks._is_safe = lambda: naps.append(600) or True
assert wait_of_a_fork(naps) >= 600
forks._is_safe = lambda: False
naps.append(6)
assert wait_of_a_fork(naps) == 1
""",
    "a thread that connects is waited for, and one in a query is not": """
is_in = threading.Event()
driver = {"__name__": "psycopg.connection", "is_in": is_in, "time": time}
naps = count_time_in_naps()
for name, wait in (("execute", 0), ("connect", 1)):
    exec(f"def {name}(): is_in.set(), time.sleep(600)", driver)
    Ticker("reliable-client", driver[name]), is_in.wait(), is_in.clear()
    assert round(wait_of_a_fork(naps)) == wait, name
""",
    "a collection during the look does not deadlock Python 3.11": """
def litter(*_):
    cycle = [threading.local()]
    cycle.append(cycle)

for _ in range(10):
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
forks.guard()
gc.callbacks.append(litter), gc.set_threshold(1)
assert not born_amiss()
""",
}


@pytest.mark.parametrize("scene", SCENES)
def test_before_a_fork(db, scene):
    process = db.spawn("-c", SET_UP + SCENES[scene])
    assert process.popen.wait(40) == 0, process.output


#: Its hook comes first, so it runs after the package has closed the connections that it knows.
WRITE_DURING_A_FORK = """
import os, threading
has_lock, has_forked = threading.Event(), threading.Event()

def write():
    with private(), transaction():
        has_lock.set()
        has_forked.wait()

writer = threading.Thread(target=write)
os.register_at_fork(before=lambda: (writer.start(), has_lock.wait(0.5)))
import django; django.setup()
from celery_reliable.db.connections import private
from celery_reliable.db.transactions import transaction
pid = os.fork()
has_forked.set()
if pid == 0:
    with private(), transaction():
        print("the child wrote", flush=True)
    os._exit(0)
os.waitpid(pid, 0)
"""


@pytest.mark.databases("sqlite")
def test_a_child_inherits_no_lock_of_a_connection_that_is_made_during_the_fork(db):
    script = db.spawn("-c", WRITE_DURING_A_FORK)
    wait_for(lambda: not script.alive)
    assert "the child wrote" in script.output


#: Its hook comes first, so it runs while the package holds its locks.
TWO_FORKS = """
import os, threading
has_begun, may_go_on = threading.Event(), threading.Event()

def fork():
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)

def linger():
    if threading.current_thread() is slow:
        has_begun.set(), may_go_on.wait()

os.register_at_fork(before=linger)
import django; django.setup()
from celery_reliable.db import connections
slow = threading.Thread(target=fork)
slow.start(), has_begun.wait()
"""
MEANWHILE = {
    # As when a time limit has interrupted another fork's wait for the locks.
    "another fork ends": """
try:
    connections._after_fork_in_parent()
finally:
    may_go_on.set(), slow.join()
assert connections._pool.growing.acquire(blocking=False)
""",
    "a connection that survives forks is added": """
connections.PrivateConnection()
may_go_on.set(), slow.join()
""",
}


@pytest.mark.parametrize("meanwhile", MEANWHILE)
def test_during_a_fork(db, meanwhile):
    process = db.spawn("-c", TWO_FORKS + MEANWHILE[meanwhile])
    assert process.popen.wait(20) == 0, process.output
