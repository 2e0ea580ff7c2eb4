"""The calls whose promises version 0.1.0 keeps too. Each kind is a method that returns orders."""

import time

from asgiref.sync import async_to_sync
from celery import chain, chord
from django.conf import settings

from . import tasks
from .features import CALLERS, COUNTDOWN, DOWN, EXPIRES
from .models import Order


class Mix:
    weights = {
        "plain": 14,
        "brief": 16,
        "many": 1,
        "atomic": 8,
        "adelay": 2,
        "keyed": 12,
        "ordered": 8,
        "lined_up": 1,
        "failing": 5,
        "chain": 4,
        "replacing": 1,
        "guarded": 1,
        "delayed": 1,
        "expiring": 1,
        "stale": 1,
        "chord": 3 * settings.HAS_RESULTS,  # that version counts them in the backend
    }
    cheap = ("plain", "brief", "many")
    #: The least seconds between a producer's calls of these kinds. Their jobs drain at a fixed
    #: pace, or hold a slot for long, so more of them at a higher rate would only pile up.
    gaps = {"guarded": 4}

    def __init__(self, producer, rng, cheap):
        self.producer, self.rng, self.not_before = producer, rng, {}
        self.shares = [
            weight * (cheap if kind in self.cheap else 1) for kind, weight in self.weights.items()
        ]

    def call(self, name):
        (kind,) = self.rng.choices(list(self.weights), self.shares)
        if time.monotonic() < self.not_before.get(kind, 0):
            kind = "brief"
        self.not_before[kind] = time.monotonic() + self.gaps.get(kind, 0)
        self.kind = kind
        return getattr(self, kind)(name)

    def between_batches(self, name):
        pass

    def order(self, name, result, key="", kind=None):
        return [Order(name=name, kind=kind or self.kind, key=key, job_id=result.id)]

    def flaky(self):
        return self.rng.random() < 0.1

    def line(self):
        return f"{self.producer}-line{self.rng.randrange(4)}"  # unlike any name, as both are tags

    def plain(self, name):
        return self.order(name, tasks.plain.delay(name, self.flaky()))

    def brief(self, name):
        return self.order(name, tasks.brief.delay(name))

    def many(self, name):
        return self._at_once(tasks.brief, [(f"{name}/{n}",) for n in range(5)])

    def lined_up(self, name):
        key = self.line()
        calls = [(f"{name}/{n}", key, self.flaky()) for n in range(3)]
        return self._at_once(tasks.ordered, calls, key, "ordered")

    def _at_once(self, task, calls, *more):
        pairs = zip(calls, task.delay_many(calls), strict=True)
        return [order for call, result in pairs for order in self.order(call[0], result, *more)]

    def atomic(self, name):
        return self.order(name, tasks.atomic.delay(name))

    def adelay(self, name):
        return self.order(name, async_to_sync(tasks.atomic.adelay)(name))

    def keyed(self, name):
        """Every producer draws from the same few keys, and they move on with time."""
        key = f"key-{int(time.monotonic())}-{self.rng.randrange(6)}"
        return self.order(name, tasks.keyed.delay(key), key)

    def ordered(self, name):
        key = self.line()
        return self.order(name, tasks.ordered.delay(name, key, self.flaky()), key)

    def failing(self, name):
        return self.order(name, tasks.failing.delay(name))

    def chain(self, name):
        return self.order(name, chain(tasks.relay.s(step) for step in range(3)).delay(name))

    def chord(self, name):
        members = (tasks.member.s(name, part) for part in range(3))
        return self.order(name, chord(members)(tasks.gather.s(name)))

    def replacing(self, name):
        return self.order(name, tasks.replacing.delay(name))

    def guarded(self, name):
        key, until = f"service-{name}", time.monotonic() + DOWN
        calls = [(f"{name}/{n}", key, until) for n in range(CALLERS)]
        return self._at_once(tasks.guarded, calls, key)

    def delayed(self, name):
        due = time.monotonic() + COUNTDOWN
        return self.order(name, tasks.timed.apply_async([name], countdown=COUNTDOWN), str(due))

    def expiring(self, name):
        """It is due about when it expires, so that either may win."""
        options = {"countdown": self.rng.uniform(0, EXPIRES), "expires": EXPIRES}
        return self.order(name, tasks.timed.apply_async([name], **options))

    def stale(self, name):
        options = {"countdown": 2 * EXPIRES, "expires": EXPIRES}
        return self.order(name, tasks.timed.apply_async([name], **options))
