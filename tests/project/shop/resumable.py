"""Tasks that use `current_job()`.

A `plan` says what happens at a point of the body, in the words of `tasks.perform`: the first
time that the job gets there, the second time, and so on. A last word that ends in "!" repeats.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

from django.db import connection, transaction

from celery_reliable import AtomicTask, Concurrency, Rate, current_job, reliable_task, send_event
from tests.harness.waiting import wait_for

from .journal import first_time, is_open, note
from .models import Entry
from .tasks import QUICK, perform

STEPS = "abcde"
#: The steps that are inside ``atomic()``.
ATOMIC = "bd"


@contextmanager
def run_of(name, plan=None):
    """Gives the job, and a function to call at each point."""

    def at(point):
        for n, word in enumerate((plan or {}).get(point, "").split()):
            if word.endswith("!") or first_time(f"{name} {point} {n}"):
                note("at", name, point=point)
                for action in word.removesuffix("!").split("+"):
                    os._exit(1) if action == "crash" else perform(None, name, action)
                return

    note("start", name)
    try:
        yield current_job(), at
    except BaseException as error:
        note("end", name, error=type(error).__name__)
        raise
    note("end", name, error=None)


def task(label, **options):
    return reliable_task(name=f"shop.{label}", **options)


def take_steps(name, plan=None):
    """Each step's value says which process ran it. A deploy changes them with the variable."""

    def work(step):
        note("step", name, step=step)
        if step in ATOMIC:
            Entry.objects.create(name=f"{name}: {step}")
        at(f"in {step}")
        return [step, os.getpid()]

    values = []
    with run_of(name, plan) as (job, at):
        for step in os.environ.get("SHOP_STEPS", STEPS):
            with transaction.atomic() if step in ATOMIC else nullcontext():
                values.append(job.step(step, partial(work, step)))
                at(f"uncommitted {step}")
            at(f"after {step}")
    return values


stepping = task("stepping", backoff=QUICK)(take_steps)
stepping_once = task("stepping_once", backoff=[])(take_steps)


@task("stepping_in_threads", backoff=QUICK)
def stepping_in_threads(name, plan):
    def take(number):
        try:
            with transaction.atomic():
                entry = partial(Entry.objects.create, name=f"{number:03}")
                return job.step(f"step {number}", lambda: entry().name)
        finally:
            at(f"after {number}")
            connection.close()

    with run_of(name, plan) as (job, at), ThreadPoolExecutor(4) as threads:
        return list(threads.map(take, range(40)))


def is_a_lock_awaited():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted")
        return cursor.fetchone()


@task("awaited_by_its_thread", backoff=[])
def awaited_by_its_thread():
    """Its next step has to ask about the claim while its thread waits for its transaction."""
    job = current_job()
    with ThreadPoolExecutor(1) as threads, transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        job.checkpoint("the body's")
        threads.submit(job.checkpoint, "the thread's")
        wait_for(is_a_lock_awaited)
        job.step("next", int)
    return job.last_checkpoint


@task("recording", backoff=QUICK)
def recording(name, plan):
    """Swallows every error, as careless code does."""
    with run_of(name, plan) as (job, at):
        at("top")
        job.progress(os.getpid())
        try:
            job.checkpoint(os.getpid())
        except Exception:
            note("swallowed", name)
        at("end")


@task("overdoing", backoff=QUICK)
def overdoing(name):
    """Records one step, and then goes past the limit that `name` stands for."""

    def write(value):
        Entry.objects.create(name=name)
        return value

    with run_of(name) as (job, _):
        job.step("fine", lambda: 1)
        if name == "many":
            for n in range(100):
                job.step(f"step {n}", lambda: None)
        value = "x" * 300_000 if "large" in name else object()
        with transaction.atomic():
            if "step" in name:
                job.step("bad", partial(write, value))
            elif "payload" in name:
                send_event("bad", write(value))
            else:
                stepping.apply_async([write("tagged")], tags=range(51))


def go_through_rows(name, plan=None, order="pk"):
    """An item's point is its name."""
    with run_of(name, plan) as (job, at):
        for row in job.iterate("rows", Entry.objects.order_by(order)):
            note("item", name, item=row.name)
            at(row.name)


iterating = task("iterating", backoff=QUICK)(go_through_rows)
iterating_once = task("iterating_once", backoff=[])(go_through_rows)


@task("until_stopped", backoff=QUICK)
def until_stopped(name):
    with run_of(name) as (job, _):
        while not (job.should_stop or is_open(name)):
            note("going", name) if first_time(f"{name} going") else time.sleep(0.02)
        note("stopped", name, told=job.should_stop)


@task("until_stopping", backoff=[])
def until_stopping(name, stops):
    """At each item in `stops`, it is at work until it is told to stop."""
    with run_of(name) as (job, _):
        for row in job.iterate("rows", Entry.objects.all()):
            note("item", name, item=row.name)
            while row.name in stops and not job.should_stop:
                time.sleep(0.02)


def wait_or_sleep(name, event=None, seconds=None, plan=None, key=None, line=None):
    with run_of(name, plan) as (job, at):
        job.step("before", lambda: note("step", name, step="before"))
        try:
            payload = job.wait_for(event, seconds) if event else job.sleep("nap", seconds)
        except TimeoutError:
            payload = "timed out"
        except Exception:
            payload = "a suspension was caught"
        finally:
            at("leaving")  # before the ledger knows of a suspension
        note("woke", name, payload=payload)
        at("awake")
    return payload


waiting = task("waiting", backoff=[])(wait_or_sleep)
waiting_in_line = task(
    "waiting_in_line", backoff=[], limits=[Concurrency("place:{key}", 1)], ordering_key="{line}"
)(wait_or_sleep)


def report(name, total):
    """Counts until its gate opens, is silent until the next does, and counts to the end."""
    with run_of(name, {"silent": f"wait:{name}-end"}) as (job, at):
        Entry.objects.create(name=name)
        while not is_open(name):
            for done in range(1, 1000):
                job.progress(done, total, "counting")
        job.progress(1000, total, "silent")
        at("silent")
        for done in range(1000, total + 1):
            job.progress(done, total, "last")


reporting = task("reporting", backoff=[])(report)
reporting_atomically = task("reporting_atomically", base=AtomicTask, backoff=[])(report)


@task("oversized")
def oversized():
    return "x" * 300_000


#: A deploy removes its limit, by setting the variable.
@task("once_rated", limits=[] if "SHOP_NO_RATE" in os.environ else [Rate("once", "5/h")])
def once_rated(name):
    note("start", name)
