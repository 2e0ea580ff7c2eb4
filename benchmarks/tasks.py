import time

from celery import Celery, shared_task
from django.db import connection

from .body import CONFIG, body, note

app = Celery("bench")
app.config_from_object("django.conf:settings", namespace="CELERY")

if CONFIG["system"] == "celery_reliable":
    from celery_reliable import (
        AtomicTask,
        Backoff,
        Breaker,
        Concurrency,
        Debounce,
        Rate,
        reliable_task,
    )

    task, atomically = reliable_task, {"base": AtomicTask}

    @reliable_task(name="ordered", ordering_key="one")
    def ordered(number):
        body(number)

    def with_own_key(name, **options):
        def run(number):
            body(number)

        return reliable_task(name=name, **options)(run)

    keyed = with_own_key("keyed", idempotency_key="{number}")
    ordered_apart = with_own_key("ordered_apart", ordering_key="{number}")
    guarded = with_own_key("guarded", breaker=Breaker("{number}"))

    limited_apart = with_own_key("limited_apart", limits=[Concurrency("{number}", 4)])
    rated_apart = with_own_key("rated_apart", limits=[Rate("{number}", "10/s")])
    roomy = with_own_key("roomy", limits=[Concurrency("roomy", 1000)])
    roomy_rate = with_own_key("roomy_rate", limits=[Rate("roomy", "100000/s")])
    saturated = with_own_key("saturated", limits=[Concurrency("saturated", 4)])
    debounced = with_own_key("debounced", debounce=Debounce("one", "1h"))

    @reliable_task(name="rated", limits=[Rate("rated", "200/s")])
    def rated(number):
        note(time.time())

    @reliable_task(name="backing_off", backoff=Backoff([0.5, 1, 2], jitter=0))
    def backing_off():
        raise ValueError

else:
    task, atomically = shared_task, {}


@task(name="writing", **atomically)
def writing(number):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO entry VALUES (%s)", [number])
    body(number)


@task(name="job")
def job(number, seconds=0):
    body(number, seconds)


@task(name="step")
def step():
    pass


@task(name="ping")
def ping():
    note(time.time())
