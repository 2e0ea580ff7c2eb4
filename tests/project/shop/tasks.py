"""Tasks that follow a script: the n-th run of a name takes the n-th step, and the last repeats."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pydantic
from celery import chain, group, shared_task
from celery.exceptions import Ignore, Reject

from celery_reliable import (
    AtomicTask,
    Backoff,
    Breaker,
    GiveUp,
    IdempotentTask,
    ReliableTask,
    RetryAfter,
    Snooze,
    reliable_task,
)

from .journal import first_time, is_open, note, notes, wait_at
from .models import Entry

QUICK = Backoff([0.1, 0.1], jitter=0)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


ERRORS = {
    "fail": lambda: ValueError("boom"),
    "other": lambda: KeyError("other"),
    "give_up": lambda: GiveUp("no such card"),
    "retry_after": lambda: RetryAfter("200ms"),
    "snooze": lambda: Snooze(0.1),
    "ignore": Ignore,
    "reject": lambda: Reject("no", requeue=False),
    "requeue": lambda: Reject("later", requeue=True),
    "huge": lambda: ValueError("x" * 1_000_000),
    "nul": lambda: ValueError("a\0b \ud800 😀"),
    "unprintable": Unprintable,
    "memory": MemoryError,
    "interrupt": KeyboardInterrupt,
}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def act(task, name, script):
    steps = script.split()
    step = steps[min(len(notes("start", name)), len(steps) - 1)]
    request = task.request
    occurrence = getattr(request, "scheduled_for", None)
    note(
        *("start", name),
        id=request.id,
        retries=request.retries,
        headers=request.headers,
        route=request.delivery_info,
        occurrence=occurrence and occurrence.isoformat(),
    )
    try:
        for action in step.split("+"):
            perform(task, name, action)
    finally:
        note("end", name)
    return name


def perform(task, name, action):
    verb, _, argument = action.partition(":")
    if verb in ERRORS:
        raise ERRORS[verb]()
    if verb == "die":
        die()
    elif verb == "kill_worker":
        os.kill(os.getppid(), signal.SIGKILL)
        die()
    elif verb == "company":
        while sum(run["name"] != name for run in notes("start")) < int(argument):
            time.sleep(0.02)
    elif verb == "lock":
        Entry.objects.select_for_update().get(pk=Entry.objects.get(name=argument).pk)
        note("locked", argument)
    elif verb == "exit":
        sys.exit(3)
    elif verb == "wait":
        wait_at(argument or name)
    elif verb == "wait_deafly":
        with suppress(BaseException):
            wait_at(name)
    elif verb == "program":
        subprocess.Popen("sleep 60; true", shell=True).wait()
    elif verb == "needs" and not is_open(argument):
        raise ConnectionError(argument)
    elif verb == "sleep":
        time.sleep(float(argument))
    elif verb == "gil":
        ctypes.PyDLL(None).sleep(int(argument))
    elif verb == "spin":
        deadline = time.monotonic() + float(argument)
        while time.monotonic() < deadline:
            pass
    elif verb == "write":
        Entry.objects.create(name=name)
    elif verb == "enqueue":
        work.delay(argument)
    elif verb == "progress":
        task.update_state(state="PROGRESS", meta={"done": 1})
    elif verb == "retry":
        raise task.retry(countdown=float(argument) if argument else None)


def record_give_up(task, job):
    name = job.args[0] if job.args else job.id
    note("hook", name, id=job.id, attempts=job.attempts, error=job.error, reason=job.reason)
    if name.startswith("hook-raises") and first_time(name):
        raise RuntimeError("the hook failed")
    if name.startswith("hook-dies") and first_time(name):
        die()
    if name.startswith("hook-waits"):
        wait_at(name)


class Watched(ReliableTask):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note("on_failure", task_id, error=type(exc).__name__)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note("on_retry", task_id)


class AtomicWatched(AtomicTask, Watched):
    pass


def scripted(label, decorator=reliable_task, **options):
    def body(self, name, script="ok", key=None, host=None):
        return act(self, name, script)

    if decorator is reliable_task:
        options = {"base": Watched, "on_give_up": record_give_up} | options
    return decorator(name=f"shop.{label}", bind=True, **options)(body)


work = scripted("work", backoff=QUICK)
once = scripted("once", backoff=[])
patient = scripted("patient", backoff=["1h"])
timed = scripted("timed", backoff=Backoff([0.5, 1, 2], jitter=0))
picky = scripted("picky", backoff=QUICK, retry_on=(ValueError, KeyError), give_up_on=KeyError)
atomic = scripted("atomic", base=AtomicWatched, backoff=QUICK)
idempotent = scripted("idempotent", base=IdempotentTask, backoff=QUICK)
keyed = scripted("keyed", backoff=QUICK, idempotency_key="{key}")
singleton = scripted("singleton", backoff=QUICK, idempotency_key="{key}", idempotency_ttl=0)
ordered = scripted("ordered", backoff=Backoff([0.05] * 20), ordering_key="line:{key}")
ordered_once = scripted("ordered_once", backoff=[], ordering_key="line:{key}")
guarded = scripted("guarded", backoff=[0.05] * 50, breaker=Breaker("{host}", 3, cool_off=2))
skipping = scripted("skipping", backoff=[], breaker=Breaker("{host}", 2, "1h", max_wait=0))
impatient = scripted("impatient", backoff=[], breaker=Breaker("{host}", 1, "1h", max_wait=1))
guarded_line = scripted(
    "guarded_line", backoff=[0.05] * 50, ordering_key="{key}", breaker=Breaker("{host}", 2, 1)
)
limited = scripted("limited", backoff=QUICK, time_limit=1)
limited_atomic = scripted("limited_atomic", base=AtomicWatched, backoff=QUICK, time_limit=1)
soft_limited = scripted("soft_limited", backoff=QUICK, soft_time_limit=0.5)
slow_lane = scripted("slow_lane", backoff=QUICK, rate_limit="1/s")
late_ack = scripted("late_ack", backoff=QUICK, acks_late=True, reject_on_worker_lost=True)
tracked = scripted("tracked", backoff=["1h"], track_started=True)
quiet = scripted("quiet", backoff=QUICK, ignore_result=True)
celery_style = scripted(
    "celery_style", autoretry_for=(ValueError,), max_retries=2, default_retry_delay=0.1
)
recovery_only = scripted("recovery_only", retry_on=(), backoff=QUICK)
plain = scripted("plain", decorator=shared_task)


def adder(label, decorator, **options):
    def add(self, total, amount, script="ok"):
        act(self, f"{label}{amount}", script)
        return (sum(total) if isinstance(total, list) else total) + amount

    return decorator(name=f"shop.{label}", bind=True, **options)(add)


add = adder("add", reliable_task, backoff=QUICK)
atomic_add = adder("atomic_add", reliable_task, base=AtomicTask, backoff=QUICK)
keyed_add = adder("keyed_add", reliable_task, base=IdempotentTask, backoff=QUICK)
plain_add = adder("plain_add", shared_task)


@reliable_task(name="shop.replacing", bind=True, backoff=QUICK)
def replacing(self, total, kind):
    note("start", f"replacing-{kind}")
    replacement = {
        "task": lambda: add.si(total, 100, "fail ok"),
        "plain": lambda: plain_add.si(total, 100),
        "chain": lambda: chain(add.si(total, 60), add.s(40)),
        "group": lambda: group(add.si(total, 60), add.si(0, 40)),
    }
    return self.replace(replacement[kind]())


@reliable_task(name="shop.counting_down", bind=True, base=AtomicTask, backoff=[0.1] * 5)
def counting_down(self, left, crash_at=None):
    note("start", "counting_down", left=left, retries=self.request.retries)
    Entry.objects.create(name=f"left{left}")
    if left == crash_at and first_time("crash"):
        die()
    if left:
        raise self.retry(args=(left - 1,))
    return "lift-off"


@shared_task(name="shop.errback")
def errback(request, exc, traceback):
    note("errback", request.id, error=type(exc).__name__)


class Order(pydantic.BaseModel):
    cents: int


@reliable_task(name="shop.priced", bind=True, pydantic=True, base=IdempotentTask, backoff=QUICK)
def priced(self, order: Order, script: str = "ok") -> Order:
    act(self, "priced", script)
    return Order(cents=order.cents * 2)


@reliable_task(name="shop.repriced", bind=True, pydantic=True, ordering_key="{order.cents}")
def repriced(self, order: Order) -> None:
    if self.request.retries < 2:
        raise self.retry(args=(order,) if self.request.retries else None, countdown=0)


@reliable_task(name="shop.echo")
def echo(value=None):
    return value


@reliable_task(name="shop.unserialisable")
def unserialisable():
    return object()


@reliable_task(name="shop.stubborn", backoff=[0], time_limit=1)
def stubborn():
    """Outlives SIGTERM, so its process lasts until the pool's SIGKILL."""
    earlier = [run["pid"] for run in notes("start", "stubborn")]
    alive = [
        each.pid for each in psutil.process_iter(["status"]) if each.info["status"] != "zombie"
    ]
    note("start", "stubborn", overlaps=not set(earlier).isdisjoint(alive))
    if not earlier:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        wait_at("never")


@reliable_task(name="shop.paging", bind=True, idempotency_key="{account}")
def paging(self, account, page):
    note("start", "paging", page=page)
    return self.replace(paging.s(account, page + 1)) if page < 3 else page


@reliable_task(name="shop.posting", bind=True, base=AtomicTask, idempotency_key="{key}")
def posting(self, key, replacement=None, retry_first=False):
    """Writes once, and then replaces itself with the signature that it was given."""
    if retry_first and not self.request.retries:
        raise self.retry(countdown=0)
    Entry.objects.create(name=str(key))
    return self.replace(self.app.signature(replacement)) if replacement else key


@shared_task(name="shop.plain_replacing", bind=True)
def plain_replacing(self, replacement):
    return self.replace(self.app.signature(replacement))


@reliable_task(name="shop.moving", bind=True, ordering_key="{key}", breaker=Breaker("{host}"))
def moving(self, key, host, to=None):
    if to:
        raise self.retry(args=to, countdown=0)


@shared_task(name="shop.broken_errback")
def broken_errback(request, exc, traceback):
    note("errback", request.id)
    raise RuntimeError("the errback failed")


@reliable_task(name="shop.brief", backoff=QUICK)
def brief(name=None):
    """So short that a worker claims it ahead. With a name, it waits at that gate."""
    if name:
        note("start", name)
        wait_at(name)
