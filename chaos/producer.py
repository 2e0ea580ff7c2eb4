"""Enqueues a seeded mix of jobs until it is killed: ``python -m chaos.producer NAME SEED RATE``."""

import itertools
import json
import random
import sys
import time

import django
from celery import chain, chord
from django.db import Error, connection, transaction

from .celery import sabotage

django.setup()
sabotage()

from . import events, tasks  # noqa: E402
from .journal import subjects  # noqa: E402
from .models import Order  # noqa: E402

MIX = {
    "plain": 14,
    "brief": 20,
    "atomic": 10,
    "keyed": 12,
    "ordered": 10,
    "failing": 5,
    "chain": 4,
    "chord": 3,
    "mailing": 2,
    "batches": 2,
    "debounced": 7,
    "limited": 1,
    "metered": 1,
    "stepped": 2,
    "waiting": 2,
    "inbox": 5,
}
#: One canvas for all calls.
CHAIN = chain(tasks.relay.s(step) for step in range(3))
BATCH = 5
#: Calls for one limit's key come so many at once, so that it binds however slow the run is.
BURST = 7
#: Where the first attempt of a job with steps fails, if anywhere.
FAILURES = ("nowhere", "step", "transaction", "item40", "end")
INTO_INBOX = "INSERT INTO celery_reliable_inbox (task, args) VALUES (%s, %s)"


def calls(name, producer, rng):
    (kind,) = rng.choices(list(MIX), list(MIX.values()))
    if kind in ("limited", "metered"):
        shared = rng.randrange(3)
        return [limited_call(kind, f"{name}/{n}", shared, rng) for n in range(BURST)]
    return [call(kind, name, producer, rng)]


def limited_call(kind, name, shared, rng):
    flaky = rng.random() < 0.1
    if kind == "limited":
        key = f"tenant-{shared}"
        result = tasks.limited.delay(name, key, 0.2, flaky)
    else:
        key = f"vendor-{shared}"
        result = tasks.metered.delay(name, f"tenant-{rng.randrange(3)}", key, flaky)
    return Order(name=name, kind=kind, key=key, job_id=result.id)


def call(kind, name, producer, rng):
    key, flaky = "", rng.random() < 0.1
    if kind == "plain":
        result = tasks.plain.delay(name, flaky)
    elif kind == "keyed":  # every producer draws from the same few, and they move on with time
        key = f"key-{int(time.monotonic())}-{rng.randrange(6)}"
        result = tasks.keyed.delay(key)
    elif kind == "ordered":
        key = f"{producer}-line{rng.randrange(4)}"  # unlike any name, as both are tags
        result = tasks.ordered.delay(name, key, flaky)
    elif kind == "debounced":  # a new key every two seconds, so there are many last calls
        key = f"document-{int(time.monotonic() / 2)}"
        result = tasks.debounced.delay(name, key, rng.random() < 0.3)
    elif kind == "inbox":
        key = f"{producer}-sql{rng.randrange(2)}"
        with connection.cursor() as cursor:
            cursor.execute(INTO_INBOX, [tasks.ordered.name, json.dumps([name, key, flaky])])
        return Order(name=name, kind=kind, key=key, job_id="")
    elif kind == "stepped":
        result = tasks.stepped.delay(name, rng.choice(FAILURES), 0)
    elif kind == "waiting":
        if rng.random() < 0.3:
            events.send(name, "early")
        result = tasks.waiting.delay(name, rng.choice(FAILURES))
    elif kind == "chain":
        result = CHAIN.delay(name)
    elif kind == "chord":
        result = chord(tasks.member.s(name, part) for part in range(3))(tasks.gather.s(name))
    else:
        result = getattr(tasks, kind).delay(name)
    return Order(name=name, kind=kind, key=key, job_id=result.id)


def send_an_event(payload, rng):
    """For a job of any producer, whose wait is about to begin, has begun, or is over."""
    if names := subjects("wait", 50_000)[-3:]:
        with transaction.atomic():
            events.send(rng.choice(names), payload)
            transaction.set_rollback(rng.random() < 0.3)


def main(producer, seed, rate):
    rng, names = random.Random(f"{seed}{producer}"), (f"{producer}-{n}" for n in itertools.count())
    while True:
        began = time.monotonic()
        try:
            with transaction.atomic():
                batch = [calls(next(names), producer, rng) for _ in range(BATCH)]
                Order.objects.bulk_create(itertools.chain(*batch))
                transaction.set_rollback(rng.random() < 0.05)
            if rng.random() < 0.3:
                send_an_event(next(names), rng)
        except Error:  # the database crashed, or two producers took two keys in opposite orders
            connection.close()
        time.sleep(max(began + BATCH / float(rate) - time.monotonic(), 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
