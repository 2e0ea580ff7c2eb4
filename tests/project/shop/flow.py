"""Scripted tasks with limits and debounces. `key` is a tenant, and `host` a vendor."""

import os

from celery_reliable import Breaker, Concurrency, Debounce, Rate, reliable_task

from .journal import note, wait_at
from .tasks import QUICK, AtomicWatched, scripted, work

THREE = Concurrency("tenant:{key}", 3)
ONE = Concurrency("one:{key}", 1)
ONE_OF_HOST = Concurrency("one:{host}", 1)
TEN_A_SECOND = Rate("vendor:{host}", "10/s")
TWO_AN_HOUR = Rate("vendor:{host}", "2/h")

capped = scripted("capped", backoff=[0.05] * 20, limits=[THREE])
single = scripted("single", backoff=["1h"], limits=[ONE])
single_atomic = scripted(
    "single_atomic", base=AtomicWatched, backoff=QUICK, limits=[ONE, TEN_A_SECOND]
)
rated = scripted("rated", backoff=[0] * 5, limits=[TEN_A_SECOND])
hourly = scripted("hourly", backoff=QUICK, limits=[TWO_AN_HOUR])
paced = scripted("paced", backoff=QUICK, limits=[Rate("{host}", "2/10s"), Rate("{host}", "4/m")])
export = scripted(
    "export", backoff=QUICK, limits=[THREE, TEN_A_SECOND, Rate("vendor:{host}", "15/2s")]
)
forwards = scripted("forwards", backoff=QUICK, limits=[ONE, ONE_OF_HOST])
backwards = scripted("backwards", backoff=QUICK, limits=[ONE_OF_HOST, ONE])
single_line = scripted(
    "single_line",
    backoff=[0.05] * 50,
    limits=[ONE],
    ordering_key="line:{host}",
    breaker=Breaker("{host}", 2, 1),
)
single_guarded = scripted(
    "single_guarded", backoff=[], limits=[ONE], breaker=Breaker("{host}", 1, "1h")
)
#: The size of its limit is the argument `host`.
tiered = scripted(
    "tiered",
    backoff=QUICK,
    limits=[Concurrency("tier:{key}", lambda name, script, key, host: host)],
)
#: A deploy changes these two, by setting the variables.
deployed = scripted("deployed", limits=[Concurrency("deployed", os.environ.get("SHOP_PLACES", 2))])
deployed_rate = scripted(
    "deployed_rate", limits=[Rate("deployed", os.environ.get("SHOP_RATE", "2/h"))]
)

debounced = scripted("debounced", backoff=["1h"], debounce=Debounce("{key}", wait=1))
bounded = scripted("bounded", backoff=QUICK, debounce=Debounce("{key}", wait=1, max_wait=3))
debounced_single = scripted(
    "debounced_single", backoff=QUICK, debounce=Debounce("{key}", 1, 3), limits=[ONE_OF_HOST]
)


@reliable_task(name="shop.moving_tenant", bind=True, limits=[ONE])
def moving_tenant(self, key, to=None):
    note("start", f"at {key}")
    if to:
        raise self.retry(args=(to,), countdown=0)


single_hourly = scripted("single_hourly", backoff=QUICK, limits=[ONE, TWO_AN_HOUR])
capped_atomic = scripted(
    "capped_atomic", base=AtomicWatched, backoff=QUICK, limits=[THREE, TEN_A_SECOND]
)
debounced_briefly = scripted("debounced_briefly", backoff=QUICK, debounce=Debounce("{key}", 0.05))
debounced_for_long = scripted("debounced_for_long", backoff=QUICK, debounce=Debounce("{key}", "1h"))


@reliable_task(name="shop.single_replacing", bind=True, limits=[ONE])
def single_replacing(self, name, key):
    """Its replacement has no limit, and waits at the gate "heir"."""
    note("start", name)
    wait_at(name)
    note("end", name)
    return self.replace(work.si("heir", "wait"))


@reliable_task(name="shop.noted", backoff=QUICK)
def noted(name):
    """For backlogs, as a scripted task reads the whole journal each time."""
    note("start", name)
