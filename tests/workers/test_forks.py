"""A pool process must not be born with a lock that one of the worker's threads had taken."""

from tests.project.shop import tasks
from tests.site import ended, outcomes

#: The pool replaces its process just as a thread of ours logs the crash, under a lock.
LOGGING_UNDER_A_LOCK = """
import logging, threading, time
from celery import signals
from celery_reliable import forks
forks._PATIENCE = 60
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


BUSY_THREAD = """
import os, sys, threading, time

def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass

os.register_at_fork(before=lambda: spin(0.012))  # as on a busy machine, after the look
from celery_reliable import forks
from celery_reliable.threads import Ticker
lock, interval = threading.Lock(), sys.getswitchinterval()

def tick():
    with lock:
        spin(0.02)
        time.sleep(0.001)
    return 0.002

def born_locked():
    if not (pid := os.fork()):
        os._exit(lock.locked() or sys.getswitchinterval() != interval)
    return os.waitpid(pid, 0)[1] != 0

Ticker("reliable-busy", tick)
assert any(born_locked() for _ in range(100))
forks._PATIENCE = forks._UNINTERRUPTED = 60
forks.guard()
assert not any(born_locked() for _ in range(20))
assert sys.getswitchinterval() == interval

forks._PATIENCE, never = 0.05, threading.Event()
Ticker("reliable-stuck", lambda: never.wait())
born_locked()
"""


def test_a_fork_waits_for_a_busy_thread_but_not_for_ever(db):
    process = db.spawn("-c", BUSY_THREAD)
    assert process.popen.wait(60) == 0, process.output
