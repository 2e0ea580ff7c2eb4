"""The whole mix."""

import json
import time

from celery import chain
from django.db import connection, transaction

from . import events, feature_tasks, tasks
from .features import SECRET
from .journal import subjects
from .mix import Mix
from .models import Order

#: One canvas for all calls.
CHAIN = chain(tasks.relay.s(step) for step in range(3))
#: Calls for one limit's key come so many at once, so that it binds however slow the run is.
BURST = 7
#: Where the first attempt of a job with steps fails, if anywhere.
FAILURES = ("nowhere", "step", "transaction", "item40", "end")
INTO_INBOX = "INSERT INTO celery_reliable_inbox (task, args) VALUES (%s, %s)"


class FullMix(Mix):
    weights = Mix.weights | {
        "chord": 3,
        "mailing": 2,
        "batches": 2,
        "debounced": 7,
        "limited": 1,
        "metered": 1,
        "stepped": 2,
        "waiting": 2,
        "inbox": 5,
        "awaited": 1,
        "native": 1,
        "tracked": 1,
        "secretive": 1,
        "doomed": 2,
        "fragile": 1,
    }
    gaps = Mix.gaps | {"limited": 3, "metered": 3, "doomed": 2}

    def between_batches(self, name):
        """An event for any producer's job, whose wait is about to begin, has begun, or is over."""
        if self.rng.random() < 0.3 and (names := subjects("wait", 50_000)[-3:]):
            with transaction.atomic():
                events.send(self.rng.choice(names), name)
                transaction.set_rollback(self.rng.random() < 0.3)

    def tenant(self):
        return f"tenant-{self.rng.randrange(3)}"

    def chain(self, name):
        return self.order(name, CHAIN.delay(name))

    def mailing(self, name):
        return self.order(name, feature_tasks.mailing.delay(name))

    def batches(self, name):
        return self.order(name, feature_tasks.batches.delay(name))

    def debounced(self, name):
        """A new key every two seconds, so there are many last calls."""
        key = f"document-{int(time.monotonic() / 2)}"
        return self.order(
            name, feature_tasks.debounced.delay(name, key, self.rng.random() < 0.3), key
        )

    def limited(self, name):
        key = self.tenant()
        return self._burst(name, key, feature_tasks.limited, lambda: (key, 0.2))

    def metered(self, name):
        key = f"vendor-{self.rng.randrange(3)}"
        return self._burst(name, key, feature_tasks.metered, lambda: (self.tenant(), key))

    def _burst(self, name, key, task, arguments):
        orders = []
        for each in (f"{name}/{n}" for n in range(BURST)):
            orders += self.order(each, task.delay(each, *arguments(), self.flaky()), key)
        return orders

    def stepped(self, name):
        return self.order(name, feature_tasks.stepped.delay(name, self.rng.choice(FAILURES), 0))

    def waiting(self, name):
        if self.rng.random() < 0.3:
            events.send(name, "early")
        return self.order(name, feature_tasks.waiting.delay(name, self.rng.choice(FAILURES)))

    def inbox(self, name):
        key = f"{self.producer}-sql{self.rng.randrange(2)}"
        with connection.cursor() as cursor:
            cursor.execute(INTO_INBOX, [tasks.ordered.name, json.dumps([name, key, self.flaky()])])
        return [Order(name=name, kind="inbox", key=key, job_id="")]

    def awaited(self, name):
        return self.order(name, feature_tasks.awaited.delay(name, self.rng.choice(FAILURES)))

    def native(self, name):
        return self.order(name, feature_tasks.native.enqueue(name, self.rng.random() < 0.3))

    def tracked(self, name):
        return self.order(name, feature_tasks.tracked.apply_async([name], tags=["chaos"]))

    def secretive(self, name):
        return self.order(name, feature_tasks.secretive.delay(name, word=SECRET + name))

    def doomed(self, name):
        countdown = self.rng.choice((0, 0, 2))
        return self.order(name, feature_tasks.doomed.apply_async([name], countdown=countdown))

    def fragile(self, name):
        return self.order(name, feature_tasks.fragile.delay(name))
