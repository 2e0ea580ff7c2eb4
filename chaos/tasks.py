"""The tasks that version 0.1.0 can run too."""

import time

from celery_reliable import Breaker, IdempotentTask, reliable_task

from .bases import Atomic, Recorded, Unwatched
from .features import COOL_OFF, FAILURES


class Scheduled(Atomic, IdempotentTask):
    pass


@reliable_task(base=Recorded, bind=True)
def plain(self, name, flaky):
    if flaky and not self.request.retries:
        raise ConnectionError("the first attempt fails")


@reliable_task(base=Unwatched, ignore_result=True)
def brief(name):
    pass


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
def slow(self, name):
    """Its rerun lasts long enough for a frozen first attempt to wake up beside it."""
    self.effect(name)
    time.sleep(3 if self.request.retries else 1.5)


@reliable_task(base=Scheduled, bind=True)
def scheduled(self, name):
    self.effect(f"{name}@{self.request.scheduled_for.timestamp():.0f}")


@reliable_task(base=Recorded, bind=True)
def replacing(self, name):
    return self.replace(relay.si(name, 0) | relay.s(1) | relay.s(2))


@reliable_task(base=Recorded, queue="limited", breaker=Breaker("{service}", FAILURES, COOL_OFF))
def guarded(name, service, down_until):
    if time.monotonic() < down_until:
        raise ConnectionError("the service is down")


@reliable_task(base=Recorded, queue="limited")
def timed(name):
    pass
