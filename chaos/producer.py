"""Enqueues the mix until it is killed: ``python -m chaos.producer NAME SEED RATE CHEAP``."""

import itertools
import random
import sys
import time

import django
from django.conf import settings
from django.db import Error, connection, transaction

from .celery import sabotage

django.setup()
sabotage()

from .models import Order  # noqa: E402

if settings.IS_RELEASE:
    from .mix import Mix
else:
    from .full_mix import FullMix as Mix

BATCH = 5


def main(producer, seed, rate, cheap):
    rng, names = random.Random(f"{seed}{producer}"), (f"{producer}-{n}" for n in itertools.count())
    mix = Mix(producer, rng, float(cheap))
    while True:
        began = time.monotonic()
        try:
            with transaction.atomic():
                batch = [mix.call(next(names)) for _ in range(BATCH)]
                Order.objects.bulk_create(itertools.chain(*batch))
                transaction.set_rollback(rng.random() < 0.05)
            mix.between_batches(next(names))
        except Error:  # the database crashed, or two producers took two keys in opposite orders
            connection.close()
        time.sleep(max(began + BATCH / float(rate) - time.monotonic(), 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
