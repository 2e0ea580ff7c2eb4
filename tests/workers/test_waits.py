"""Jobs that sleep, or wait for an event."""

from contextlib import suppress

from django.db import transaction

from celery_reliable import operations, send_event
from celery_reliable.models import Job, Kind, Phase
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.resumable import waiting, waiting_in_line
from tests.site import elsewhere, ended, job, outcomes, runs, started

from .resuming import noted, on, reached, start, suspended

#: Each event is sent as its job sets out to wait for it.
SENDER = """
from celery_reliable import send_event
note("ready", "")
for n in range({count}):
    wait_at(f"send{{n}}")
    with transaction.atomic():
        is_first = send_event(f"race{{n}}", os.getpid())
    note("sent", f"race{{n}}", is_first=is_first)
"""


def woke(name):
    return noted("woke", name, "payload")


@on("postgresql prefork", "mariadb threads", "sqlite gevent")
def test_a_job_wakes_once_whenever_its_event_is_sent(site, pool):
    count = 12
    senders = [site.script(SENDER.format(count=count)) for _ in range(3)]
    start(site, pool, concurrency=3)

    send_event("before", "early")
    assert (ended(waiting.delay("before", "before")).result, runs("before")) == ("early", 1)

    # The body has found no event, and the ledger does not yet know that it waits.
    during = waiting.delay("during", "during", plan={"leaving": "wait"})
    reached("during", "leaving")
    send_event("during", "in between")
    site.open_gate("during")
    assert (ended(during).result, runs("during")) == ("in between", 2)

    several = {name: waiting.delay(name, "after") for name in ("one", "other")}
    suspended(*several.values())
    with suppress(ZeroDivisionError), transaction.atomic():
        assert send_event("after", "rolled back")
        raise ZeroDivisionError
    assert [send_event("after", {"n": n}) for n in range(2)] == [True, False]
    for name, result in several.items():
        assert (ended(result).attempts, runs(name), woke(name)) == (1, 2, [{"n": 0}])

    wait_for(lambda: len(notes("ready")) == len(senders))
    racing = {}
    for n in range(count):
        plan = {"leaving": f"sleep:{n % 4 / 100}"}
        racing[f"race{n}"] = waiting.delay(f"race{n}", f"race{n}", plan=plan)
        site.open_gate(f"send{n}")
        wait_for(lambda: len(notes("sent")) == (n + 1) * len(senders))  # noqa: B023
    for name, result in racing.items():
        (first,) = (each["pid"] for each in notes("sent", name) if each["is_first"])
        assert (ended(result).attempts, woke(name), noted("step", name)) == (1, [first], ["before"])


@on("postgresql threads")
def test_an_event_counts_from_its_commit_and_a_timeout_from_the_first_wait(site, pool):
    start(site, pool, concurrency=3)
    slow = waiting.delay("slow", "slow", plan={"leaving": "wait"})
    reached("slow", "leaving")
    with elsewhere(lambda: send_event("slow", "committed")):
        site.open_gate("slow")
        suspended(slow)
        ended(tasks.echo.apply_async(countdown=0.05))  # so a sweep has passed
        assert job(slow).phase == Phase.HELD
    assert (ended(slow).result, runs("slow")) == ("committed", 2)

    suspended(long := waiting.delay("long", "never", "1h"))
    until = job(long).wake_at
    operations.cancel(long.id), operations.retry(long.id)
    started("long", 2), suspended(long)
    assert job(long).wake_at == job(long).key(Kind.EVENT).held_until == until

    # Having timed out, it takes the same path in its next attempt.
    late = waiting.delay("late", "late", 0.2, {"awake": "wait+snooze"})
    reached("late", "awake")
    send_event("late", "too late")
    site.open_gate("late")
    assert outcomes(ended(late)) == ["suspended", "snoozed", "succeeded"]
    assert woke("late") == ["timed out"] * 2


@on("postgresql solo")
def test_a_suspended_job_holds_nothing_but_its_ordering_key(site, pool):
    def call(name, *how, line=None):
        return waiting_in_line.delay(name, *how, key="the only one", line=line or name)

    worker = start(site, pool, concurrency=1)
    ways = {"sleeps": (None, "1h"), "waits": ("go", None)}
    sent = {f"{way} {n}": call(f"{way} {n}", *how) for way, how in ways.items() for n in range(5)}
    behind = {name: call(f"behind {name}", None, 0, line=name) for name in sent}
    suspended(*sent.values())
    row = ended(call("naps", None, 0.2))  # with the only slot and the only place
    assert (outcomes(row), row.attempts) == (["suspended", "succeeded"], 1)
    assert notes("woke", "naps")[0]["at"] >= started("naps")["at"] + 0.2
    assert (site.depth(), worker.output.count("] received")) == (0, len(sent) + 2)
    assert set(Job.objects.unsettled().values_list("attempts", flat=True)) == {0}
    assert sorted(each["name"] for each in notes("start")) == ["naps", "naps", *sent]

    for name in ("sleeps 0", "waits 0"):
        operations.cancel(sent[name].id)
        ended(sent[name], "cancelled"), ended(behind[name])
    send_event("go")
    operations.run_now(sent["sleeps 1"].id)
    for name in ("sleeps 1", "waits 1", "waits 2", "waits 3", "waits 4"):
        ended(sent[name]), ended(behind[name])
        assert notes("end", name)[1]["at"] < started(f"behind {name}")["at"]
    assert [runs(name) for name in ("sleeps 0", "waits 0", "behind sleeps 2")] == [1, 1, 0]
