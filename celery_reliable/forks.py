"""Forking a process in which our threads are at work.

The child gets every lock as it is, and none of the threads that would release one. Imports, log
streams, signals and each read of a Celery setting take locks that a pool process needs too. It
would wait for ever, while its worker went on renewing its job's lease. So a worker forks only at
a moment when all our threads are in code that holds no such lock.
"""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from traceback import walk_stack
from types import FrameType

#: Packages and modules whose locks belong to one connection or queue, which no child uses.
_HARMLESS = (
    *("celery_reliable.", "django.db.", "concurrent.", "contextlib.", "multiprocessing."),
    *("selectors.", "socket.", "ssl.", "threading."),
    *("psycopg.", "psycopg2.", "pymysql.", "MySQLdb."),
)
#: Seconds after which it forks anyway. A thread that takes so long is waiting for the network.
_PATIENCE = 1.0
#: The patience of forks that follow a longer wait, because Celery kills new processes that it has
#: been too busy to hear from for four seconds. And for how many seconds that lasts.
_BRIEF, _HURRY = 0.05, 5.0
#: Seconds for which no other thread can demand the GIL, and so move on between look and fork.
_UNINTERRUPTED = 0.2

#: The process whose forks wait, if any, and the time until which they wait briefly.
_guarded: dict[int, float] = {}
_after_the_fork = ExitStack()


def at_fork(**hooks: Callable[[], object]) -> None:
    """As ``os.register_at_fork``. These come before the wait, which nothing may follow."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def guard() -> None:
    """Not for a process that runs bodies: a time limit's error would be lost during the wait."""
    _guarded[os.getpid()] = time.monotonic()


def stop_guarding() -> None:
    _guarded.clear()


def _may_hold_a_lock(top: FrameType) -> bool:
    # What is around a thread's target, such as Sentry's wrapper, only waits for it.
    stack = (frame for frame, _ in walk_stack(top))
    frames = takewhile(lambda frame: frame.f_code.co_qualname != "Thread.run", stack)
    # While they connect, the resolver and OpenSSL hold locks of their own.
    return any(
        frame.f_code.co_name == "connect"
        or not f"{frame.f_globals.get('__name__')}.".startswith(_HARMLESS)
        for frame in frames
    )


def _is_safe() -> bool:
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("reliable-")}
    ours.discard(threading.get_ident())
    return not any(_may_hold_a_lock(top) for it, top in sys._current_frames().items() if it in ours)


def _wait_until_safe() -> None:
    if (hurried_until := _guarded.get(os.getpid())) is None:
        return
    if gc.isenabled():  # a collection during the look can deadlock Python 3.11
        _after_the_fork.callback(gc.enable)
        gc.disable()
    began, usual = time.monotonic(), sys.getswitchinterval()
    is_hurried = began < hurried_until
    patience = _BRIEF if is_hurried else _PATIENCE
    _after_the_fork.callback(sys.setswitchinterval, usual)
    sys.setswitchinterval(min(_UNINTERRUPTED, patience))
    time.sleep(usual)  # a thread that already waits for the GIL goes by the old interval
    while not _is_safe() and time.monotonic() < began + patience:
        time.sleep(0.001)
    if not is_hurried and time.monotonic() > began + _BRIEF:
        _guarded[os.getpid()] = time.monotonic() + _HURRY


# Hooks that come before a fork are called last to first.
at_fork(
    before=_wait_until_safe,
    after_in_parent=_after_the_fork.close,
    after_in_child=_after_the_fork.close,
)
