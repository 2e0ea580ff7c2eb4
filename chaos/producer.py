"""Enqueues a seeded mix of jobs until it is killed: ``python -m chaos.producer NAME SEED RATE``."""

import itertools
import random
import sys
import time

import django
from celery import chain, chord
from django.db import Error, connection, transaction

from .celery import app  # noqa: F401

django.setup()

from . import tasks  # noqa: E402
from .models import Order  # noqa: E402

MIX = {
    "plain": 24,
    "brief": 24,
    "atomic": 14,
    "keyed": 12,
    "ordered": 10,
    "failing": 5,
    "chain": 4,
    "chord": 3,
    "mailing": 2,
    "batches": 2,
}
#: One canvas for all calls.
CHAIN = chain(tasks.relay.s(step) for step in range(3))
BATCH = 5


def call(name, producer, rng):
    (kind,) = rng.choices(list(MIX), list(MIX.values()))
    key, flaky = "", rng.random() < 0.1
    if kind == "plain":
        result = tasks.plain.delay(name, flaky)
    elif kind == "keyed":  # every producer draws from the same few, and they move on with time
        key = f"key-{int(time.monotonic())}-{rng.randrange(6)}"
        result = tasks.keyed.delay(key)
    elif kind == "ordered":
        key = f"{producer}-{rng.randrange(4)}"
        result = tasks.ordered.delay(name, key, flaky)
    elif kind == "chain":
        result = CHAIN.delay(name)
    elif kind == "chord":
        result = chord(tasks.member.s(name, part) for part in range(3))(tasks.gather.s(name))
    else:
        result = getattr(tasks, kind).delay(name)
    return Order(name=name, kind=kind, key=key, job_id=result.id)


def main(producer, seed, rate):
    rng, names = random.Random(f"{seed}{producer}"), (f"{producer}-{n}" for n in itertools.count())
    while True:
        began = time.monotonic()
        try:
            with transaction.atomic():
                Order.objects.bulk_create([call(next(names), producer, rng) for _ in range(BATCH)])
                transaction.set_rollback(rng.random() < 0.05)
        except Error:  # the database crashed, or two producers took two keys in opposite orders
            connection.close()
        time.sleep(max(began + BATCH / float(rate) - time.monotonic(), 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
