"""The tasks that need more than version 0.1.0."""

import asyncio
import os
import signal
import time

from celery import current_task
from django.db import transaction

from celery_reliable import Concurrency, Debounce, GiveUp, Rate, current_job, reliable_task

from .bases import Atomic, Recorded
from .features import PAGES, SECRET
from .flow_control import PERIOD, PLACES, STARTS
from .journal import note
from .models import Item, Repair, StepEffect
from .resuming import NAP
from .tasks import keyed

try:
    from django.tasks import task as django_task
except ImportError:  # before Django 6
    from django_tasks import task as django_task

#: Seconds between a working body's lines in the journal.
TICK = 0.025
PER_TENANT = Concurrency("{tenant}", PLACES)


class Working(Recorded):
    def work(self, seconds, flaky):
        """It keeps writing, so that the journal shows when it was killed, whoever did that."""
        for _ in range(round(seconds / TICK)):
            time.sleep(TICK)
            note("alive", self.request.id, self.claim)
        if flaky and not self.request.retries:
            raise ConnectionError("the first attempt fails")
        note("return", self.request.id, self.claim)


class Resumable(Recorded):
    def tell(self, event, name, *tags):
        note(event, name, self.claim, tags)

    def step(self, name, step, work):
        """Its value is the claim under which it ran."""

        def run():
            self.tell("ran", name, step)
            work()
            return self.claim

        return current_job().step(step, run)

    def plain_step(self, name, step, seconds=0):
        self.tell("stepped", name, step, self.step(name, step, lambda: time.sleep(seconds)))

    def fail_at(self, place, failing):
        if place == failing and current_job().attempt == 1:
            raise ConnectionError("the first attempt fails")


@reliable_task(base=Recorded, backoff=[0.1, 0.1])
def poison(name):
    worker = os.getsid(0)  # on every pool, as each worker leads a session of its own
    note("poison", worker)
    os.kill(worker, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


@reliable_task(base=Atomic, bind=True)
def mailing(self, name, items=(0, 1, 2)):
    if len(items) == 1:
        self.effect(f"{name}/{items[0]}")
    else:
        for item in items:
            self.retry((name, [item]), countdown=0, throw=False)


@reliable_task(base=Atomic, bind=True, idempotency_key="{name}")
def batches(self, name, page=0):
    self.effect(f"{name}/{page}")
    if page < 2:
        self.delay(name, page + 1)


@reliable_task(base=Working, bind=True, queue="limited", limits=[PER_TENANT])
def limited(self, name, tenant, seconds, flaky):
    self.work(seconds, flaky)


@reliable_task(
    base=Working,
    bind=True,
    queue="limited",
    limits=[PER_TENANT, Rate("{vendor}", f"{STARTS}/{PERIOD}s")],
)
def metered(self, name, tenant, vendor, flaky):
    self.work(TICK, flaky)


@reliable_task(
    base=Working,
    bind=True,
    queue="debounced",
    debounce=Debounce("{document}", wait="200ms", max_wait="1s"),
)
def debounced(self, name, document, flaky):
    self.work(0.4, flaky)


@reliable_task(base=Resumable, bind=True)
def stepped(self, name, failing, seconds):
    """Each of its parts lasts `seconds`."""
    self.plain_step(name, "first", seconds)
    self.fail_at("step", failing)
    with transaction.atomic():
        value = self.step(name, "atomic", lambda: StepEffect.objects.create(name=name))
        time.sleep(seconds)
        self.fail_at("transaction", failing)
    self.tell("stepped", name, "atomic", value)
    for item in current_job().iterate("items", Item.objects.all()):
        time.sleep(seconds)
        self.fail_at(f"item{item.pk}", failing)
        self.tell("item", name, item.pk)
    self.plain_step(name, "last")
    self.fail_at("end", failing)


@reliable_task(base=Resumable, bind=True)
def waiting(self, name, failing):
    self.plain_step(name, "first")
    self.tell("sleep", name)
    current_job().sleep("nap", NAP)
    self.tell("wait", name)
    self.tell("received", name, current_job().wait_for(name))
    self.fail_at("end", failing)


@reliable_task(base=Resumable, bind=True)
async def awaited(self, name, failing):
    async def step(which):
        async def run():
            self.tell("ran", name, which)
            await asyncio.sleep(0)
            return self.claim

        self.tell("stepped", name, which, await current_job().step(which, run))

    await asyncio.gather(step("left"), step("right"))
    self.fail_at("step", failing)
    await keyed.adelay(f"{name}/child")
    self.fail_at("end", failing)
    return name


@django_task(takes_context=True)
def native(context, name, flaky):
    claim = current_task.request.reliable_attempt.claim.token
    note("start", context.task_result.id, claim, [name])
    if flaky and context.attempt == 1:
        raise ConnectionError("the first attempt fails")
    return name


@reliable_task(base=Atomic, bind=True, tags=["order:{name}"])
def tracked(self, name):
    self.effect(name)
    for page in range(PAGES):
        current_job().progress(page + 1, PAGES)
    return name


@reliable_task(base=Recorded, bind=True, secret_args=["word"])
def secretive(self, name, *, word):
    if not self.request.retries:
        raise ConnectionError(f"the service refused {word}")
    return name if word == SECRET + name else "another word"


@reliable_task(base=Atomic, bind=True, queue="limited")
def doomed(self, name):
    """It lasts long enough for an operator to cancel it while it runs."""
    self.effect(name)
    time.sleep(0.5)


@reliable_task(base=Atomic, bind=True)
def fragile(self, name):
    self.effect(name)
    if not Repair.objects.filter(job_id=self.request.id).exists():
        raise GiveUp("an operator has to repair it")
