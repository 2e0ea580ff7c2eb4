"""Tasks that use Celery the way other people's projects do."""

import asyncio
import os
import sys

from asgiref.sync import async_to_sync
from celery import chord, group, shared_task
from celery.exceptions import Ignore, Reject
from django.db import transaction

from celery_reliable import AtomicTask, IdempotentTask, ReliableTask, reliable_task

from . import tasks
from .journal import first_time, note
from .models import Entry
from .tasks import QUICK, act


@reliable_task(name="shop.mailing", bind=True, retry_on=KeyError, backoff=QUICK, max_retries=2)
def mailing(self, items, then="ok", key=None):
    """An item fails as many times as it has exclamation marks, and is retried by itself."""
    for item in items:
        note("try", item, id=self.request.id, retries=self.request.retries)
        if self.request.retries < item.count("!") or (len(items) > 1 and "!" in item):
            self.retry(([item], "ok"), {"key": key}, countdown=0, throw=False)
        else:
            note("sent", item)
    if len(items) > 1:
        act(self, "batch", then)
    return items


@reliable_task(name="shop.insisting", bind=True, backoff=QUICK)
def insisting(self, how):
    note("start", how)
    if self.request.retries:
        return
    if how == "ignore":
        self.retry(countdown=0, throw=False)
        raise Ignore
    try:
        raise self.retry(countdown=0)
    except Exception as error:
        raise self.retry(exc=error, countdown=0) from None


@reliable_task(
    name="shop.postponing",
    bind=True,
    on_give_up=lambda task, job: note("hook", job.args[0][0], error=job.error),
)
def postponing(self, items):
    for item in items:
        self.retry(([item],), exc=ConnectionError("away"), countdown=120, throw=False)


class RetryingLate(ReliableTask):
    def on_failure(self, *_):
        self.retry(countdown=0, max_retries=1, throw=False)


retrying_late = tasks.scripted("retrying_late", base=RetryingLate, backoff=[])


@shared_task(name="shop.helper")
def helper(*args):
    roundabout.delay(*args)


@reliable_task(name="shop.roundabout", bind=True, idempotency_key="{account}", backoff=[])
def roundabout(self, account, page, how):
    note("start", f"page{page}")
    call, aside = (account, 1, how), plain_node.si(name="aside")
    ways = {
        "helper": lambda: helper(*call),
        "apply": lambda: helper.apply(call),
        "adelay": lambda: async_to_sync(self.adelay)(*call),
        "send_task": lambda: self.app.send_task(self.name, call),
        "chain": lambda: (aside | tasks.echo.si() | self.si(*call))(),
        "chord": lambda: chord([tasks.echo.si(), aside])(self.si(*call)),
        "link": lambda: aside.apply_async(link=self.si(*call)),
        "replace": lambda: (
            self.delay(*call) and self.replace(tasks.work.si("rest of page0").set(countdown=60))
        ),
    }
    if page == 0:
        ways[how]()


@shared_task(name="shop.resend")
def resend(request, exc, traceback):
    tasks.work.apply_async(("again",), task_id=request.id, countdown=60)


def batching(label, **options):
    def body(self, account, page, script="ok", literal=None):
        """Enqueues its next page, and only then does this one's work."""
        if page < 2:
            options = {"idempotency_key": literal} if literal else {}
            result = self.apply_async((account, page + 1, "ok", literal), **options)
            note("next", result.id, duplicate=result.duplicate)
        act(self, f"page{page}", script)

    return reliable_task(name=f"shop.{label}", bind=True, backoff=["1h"] * 2, **options)(body)


batches = batching("batches", idempotency_key="{account}")
single_batches = batching("single_batches", idempotency_key="{account}", idempotency_ttl=0)
atomic_batches = batching("atomic_batches", idempotency_key="{account}", base=AtomicTask)
ordered_batches = batching("ordered_batches", idempotency_key="{account}", ordering_key="{account}")
unkeyed_batches = batching("unkeyed_batches")


@reliable_task(name="shop.polling", bind=True, base=IdempotentTask)
def polling(self, name):
    note("start", name)
    if first_time(name):
        self.delay_many([(name,)])


@reliable_task(name="shop.own_id", bind=True, backoff=[])
def own_id(self):
    self.apply_async(task_id=self.request.id)


def send_again(task, job):
    note("hook", job.args[0], id=job.id)
    task.apply_async(job.args, task_id=job.id)


second_chance = tasks.scripted("second_chance", backoff=[], on_give_up=send_again)


@reliable_task(
    name="shop.booking",
    base=AtomicTask,
    idempotency_key="{event[id]}",
    ordering_key="bookings",
    on_give_up=lambda task, job: note("hook", job.reason, error=job.error, args=job.args),
)
def booking(event):
    note("start", "booking")


@reliable_task(name="shop.padded", ignore_result=True)
def padded(size):
    return {"id": 1, "padding": "x" * size}


@reliable_task(name="shop.fan_out", bind=True)
def fan_out(self, kind):
    if kind == "task":
        return tasks.echo.delay(1)
    return group(tasks.echo.s(1), tasks.echo.s(2)).delay()


@reliable_task(name="shop.opaque", ignore_result=True)
def opaque():
    return object()


@reliable_task(name="shop.requeueing", bind=True, acks_late=True)
def requeueing(self):
    note("start", "requeueing")
    if not self.request.delivery_info.get("redelivered"):
        raise Reject("no reason", requeue=True)


def leak(name):
    transaction.atomic().__enter__()
    Entry.objects.create(name=name)


leaking = reliable_task(name="shop.leaking")(leak)
atomic_leaking = reliable_task(name="shop.atomic_leaking", base=AtomicTask)(leak)
plain_leaking = shared_task(name="shop.plain_leaking")(leak)


def fork(name, status):
    note("start", name)
    Entry.objects.create(name=name)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == "raise":
        raise ValueError("in the child")
    if status != "return":
        sys.exit(status)
    return "from the child"


forking = reliable_task(name="shop.forking", backoff=[])(fork)
atomic_forking = reliable_task(name="shop.atomic_forking", base=AtomicTask, backoff=[])(fork)


@reliable_task(name="shop.with_commit_hook", base=AtomicTask)
def with_commit_hook(name):
    Entry.objects.create(name=name)
    transaction.on_commit(lambda: tasks.work.delay(f"after {name}"))


@reliable_task(name="shop.looping", bind=True, base=AtomicTask, backoff=[])
def looping(self, name, script):
    async def main():
        tasks.work.delay(f"from {name}")

    asyncio.run(main())
    act(self, name, script)


def tenant_of_process():
    return os.environ.get("TENANT")


SHARED_REPLACEMENT = tasks.add.si(0, 1)


@reliable_task(name="shop.replacing_alike", bind=True)
def replacing_alike(self):
    return self.replace(SHARED_REPLACEMENT | SHARED_REPLACEMENT)


def node(label, decorator):
    """One step of a random canvas. Its result shows every step that led to it."""

    def body(self, *args, name, fails=False, becomes=None):
        note("ran", name, args=None if name.endswith("errback") else args)
        if fails:
            raise ValueError(name)
        if becomes:
            return self.replace(self.app.signature(becomes))
        return [name.partition("/")[2], *args]

    options = {"backoff": []} if decorator is reliable_task else {}
    return decorator(name=f"shop.{label}", bind=True, **options)(body)


reliable_node, plain_node = node("reliable_node", reliable_task), node("plain_node", shared_task)


@reliable_task(name="shop.keyed_in_order", idempotency_key="{name}", ordering_key="all")
def keyed_in_order(name):
    note("start", name)


@reliable_task(name="shop.in_order", bind=True, ordering_key="all")
def in_order(self, name, becomes=None):
    note("start", name)
    if isinstance(becomes, list):
        self.replace(group([self.app.signature(each) for each in becomes]))
    elif becomes:
        self.replace(self.app.signature(becomes))
