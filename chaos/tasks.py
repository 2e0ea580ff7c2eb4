import os
import signal
import time

from django.db import transaction

from celery_reliable import (
    AtomicTask,
    Concurrency,
    Debounce,
    IdempotentTask,
    Rate,
    ReliableTask,
    current_job,
    reliable_task,
)

from .flow_control import PERIOD, PLACES, STARTS
from .journal import note
from .models import Effect, Item, StepEffect
from .resuming import NAP

#: Seconds between a working body's lines in the journal.
TICK = 0.025
PER_TENANT = Concurrency("{tenant}", PLACES)


class Unwatched(ReliableTask):
    """Nothing hears of its success, so its slot does not wait for that to be recorded."""

    backoff = [0.2] * 30  # enough that only the failing jobs give up
    queue = "celery"

    @property
    def claim(self):
        return self.request.reliable_attempt.claim.token

    def __call__(self, *args, **kwargs):
        texts = [each for each in args if isinstance(each, str)]
        note("start", self.request.id, self.claim, [self.name, self.queue, *texts])
        return super().__call__(*args, **kwargs)

    def on_give_up(self, job):
        note("hook", job.id)


class Recorded(Unwatched):
    def on_success(self, retval, task_id, args, kwargs):
        note("accepted", task_id, self.claim)


class Working(Recorded):
    def work(self, seconds, flaky):
        """It keeps writing, so that the journal shows when it was killed, whoever did that."""
        for _ in range(round(seconds / TICK)):
            time.sleep(TICK)
            note("alive", self.request.id, self.claim)
        if flaky and not self.request.retries:
            raise ConnectionError("the first attempt fails")
        note("return", self.request.id, self.claim)


class Atomic(Recorded, AtomicTask):
    def effect(self, name):
        Effect.objects.create(name=name, job_id=self.request.id, claim=self.claim)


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


class Scheduled(Atomic, IdempotentTask):
    pass


@reliable_task(base=Recorded, bind=True)
def plain(self, name, flaky):
    if flaky and not self.request.retries:
        raise ConnectionError("the first attempt fails")


@reliable_task(base=Unwatched)
def brief(name):
    pass


@reliable_task(base=Recorded, backoff=[0.1, 0.1])
def poison(name):
    os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


@reliable_task(base=Recorded, backoff=[0.1])
def failing(name):
    raise ValueError("every attempt fails")


@reliable_task(base=Atomic, bind=True)
def atomic(self, name):
    self.effect(name)


@reliable_task(base=Atomic, bind=True, idempotency_key="{key}")
def keyed(self, key):
    self.effect(key)


@reliable_task(base=Atomic, bind=True, ordering_key="{key}")
def ordered(self, name, key, flaky):
    self.effect(name)
    if flaky and not self.request.retries:
        raise ConnectionError("the first attempt fails")


@reliable_task(base=Atomic, bind=True)
def relay(self, name, step):
    self.effect(f"{name}/{step}")
    return name


@reliable_task(base=Atomic, bind=True)
def member(self, name, part):
    self.effect(f"{name}/{part}")
    return f"{name}/{part}"


@reliable_task(base=Atomic, bind=True)
def gather(self, results, name):
    if results == [f"{name}/{part}" for part in range(3)]:
        self.effect(f"{name}/all")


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


@reliable_task(base=Atomic, bind=True)
def slow(self, name):
    """Its rerun lasts long enough for a frozen first attempt to wake up beside it."""
    self.effect(name)
    time.sleep(3 if self.request.retries else 1.5)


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


@reliable_task(base=Scheduled, bind=True)
def scheduled(self, name):
    self.effect(f"{name}@{self.request.scheduled_for.timestamp():.0f}")
